#include "norm.h"

#include <algorithm>
#include <cmath>

namespace ODDSMITH_NAMESPACE {
namespace {

// Less work than this costs more to hand to another thread than to do.
constexpr Index kValuesPerTask = 8192;

void normalize_row(const Norm& norm, const float* x, float* out) {
  const Index width = norm.width;
  float mean = 0;
  if (norm.centered) {
    Floats sum{};
    for (Index i = 0; i < width; i += kLanes) sum += load_up_to(x + i, width - i);
    mean = sum_of_lanes(sum) / width;
  }
  Floats squares{};
  for (Index i = 0; i < width; i += kLanes) {
    Floats deviation = load_up_to(x + i, width - i, mean) - mean;
    squares = multiply_add(deviation, deviation, squares);
  }
  float scale = 1 / std::sqrt(sum_of_lanes(squares) / width + norm.epsilon);
  for (Index i = 0; i < width; i += kLanes) {
    Floats y = (load_up_to(x + i, width - i) - mean) * scale * load_up_to(norm.weight + i, width - i);
    store_up_to(out + i, width - i, norm.bias ? y + load_up_to(norm.bias + i, width - i) : y);
  }
}

}  // namespace

void normalize(ThreadPool& pool, const Norm& norm, const float* x, Index rows, float* out) {
  Index rows_per_task = ceil_div(kValuesPerTask, norm.width);
  pool.run(ceil_div(rows, rows_per_task), [&](Index task) {
    for (Index r = task * rows_per_task; r < std::min(rows, (task + 1) * rows_per_task); r++) {
      normalize_row(norm, x + r * norm.width, out + r * norm.width);
    }
  });
}

}  // namespace ODDSMITH_NAMESPACE
