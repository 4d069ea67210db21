// What the bindings share: NumPy arrays, and the checks that stand between Python and the kernels.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "attention/attention.h"
#include "products/linear.h"
#include "runtime/memory.h"
#include "norms/norm.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace ODDSMITH_NAMESPACE {

template <class Item, int Dimensions>
using Array = nb::ndarray<Item, nb::numpy, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Bias = std::optional<Array<const float, 1>>;

// Keeps every product of two sizes, and every token id, far inside its integer type.
constexpr Index kMaxSize = 1 << 24;

inline void require(bool condition, const char* message) {
  if (!condition) throw nb::value_error(message);
}

inline bool within(Index value, Index least, Index most) { return least <= value && value <= most; }

template <class AnyArray>
Index extent(const AnyArray& array, int axis) {
  return array.shape(axis);
}

template <class Item, class... Extents>
Array<Item, sizeof...(Extents)> new_array(Extents... extents) {
  void* data = take_buffer((sizeof(Item) * ... * extents));
  return {data, {size_t(extents)...}, nb::capsule(data, return_buffer)};
}

template <class Body>
void without_gil(Body body) {
  nb::gil_scoped_release released;
  body();
}

struct PackedMatrix {
  Matrix matrix;
  Array<uint8_t, 1> storage;
};

inline const float* checked_bias(const Bias& bias, Index size) {
  require(!bias || extent(*bias, 0) == size, "the bias has the wrong length");
  return bias ? bias->data() : nullptr;
}

// For `count` heads of a row of `width` values, from head `first` on.
inline Norm checked_norm(Index width, Index first, Index count, const Array<const float, 1>& weight,
                         const Bias& bias, float epsilon, bool centered) {
  Index size = extent(weight, 0);
  require(within(size, 1, kMaxSize) && within(first, 0, kMaxSize) && within(count, 0, width / size - first),
          "the heads lie outside x");
  return {size, weight.data(), checked_bias(bias, size), epsilon, centered};
}

inline Norm checked_norm(Index width, const Array<const float, 1>& weight, const Bias& bias, float epsilon,
                         bool centered) {
  require(extent(weight, 0) == width, "the weight has the wrong length");
  return checked_norm(width, 0, 1, weight, bias, epsilon, centered);
}

// A function of (qkv, out) that attends on one layer of a cache.
template <class Item>
auto checked_attention(ThreadPool& pool, Index rows, Index qkv_width, const AttentionPlan& plan,
                       const Array<Item, 5>& cache, Index layer) {
  const Heads& heads = plan.heads();
  require(rows == plan.rows() && qkv_width == heads.qkv_width(), "qkv has the wrong shape");
  require(extent(cache, 2) == heads.kv_heads && extent(cache, 3) == 2 && extent(cache, 4) == heads.page(),
          "the cache has the wrong shape");
  require(plan.highest_block() < extent(cache, 0), "a block lies outside the cache");
  require(within(layer, 0, extent(cache, 1) - 1), "the layer lies outside the cache");
  Index layer_size = heads.kv_heads * 2 * heads.page(), block_stride = extent(cache, 1) * layer_size;
  return [&pool, &plan, first = cache.data() + layer * layer_size, block_stride](
             const float* qkv, float* out) { plan.run(pool, qkv, first, block_stride, out); };
}

void define_program(nb::module_& module);

}  // namespace ODDSMITH_NAMESPACE
