// What the bindings share. They check every shape and index, and nothing below them does.
//
// An op is a class that holds its weights. Calling it on a Tensor checks the widths, and appends its
// kernel to that tensor's program.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "runtime/memory.h"
#include "runtime/program.h"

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

inline const float* checked_bias(const Bias& bias, Index size) {
  require(!bias || extent(*bias, 0) == size, "the bias has the wrong length");
  return bias ? bias->data() : nullptr;
}

// A program while it is being written.
struct Trace {
  Program program;
  bool finished = false;  // From then on it cannot grow, since another thread may be running it.
};

// Stands for rows that exist only once its program runs.
struct Tensor {
  std::shared_ptr<Trace> trace;
  Index id;

  Index width() const { return trace->program.width(id); }

  Program& program() const {
    require(!trace->finished, "the program is finished");
    return trace->program;
  }

  Tensor sibling(Index width) const { return {trace, program().new_tensor(width)}; }

  void require_sibling(const Tensor& other, Index width) const {
    require(other.trace == trace, "the tensors belong to different programs");
    require(other.width() == width, "a tensor has the wrong shape");
  }
};

void define_program(nb::module_& module);
void define_matrices(nb::module_& module, nb::class_<ThreadPool>& pool);
void define_products(nb::module_& module, nb::class_<ThreadPool>& pool);
void define_adapters(nb::module_& module);
void define_norms(nb::module_& module);
void define_attention(nb::module_& module);
void define_recurrent(nb::module_& module);
void define_step(nb::module_& module);
void define_vocabulary(nb::module_& module, nb::class_<ThreadPool>& pool);

}  // namespace ODDSMITH_NAMESPACE
