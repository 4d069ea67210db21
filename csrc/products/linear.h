// Matrix products on packed weights.
//
// A panel holds two vectors' worth of outputs, input by input. Each lane owns one output and adds
// its products in one fixed order, so a row's result does not depend on the rows or threads beside it.
#pragma once

#include "products/activation.h"
#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

enum class WeightType { kBfloat16, kFloat16, kFloat32 };

// Both integer kinds give the same bits. The second needs a CPU with a dot product of bytes.
enum class Arithmetic { kFloat, kInt8, kInt8Dot };

constexpr int kPanelWidth = 2 * kLanes;
// Quantised inputs come in groups, each with a scale. A panel has a bfloat16 one for each output.
constexpr int kGroup = 32, kGroupBytes = kPanelWidth * (kGroup + 2);

struct Matrix {
  WeightType type;  // As the checkpoint has them.
  Arithmetic arithmetic;
  Index outputs, inputs;
  // A gated matrix has 2 * outputs rows: the gates, then the values that they scale. A panel pairs
  // a vector of each, so the product is taken before anything is stored.
  bool gated;
  char* data;

  Index rows() const { return gated ? 2 * outputs : outputs; }
  Index item_bytes() const { return type == WeightType::kFloat32 ? 4 : 2; }
  Index outputs_per_panel() const { return gated ? kLanes : kPanelWidth; }
  Index panels() const { return ceil_div(outputs, outputs_per_panel()); }
  bool quantized() const { return arithmetic != Arithmetic::kFloat; }
  Index groups() const { return ceil_div(inputs, kGroup); }
  Index panel_bytes() const {
    return quantized() ? groups() * kGroupBytes : inputs * kPanelWidth * item_bytes();
  }
  Index bytes() const { return panels() * panel_bytes(); }
};

// Writes `count` rows of the matrix, from `first` on. Strides are in items.
void pack(ThreadPool& pool, const Matrix& matrix, Index first, Index count, const void* source,
          Index row_stride, Index input_stride);

// Reads rows back as float32, which lets an embedding share the output layer's memory.
void unpack(ThreadPool& pool, const Matrix& matrix, const Index* rows, Index count, float* out);

struct Product {
  const float* x;  // [rows, inputs]
  Index rows;
  const float* bias;  // [matrix.rows()], or null
  Activation activation;
  bool accumulate;  // Add to `out` instead of overwriting it.
  float* out;       // [rows, outputs]
};

void multiply(ThreadPool& pool, const Matrix& matrix, const Product& product);

// A matrix with what follows its product.
struct Linear {
  Matrix matrix;
  const float* bias;  // or null
  Activation activation;

  void apply(ThreadPool& pool, const float* x, Index rows, float* out) const {
    multiply(pool, matrix, {x, rows, bias, activation, false, out});
  }
  void add_to(ThreadPool& pool, const float* x, Index rows, float* total) const {
    multiply(pool, matrix, {x, rows, bias, activation, true, total});
  }
};

}  // namespace ODDSMITH_NAMESPACE
