#include "products/experts.h"

#include <algorithm>
#include <cmath>

#include "vocabulary/vocabulary.h"

namespace ODDSMITH_NAMESPACE {
namespace {

struct Assignment {
  Index row;
  float share;
};

// For each expert, the rows that chose it.
std::vector<std::vector<Assignment>> route(const Experts& mixture, const float* logits, Index rows) {
  const Index count = mixture.experts.size();
  std::vector<std::vector<Assignment>> assignments(count);
  std::vector<int32_t> chosen(mixture.chosen);
  for (Index row = 0; row < rows; row++, logits += count) {
    select_top(logits, count, mixture.chosen, chosen.data());
    auto weight = [&, peak = largest(logits, count)](Index expert) {
      return std::exp(double(logits[expert] - peak));
    };
    double total = 0;
    if (mixture.normalized) {
      for (Index expert : chosen) total += weight(expert);
    } else {
      for (Index expert = 0; expert < count; expert++) total += weight(expert);
    }
    for (Index expert : chosen) assignments[expert].push_back({row, float(weight(expert) / total)});
  }
  return assignments;
}

}  // namespace

Index Experts::scratch_per_row() const {
  Index widest = router.outputs();
  for (const Expert& expert : experts) widest = std::max(widest, expert.inner.outputs());
  return width() + widest;
}

void add_experts(ThreadPool& pool, const Experts& mixture, const float* x, Index rows, float* scratch,
                 float* total) {
  const Index width = mixture.width();
  float *gathered = scratch, *inner = scratch + rows * width;
  mixture.router.apply(pool, x, rows, inner);
  const auto assignments = route(mixture, inner, rows);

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
