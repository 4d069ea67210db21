#include "norms/norm.h"

#include <algorithm>
#include <cmath>

#include "products/activation.h"
#include "runtime/sums.h"

namespace ODDSMITH_NAMESPACE {
namespace {

// Less work than this costs more to hand to another thread than to do.
constexpr Index kValuesPerTask = 8192;

void normalize_row(const Norm& norm, const float* x, float* out) {
  const Index width = norm.width;
  float mean = 0;
  if (norm.centered) mean = sum_of(width, [&](Index i) { return load_up_to(x + i, width - i); }) / width;
  const float scale = 1 / std::sqrt(sum_of_squares(x, width, mean) / width + norm.epsilon);
  for (Index i = 0; i < width; i += kLanes) {
    Floats y = (load_up_to(x + i, width - i) - mean) * scale * load_up_to(norm.weight + i, width - i);
    store_up_to(out + i, width - i, norm.bias ? y + load_up_to(norm.bias + i, width - i) : y);
  }
}

template <class Body>
void for_each_row(ThreadPool& pool, Index rows, Index width, Body body) {
  Index rows_per_task = ceil_div(kValuesPerTask, width);
  pool.run(ceil_div(rows, rows_per_task), [&](Index task) {
    for (Index r = task * rows_per_task; r < std::min(rows, (task + 1) * rows_per_task); r++) body(r);
  });
}

}  // namespace

void normalize(ThreadPool& pool, const Norm& norm, const float* x, Index rows, float* out) {
  for_each_row(pool, rows, norm.width,
               [&](Index r) { normalize_row(norm, x + r * norm.width, out + r * norm.width); });
}

void normalize_heads(ThreadPool& pool, const Norm& norm, float* x, Index rows, Index row_stride,
                     Index count) {
  for_each_row(pool, rows * count, norm.width, [&](Index r) {
    float* head = x + r / count * row_stride + r % count * norm.width;
    normalize_row(norm, head, head);
  });
}

void apply_soft_cap(ThreadPool& pool, float* x, Index count, float cap) {
  for_each_row(pool, ceil_div(count, kLanes), kLanes, [&](Index vector) {
    Index at = vector * kLanes;
    store_up_to(x + at, count - at, soft_cap(load_up_to(x + at, count - at), cap));
  });
}

}  // namespace ODDSMITH_NAMESPACE
