// Matrix products on 8-bit integers.
//
// Weights are rounded once and inputs at each call, both in groups of kGroup with a scale for each.
// A group's sum is an exact integer, and the groups add up in one order. So a row's result does not
// depend on its neighbours, nor on which instructions made the integers.
#pragma once

#include "products/linear.h"

namespace ODDSMITH_NAMESPACE {

// Whether this build can use VNNI or Arm's dotprod on this CPU.
bool has_byte_dot();

void pack_int8(ThreadPool& pool, const Matrix& matrix, Index first, Index count, const void* source,
               Index row_stride, Index input_stride);
void unpack_int8(ThreadPool& pool, const Matrix& matrix, const Index* rows, Index count, float* out);
void multiply_int8(ThreadPool& pool, const Matrix& matrix, const Product& product);

}  // namespace ODDSMITH_NAMESPACE
