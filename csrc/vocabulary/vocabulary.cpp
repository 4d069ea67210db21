#include "vocabulary/vocabulary.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "runtime/elementary.h"
#include "runtime/sums.h"
#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {
namespace {

// Sums are float32 within a run of this many values and float64 across runs, so that their error
// does not grow with the vocabulary.
constexpr Index kRun = 32 * kSumLanes;

template <class To, class From>
To bit_cast(From from) {
  return load<To>(&from);
}

// A value and its id in one integer that sorts by value, then by lower id. Integers have an order
// even where the value is NaN.
uint64_t sort_key(float value, Index id) {
  uint32_t bits = bit_cast<uint32_t>(value + 0.0f);  // The addition turns -0 into 0.
  return uint64_t{bits >> 31 ? ~bits : bits | 0x80000000} << 32 | ~uint32_t(id);
}

int32_t id_in(uint64_t key) { return ~uint32_t(key); }

// The k best in no order, but for the worst of them, which comes last.
std::vector<uint64_t> best_keys(const float* logits, Index size, Index k) {
  std::vector<uint64_t> keys;
  keys.reserve(2 * k + 2 * kLanes);
  auto keep_best = [&] {
    std::nth_element(keys.begin(), keys.begin() + k - 1, keys.end(), std::greater<>());
    keys.resize(k);
    return logits[id_in(keys.back())];
  };
  for (Index i = 0; i < k; i++) keys.push_back(sort_key(logits[i], i));
  // Once the bar has risen, nearly every vector fails it at one comparison.
  float bar = keep_best();
  for (Index i = k; i < size; i += kLanes) {
    if (!any_greater(load_up_to(logits + i, size - i, -kInfinity), broadcast(bar))) continue;
    for (Index id = i; id < std::min(size, i + kLanes); id++) {
      if (logits[id] > bar) keys.push_back(sort_key(logits[id], id));
    }
    if (Index(keys.size()) >= 2 * k) bar = keep_best();
  }
  keep_best();
  return keys;
}

// The sum of one run of weights, counting those from `least` up.
float mass_of_run(const float* weights, float least) {
  // More lanes than usual, or each addition would wait for the one before.
  return sum_of<4 * kSumLanes>(kRun, [&](Index i) {
    const Floats weight = load(weights + i);
    return weight < least ? Floats{} : weight;
  });
}

double mass_from(const float* weights, Index padded, float least) {
  double mass = 0;
  for (Index i = 0; i < padded; i += kRun) mass += mass_of_run(weights + i, least);
  return mass;
}

// Zeroes all but the fewest largest weights that reach `wanted`. The largest weight is 1.
void keep_nucleus(float* weights, Index padded, double wanted) {
  // Positive floats order as their bits do. Bisecting those until the cut is known to a 32nd of a
  // power of two leaves only a few weights to sort.
  uint32_t low = 0, high = bit_cast<uint32_t>(2.0f);
  double mass = 0;
  while (high - low > 1 << 18) {
    uint32_t middle = low + (high - low) / 2;
    double above = mass_from(weights, padded, bit_cast<float>(middle));
    if (above >= wanted) {
      low = middle;
    } else {
      high = middle;
      mass = above;
    }
  }
  float dropped_below = bit_cast<float>(low), kept_from = bit_cast<float>(high);
  std::vector<uint64_t> undecided;
  for (Index i = 0; i < padded; i += kLanes) {
    Floats weight = load(weights + i);
    weight = weight < dropped_below ? Floats{} : weight;
    store(weights + i, weight);
    if (!any_greater(weight < kept_from ? weight : Floats{}, Floats{})) continue;
    for (Index id = i; id < i + kLanes; id++) {
      if (weights[id] > 0 && weights[id] < kept_from) undecided.push_back(sort_key(weights[id], id));
    }
  }
  std::sort(undecided.begin(), undecided.end(), std::greater<>());
  for (uint64_t key : undecided) {
    float& weight = weights[id_in(key)];
    if (mass >= wanted) weight = 0;
    mass += weight;
  }
}

// The token at which the running sum passes `target`. Rounding can leave the sum just short of it,
// so each loop falls back on the last entry that has any weight.
int32_t invert_distribution(const float* weights, Index padded, double target) {
  Index run = 0, token = 0;
  double before_run = 0, sum = 0;
  for (Index i = 0; i < padded && sum <= target; i += kRun) {
    float mass = mass_of_run(weights + i, 0);
    if (mass > 0) run = i, before_run = sum;
    sum += mass;
  }
  sum = before_run;
  for (Index i = run; i < run + kRun && sum <= target; i++) {
    if (weights[i] > 0) token = i;
    sum += weights[i];
  }
  return token;
}

int32_t best_token(const float* logits, Index size, float peak) {
  Ints not_a_number{};
  for (Index i = 0; i < size; i += kLanes) {
    Floats logit = load_up_to(logits + i, size - i);
    not_a_number |= logit != logit;
  }
  for (int lane = 0; lane < kLanes; lane++) {
    if (not_a_number[lane]) return -1;
  }
  Floats just_below = broadcast(std::nextafter(peak, -kInfinity));
  Index i = 0;
  while (i + kLanes < size && !any_greater(load(logits + i), just_below)) i += kLanes;
  return std::find(logits + i, logits + size - 1, peak) - logits;
}

}  // namespace

