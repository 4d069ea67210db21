// Packed weights, and a product with them.
//
// A panel holds two vectors' worth of outputs, input by input. Each lane owns one output and adds
// its products in one fixed order, so a row's result does not depend on the rows or threads beside it.
#pragma once

#include "products/activation.h"
#include "products/layout.h"

namespace ODDSMITH_NAMESPACE {

// Both integer kinds give the same bits. The second needs a CPU with a dot product of bytes.
enum class Arithmetic { kFloat, kInt8, kInt8Dot };

struct Place {
  Index panel;
  int half, lane;
};

struct Matrix {
  Layout layout;
  Arithmetic arithmetic;
  Index outputs, inputs;
  // A gated matrix has 2 * outputs rows: the gates, then the values that they scale. A panel pairs
  // a vector of each, so the product is taken before anything is stored.
  bool gated;
  char* data;

  Index rows() const { return gated ? 2 * outputs : outputs; }
  Index outputs_per_panel() const { return gated ? kLanes : kPanelWidth; }
  Index panels() const { return ceil_div(outputs, outputs_per_panel()); }
  Index groups() const { return ceil_div(inputs, kGroup); }
  Index panel_bytes() const { return layout.panel_bytes(inputs); }
  Index bytes() const { return panels() * panel_bytes(); }
  char* panel(Index number) const { return data + number * panel_bytes(); }

  Place place_of(Index row) const {
    if (!gated) return {row / kPanelWidth, int(row / kLanes % 2), int(row % kLanes)};
    Index output = row % outputs;
    return {output / kLanes, int(row / outputs), int(output % kLanes)};
  }
};

// What a product does to the values that are already in its `out`.
enum class Write { kReplace, kAdd, kMultiply };

struct Product {
  const float* x;  // [rows, inputs]
  Index rows;
  const float* bias;  // [matrix.rows()], or null
  Activation activation;
  Write write;
  float* out;  // [rows, outputs]
  Index out_stride;
  const float* terms;  // Adapters' part of the sums: [rows, matrix.rows()], or null
  Index terms_stride;
};

// Bias, activation, gate and residual for the sums of `rows` rows of one panel.
void finish(const Matrix& matrix, const Product& product, Index row, int rows, Index panel, const Pair* sums);

}  // namespace ODDSMITH_NAMESPACE
