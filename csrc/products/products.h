// The three kinds of product.
#pragma once

#include "products/matrix.h"
#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

// Float32 products are summed in runs, and then the runs are. The rounding errors of one long sum would
// take GPT-2's logprobs past the promised accuracy. Runs cost under 2% of the time.
constexpr Index kRun = 64;

void multiply_floats(ThreadPool& pool, const Matrix& matrix, const Product& product);

// Gives the bits that `multiply_floats` would, on the weights that the codes stand for.
void multiply_dequantized(ThreadPool& pool, const Matrix& matrix, const Product& product);

// Rounds the inputs to 8 bits, with a scale for each group. A group's sum is an exact integer, and the
// groups add up in one order, so the result does not depend on which instructions made the integers.
void multiply_integers(ThreadPool& pool, const Matrix& matrix, const Product& product);

// Whether this build can use VNNI or Arm's dotprod on this CPU.
bool has_byte_dot();

// These read a row back as float32, which lets an embedding share the output layer's memory.
void read_float_row(const Matrix& matrix, Index row, float* out);
void read_quantized_row(const Matrix& matrix, Index row, float* out);

}  // namespace ODDSMITH_NAMESPACE
