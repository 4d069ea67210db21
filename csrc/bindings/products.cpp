// The ops that multiply by matrices.
#include "bindings/adapters.h"
#include "bindings/matrices.h"
#include "products/experts.h"

namespace ODDSMITH_NAMESPACE {
namespace {

// The arrays are kept for as long as the kernel's view points into them.
struct LinearOp {
  Linear linear;
  std::vector<PackedMatrix> matrices;
  Bias bias;
  std::optional<Index> site;  // By which adapters know it.

  LinearOp(const std::vector<PackedMatrix>& matrices, bool gated, const Bias& bias, Activation activation)
      : linear{{}, gated, nullptr, activation}, matrices(matrices), bias(bias) {
    require(!matrices.empty(), "a layer needs a matrix");
    for (const PackedMatrix& packed : matrices) linear.matrices.push_back(packed.matrix);
    require(linear.rows() <= 2 * kMaxSize && !(gated && linear.rows() % 2), "the layer has the wrong height");
    Index first = 0;
    for (const Matrix& matrix : linear.matrices) {
      require(matrix.inputs == inputs(), "the matrices have different widths");
      require(matrix.gated == (gated && matrices.size() == 1), "only a layer's sole matrix is gated with it");
      require(first % outputs() + matrix.outputs <= outputs(), "a matrix holds both gates and values");
      first += matrix.rows();
    }
    linear.bias = checked_bias(bias, linear.rows());
  }

  Index inputs() const { return linear.inputs(); }
  Index outputs() const { return linear.outputs(); }

  LinearOp at_site(Index number) const {
    LinearOp adaptable = *this;
    adaptable.site = number;
    return adaptable;
  }

  Tensor apply(const Tensor& x) const { return append(x.sibling(outputs()), x, Write::kReplace); }

  template <Write How>
  Tensor write_to(const Tensor& out, const Tensor& x) const {
    require(!linear.gated || matrices.size() == 1,
            "a gated layer of mixed layouts needs a tensor of its own");
    return append(out, x, How);
  }

  Tensor append(const Tensor& out, const Tensor& x, Write how) const {
    require(x.width() == inputs(), "x has the wrong width");
    x.require_sibling(out, outputs());
    const Index scratch = site ? x.sibling(linear.rows()).id : 0;
    x.program().append([op = *this, from = x.id, to = out.id, scratch, how](const Frame& frame) {
      const float* terms = nullptr;
      if (op.site)
        terms = adapters_terms(frame, *op.site, frame[from], op.inputs(), frame[scratch], op.linear.rows());
      op.linear.apply(frame.pool, frame[from], frame.rows, frame[to], how, terms);
    });
    return out;
  }
};

auto embed(ThreadPool& pool, const LinearOp& table, const std::vector<Index>& ids) {
  require(table.matrices.size() == 1, "a table has one layout");
  const Matrix& matrix = table.linear.matrices[0];
  for (Index id : ids) require(within(id, 0, matrix.rows() - 1), "an id lies outside the matrix");
  auto out = new_array<float>(ids.size(), matrix.inputs);
  without_gil([&] { read_rows(pool, matrix, ids.data(), ids.size(), out.data()); });
  return out;
}

struct ExpertsOp {
  Experts mixture;
  std::vector<std::pair<LinearOp, LinearOp>> experts;
  Bias bias, scales;

  ExpertsOp(const std::vector<std::pair<LinearOp, LinearOp>>& experts, Index chosen, bool normalized,
            bool sigmoid, const Bias& bias, const Bias& scales)
      : experts(experts), bias(bias), scales(scales) {
    const Index count = experts.size();
    require(within(chosen, 1, count), "the number of experts to choose is out of range");
    mixture.routing = {chosen, normalized, sigmoid, checked_bias(bias, count), checked_bias(scales, count)};
    const Index width = experts[0].first.inputs();
    for (const auto& [inner, out] : experts) {
      require(inner.inputs() == width && inner.outputs() == out.inputs() && out.outputs() == width,
              "an expert has the wrong shape");
      mixture.experts.push_back({inner.linear, out.linear});
    }
  }

  Tensor apply(const Tensor& x, const Tensor& logits) const {
    Tensor out = x.sibling(mixture.width());
    x.program().append([id = out.id, width = out.width()](const Frame& frame) {
      std::fill_n(frame[id], frame.rows * width, 0.0f);
    });
    return add_to(out, x, logits);
  }

  Tensor add_to(const Tensor& total, const Tensor& x, const Tensor& logits) const {
    require(x.width() == mixture.width(), "x has the wrong width");
    x.require_sibling(total, mixture.width());
    x.require_sibling(logits, experts.size());
    Index scratch = x.sibling(mixture.scratch_per_row()).id;
    x.program().append([op = *this, from = x.id, by = logits.id, to = total.id, scratch](const Frame& frame) {
      add_experts(frame.pool, op.mixture, frame[from], frame[by], frame.rows, frame[scratch], frame[to]);
    });
    return total;
  }
};

}  // namespace

void define_products(nb::module_& module, nb::class_<ThreadPool>& pool) {
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("sigmoid", Activation::kSigmoid)
      .value("clamped_swiglu", Activation::kClampedGate);

  nb::class_<LinearOp>(module, "Linear")
      .def(nb::init<const std::vector<PackedMatrix>&, bool, const Bias&, Activation>(), "matrices"_a,
           "gated"_a, "bias"_a.none(), "activation"_a)
      .def_ro("site", &LinearOp::site)
      .def("at_site", &LinearOp::at_site)
      .def("__call__", &LinearOp::apply)
      .def("add_to", &LinearOp::write_to<Write::kAdd>)
      .def("multiply_into", &LinearOp::write_to<Write::kMultiply>);
  nb::class_<ExpertsOp>(module, "Experts")
      .def(nb::init<const std::vector<std::pair<LinearOp, LinearOp>>&, Index, bool, bool, const Bias&,
                    const Bias&>(),
           "experts"_a, "chosen"_a, "normalized"_a, "sigmoid"_a, "bias"_a.none(), "scales"_a.none())
      .def("__call__", &ExpertsOp::apply)
      .def("add_to", &ExpertsOp::add_to);
  pool.def("embed", embed);
}

}  // namespace ODDSMITH_NAMESPACE
