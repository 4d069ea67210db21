// Matrices, and the ops that multiply by them.
#include "bindings/checked.h"
#include "products/experts.h"
#include "products/int8.h"

namespace ODDSMITH_NAMESPACE {
namespace {

struct PackedMatrix {
  Matrix matrix;
  Array<uint8_t, 1> storage;
};

// `allocate(bytes)` supplies zeroed memory, so the caller decides where weights lie.
void init_matrix(PackedMatrix* self, WeightType type, Arithmetic arithmetic, Index outputs, Index inputs,
                 bool gated, const nb::callable& allocate) {
  require(within(outputs, 1, kMaxSize) && within(inputs, 1, kMaxSize), "a matrix side is out of range");
  require(arithmetic != Arithmetic::kInt8Dot || has_byte_dot(), "this CPU has no dot product of bytes");
  Matrix matrix{type, arithmetic, outputs, inputs, gated, nullptr};
  auto storage = nb::cast<Array<uint8_t, 1>>(allocate(matrix.bytes()), false);
  require(extent(storage, 0) >= matrix.bytes(), "the storage is too small");
  matrix.data = reinterpret_cast<char*>(storage.data());
  new (self) PackedMatrix{matrix, storage};
}

void pack_rows(ThreadPool& pool, const PackedMatrix& packed, Index first,
               const nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>& rows) {
  const Matrix& matrix = packed.matrix;
  require(Index(rows.itemsize()) == matrix.item_bytes(), "the rows have the wrong item size");
  require(extent(rows, 1) == matrix.inputs, "the rows have the wrong width");
  require(within(first, 0, matrix.rows() - extent(rows, 0)), "the rows lie outside the matrix");
  without_gil(
      [&] { pack(pool, matrix, first, extent(rows, 0), rows.data(), rows.stride(0), rows.stride(1)); });
}

// The arrays are kept for as long as the kernel's view points into them.
struct LinearOp {
  Linear linear;
  PackedMatrix packed;
  Bias bias;

  LinearOp(const PackedMatrix& packed, const Bias& bias, Activation activation)
      : linear{packed.matrix, checked_bias(bias, packed.matrix.rows()), activation},
        packed(packed),
        bias(bias) {}

  Index inputs() const { return linear.matrix.inputs; }
  Index outputs() const { return linear.matrix.outputs; }

  Tensor apply(const Tensor& x) const {
    require(x.width() == inputs(), "x has the wrong width");
    Tensor out = x.sibling(outputs());
    x.program().append([op = *this, from = x.id, to = out.id](const Frame& frame) {
      op.linear.apply(frame.pool, frame[from], frame.rows, frame[to]);
    });
    return out;
  }

  Tensor add_to(const Tensor& total, const Tensor& x) const {
    require(x.width() == inputs(), "x has the wrong width");
    x.require_sibling(total, outputs());
    x.program().append([op = *this, from = x.id, to = total.id](const Frame& frame) {
      op.linear.add_to(frame.pool, frame[from], frame.rows, frame[to]);
    });
    return total;
  }
};

auto embed(ThreadPool& pool, const LinearOp& table, const std::vector<Index>& ids) {
  const Matrix& matrix = table.linear.matrix;
  for (Index id : ids) require(within(id, 0, matrix.rows() - 1), "an id lies outside the matrix");
  auto out = new_array<float>(ids.size(), matrix.inputs);
  without_gil([&] { unpack(pool, matrix, ids.data(), ids.size(), out.data()); });
  return out;
}

struct ExpertsOp {
  Experts mixture;
  LinearOp router;
  std::vector<std::pair<LinearOp, LinearOp>> experts;

  ExpertsOp(const LinearOp& router, const std::vector<std::pair<LinearOp, LinearOp>>& experts, Index chosen,
            bool normalized)
      : mixture{router.linear, {}, chosen, normalized}, router(router), experts(experts) {
    require(router.outputs() == Index(experts.size()), "the router needs an output for each expert");
    require(within(chosen, 1, router.outputs()), "the number of experts to choose is out of range");
    for (const auto& [inner, out] : experts) {
      require(inner.inputs() == router.inputs() && inner.outputs() == out.inputs() &&
                  out.outputs() == router.inputs(),
              "an expert has the wrong shape");
      mixture.experts.push_back({inner.linear, out.linear});
    }
  }

  Tensor add_to(const Tensor& total, const Tensor& x) const {
    require(x.width() == mixture.width(), "x has the wrong width");
    x.require_sibling(total, mixture.width());
    Index scratch = x.sibling(mixture.scratch_per_row()).id;
    x.program().append([op = *this, from = x.id, to = total.id, scratch](const Frame& frame) {
      add_experts(frame.pool, op.mixture, frame[from], frame.rows, frame[scratch], frame[to]);
    });
    return total;
  }
};

}  // namespace

void define_products(nb::module_& module, nb::class_<ThreadPool>& pool) {
  module.def("has_byte_dot", has_byte_dot);
  nb::enum_<WeightType>(module, "WeightType")
      .value("bfloat16", WeightType::kBfloat16)
      .value("float16", WeightType::kFloat16)
      .value("float32", WeightType::kFloat32);
  nb::enum_<Arithmetic>(module, "Arithmetic")
      .value("float", Arithmetic::kFloat)
      .value("int8", Arithmetic::kInt8)
      .value("int8_dot", Arithmetic::kInt8Dot);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh);

  nb::class_<PackedMatrix>(module, "Matrix").def("__init__", init_matrix);
  nb::class_<LinearOp>(module, "Linear")
      .def(nb::init<const PackedMatrix&, const Bias&, Activation>(), "matrix"_a, "bias"_a.none(),
           "activation"_a)
      .def("__call__", &LinearOp::apply)
      .def("add_to", &LinearOp::add_to);
  nb::class_<ExpertsOp>(module, "Experts")
      .def(nb::init<const LinearOp&, const std::vector<std::pair<LinearOp, LinearOp>>&, Index, bool>())
      .def("add_to", &ExpertsOp::add_to);
  pool.def("pack", pack_rows).def("embed", embed);
}

}  // namespace ODDSMITH_NAMESPACE
