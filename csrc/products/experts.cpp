#include "products/experts.h"

#include <algorithm>
#include <numeric>

#include "vocabulary/vocabulary.h"

namespace ODDSMITH_NAMESPACE {
namespace {

struct Assignment {
  Index row;
  float share;
};

constexpr double kSigmoidEpsilon = 1e-6;

// Chooses one row's experts, and gives each its weight before any is normalised.
void choose(const Routing& routing, const float* logits, Index count, int32_t* chosen, double* weights) {
  if (!routing.sigmoid) {
    select_top(logits, count, routing.chosen, chosen);
    const float peak = largest(logits, count);
    auto weigh = [&](Index expert) { weights[expert] = exponential(broadcast(logits[expert] - peak))[0]; };
    if (routing.normalized) std::for_each_n(chosen, routing.chosen, weigh);
    for (Index expert = 0; !routing.normalized && expert < count; expert++) weigh(expert);
    return;
  }
  float* scores = thread_scratch(count);
  for (Index expert = 0; expert < count; expert++) {
    weights[expert] = sigmoid(broadcast(logits[expert]))[0];
    scores[expert] = weights[expert] + (routing.bias ? routing.bias[expert] : 0);
  }
  select_top(scores, count, routing.chosen, chosen);
}

double divisor(const Routing& routing, const std::vector<int32_t>& chosen,
               const std::vector<double>& weights) {
  if (!routing.normalized) return routing.sigmoid ? 1 : std::accumulate(weights.begin(), weights.end(), 0.0);
  double total = routing.sigmoid ? kSigmoidEpsilon : 0;
  for (Index expert : chosen) total += weights[expert];
  return total;
}

// For each expert, the rows that chose it.
std::vector<std::vector<Assignment>> route(const Experts& mixture, const float* logits, Index rows) {
  const Routing& routing = mixture.routing;
  const Index count = mixture.experts.size();
  std::vector<std::vector<Assignment>> assignments(count);
  std::vector<int32_t> chosen(routing.chosen);
  std::vector<double> weights(count);
  for (Index row = 0; row < rows; row++, logits += count) {
    choose(routing, logits, count, chosen.data(), weights.data());
    const double total = divisor(routing, chosen, weights);
    for (Index expert : chosen) {
      const double scale = routing.scales ? routing.scales[expert] : 1;
      assignments[expert].push_back({row, float(weights[expert] / total * scale)});
    }
  }
  return assignments;
}

}  // namespace

Index Experts::scratch_per_row() const {
  Index widest = 0;
  for (const Expert& expert : experts) widest = std::max(widest, expert.inner.outputs());
  return width() + widest;
}

void add_experts(ThreadPool& pool, const Experts& mixture, const float* x, const float* logits, Index rows,
                 float* scratch, float* total) {
  const Index width = mixture.width();
  float *gathered = scratch, *inner = scratch + rows * width;
  const auto assignments = route(mixture, logits, rows);

  for (Index number = 0; number < Index(assignments.size()); number++) {
    const std::vector<Assignment>& own = assignments[number];
    const Index count = own.size();
    for (Index i = 0; i < count; i++) std::copy_n(x + own[i].row * width, width, gathered + i * width);
    mixture.experts[number].inner.apply(pool, gathered, count, inner);
    mixture.experts[number].out.apply(pool, inner, count, gathered);
    for (Index i = 0; i < count; i++) {
      float *to = total + own[i].row * width, *from = gathered + i * width;
      for (Index column = 0; column < width; column++) to[column] += from[column] * own[i].share;
    }
  }
}

}  // namespace ODDSMITH_NAMESPACE
