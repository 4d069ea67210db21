#include "products/linear.h"

#include "products/products.h"

namespace ODDSMITH_NAMESPACE {
namespace {

void multiply(ThreadPool& pool, const Matrix& matrix, const Product& product) {
  if (!matrix.layout.quantized()) return multiply_floats(pool, matrix, product);
  if (matrix.arithmetic == Arithmetic::kFloat) return multiply_dequantized(pool, matrix, product);
  multiply_integers(pool, matrix, product);
}

// `left` outputs remain from the panel's first. Inlined, it loses the branches on arguments that are
// constants.
ODDSMITH_INLINE void finish_as(Activation activation, bool gated, Index left, const Matrix& matrix,
                               const Product product, Index row, int rows, Index panel, const Pair* sums) {
  const Index outputs = matrix.outputs, first = panel * matrix.outputs_per_panel();
  auto panel_of = [&](const float* values) {
    Pair pair{load_up_to(values + first, left), {}};
    if (gated) pair.high = load_up_to(values + outputs + first, left);
    if (!gated && left > kLanes) pair.high = load_up_to(values + first + kLanes, left - kLanes);
    return pair;
  };
  const Pair bias = product.bias ? panel_of(product.bias) : Pair{};
  auto write = [how = product.write](float* to, Index count, Floats value) {
    if (how == Write::kAdd) value = load_up_to(to, count) + value;
    if (how == Write::kMultiply) value = load_up_to(to, count) * value;
    store_up_to(to, count, value);
  };
  float* out = product.out + row * product.out_stride + first;
  for (int r = 0; r < rows; r++, out += product.out_stride) {
    Floats low = sums[r].low + bias.low, high = sums[r].high + bias.high;
    if (product.terms) {
      const Pair terms = panel_of(product.terms + (row + r) * product.terms_stride);
      low += terms.low, high += terms.high;
    }
    low = activate(activation, low);
    write(out, left, gated ? low * activate(of_values(activation), high) : low);
    if (!gated && left > kLanes) write(out + kLanes, left - kLanes, activate(activation, high));
  }
}

}  // namespace

void finish(const Matrix& matrix, const Product& product, Index row, int rows, Index panel,
            const Pair* sums) {
  const Index left = matrix.outputs - panel * matrix.outputs_per_panel();
  const bool is_whole = left >= matrix.outputs_per_panel();
  if (is_whole && !matrix.gated && product.activation == Activation::kNone)
    return finish_as(Activation::kNone, false, kPanelWidth, matrix, product, row, rows, panel, sums);
  if (is_whole && matrix.gated && product.activation == Activation::kSilu)
    return finish_as(Activation::kSilu, true, kLanes, matrix, product, row, rows, panel, sums);
  finish_as(product.activation, matrix.gated, left, matrix, product, row, rows, panel, sums);
}

Index Linear::rows() const {
  Index total = 0;
  for (const Matrix& matrix : matrices) total += matrix.rows();
  return total;
}

void Linear::apply(ThreadPool& pool, const float* x, Index count, float* out, Write write,
                   const float* terms) const {
  if (count == 0) return;
  const Index width = outputs();
  Index first = 0;
  for (const Matrix& matrix : matrices) {
    Product product{x,
                    count,
                    bias ? bias + first : nullptr,
                    activation,
                    write,
                    out + first % width,
                    width,
                    terms ? terms + first : nullptr,
                    rows()};
    if (first >= width) {  // These are the values, and their gates are already in `out`.
      product.activation = of_values(activation);
      product.write = Write::kMultiply;
    }
    multiply(pool, matrix, product);
    first += matrix.rows();
  }
}

void read_rows(ThreadPool& pool, const Matrix& matrix, const Index* rows, Index count, float* out) {
  auto read_row = matrix.layout.quantized() ? read_quantized_row : read_float_row;
  pool.run(count, [&](Index r) { read_row(matrix, rows[r], out + r * matrix.inputs); });
}

}  // namespace ODDSMITH_NAMESPACE