Softmax softmax_of(const float* logits, Index size) {
  float peak = largest(logits, size);
  double total = 0, moment = 0;
  for (Index run = 0; run < size; run += kRun) {
    Sum<> totals, moments;
    Sum<>::for_each_vector(std::min(kRun, size - run), [&](Index i, int part) {
      const Floats gap = load_up_to(logits + run + i, size - run - i, -kInfinity) - peak;
      const Floats weight = exponential(gap), finite_gap = larger(broadcast(-100), gap);  // Not 0 * -inf.
      totals.parts[part] += weight;
      moments.parts[part] = multiply_add(weight, finite_gap, moments.parts[part]);
    });
    total += totals.total();
    moment += moments.total();
  }
  const double log_total = logarithm(total);
  return {peak, float(log_total), float(log_total - moment / total)};
}

int32_t rank_of(const float* logits, Index size, Index token) {
  Ints counts{};
  for (Index i = 0; i < size; i += kLanes) counts -= load_up_to(logits + i, size - i, NAN) >= logits[token];
  int32_t rank = 0;
  for (int lane = 0; lane < kLanes; lane++) rank += counts[lane];
  return rank;
}

void select_top(const float* logits, Index size, Index k, int32_t* ids) {
  if (k == 0) return;
  std::vector<uint64_t> keys = best_keys(logits, size, k);
  std::sort(keys.begin(), keys.end(), std::greater<>());
  std::transform(keys.begin(), keys.end(), ids, id_in);
}

void apply_bitmask(float* logits, Index size, const uint8_t* allowed) {
  Ints lane_bits;
  for (int lane = 0; lane < kLanes; lane++) lane_bits[lane] = 1 << lane;
  for (Index i = 0; i < size; i += kLanes) {
    int32_t bits = allowed[i / 8] >> i % 8;
    if (kLanes > 8 && i + 8 < size) bits |= allowed[i / 8 + 1] << 8;
    Floats logit = load_up_to(logits + i, size - i);
    store_up_to(logits + i, size - i, (lane_bits & bits) != 0 ? logit : broadcast(-kInfinity));
  }
}

int32_t draw_token(float* logits, Index size, const Draw& draw) {
  float peak = largest(logits, size);
  if (!std::isfinite(peak)) return -1;
  if (draw.temperature == 0) return best_token(logits, size, peak);

  float least_gap = logarithm(draw.min_p), least_logit = -kInfinity;
  if (draw.top_k > 0 && draw.top_k < size)
    least_logit = logits[id_in(best_keys(logits, size, draw.top_k).back())];
  // Subtracting before dividing keeps a low temperature from overflowing.
  auto filtered_gap = [=](Floats logit) {
    Floats gap = (logit - peak) / draw.temperature;
    auto excluded = (gap < least_gap) | (logit < least_logit);
    return excluded ? broadcast(-kInfinity) : gap;
  };
  Index padded = round_up(size, kRun);
  float* weights = thread_scratch(padded);
  std::fill(weights + size, weights + padded, 0.0f);
  for (Index i = 0; i < size; i += kLanes) {
    store(weights + i, exponential(filtered_gap(load_up_to(logits + i, size - i, -kInfinity))));
  }
  double total = mass_from(weights, padded, 0);
  if (std::isnan(total)) return -1;
  if (draw.top_p < 1) {
    keep_nucleus(weights, padded, draw.top_p * total);
    total = mass_from(weights, padded, 0);
  }
  for (Index i = 0; draw.rewrite && i < size; i += kLanes) {
    Floats logit = load_up_to(logits + i, size - i);
    // Without top-p, a token whose weight is too small for float32 still has its logit.
    Ints dropped = draw.top_p < 1 ? load(weights + i) == 0.0f : filtered_gap(logit) == -kInfinity;
    store_up_to(logits + i, size - i, dropped ? broadcast(-kInfinity) : logit / draw.temperature);
  }
  return invert_distribution(weights, padded, draw.uniform * total);
}

}  // namespace ODDSMITH_NAMESPACE
