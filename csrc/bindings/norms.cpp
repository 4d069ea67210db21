// The ops that rescale a row.
#include "bindings/checked.h"
#include "norms/norm.h"

namespace ODDSMITH_NAMESPACE {
namespace {

using Weight = Array<const float, 1>;

struct NormOp {
  Norm norm;
  Weight weight;
  Bias bias;

  NormOp(const Weight& weight, const Bias& bias, float epsilon, bool centered)
      : norm{extent(weight, 0), weight.data(), checked_bias(bias, extent(weight, 0)), epsilon, centered},
        weight(weight),
        bias(bias) {
    require(within(norm.width, 1, kMaxSize), "the weight's length is out of range");
  }

  Tensor apply(const Tensor& x) const {
    require(x.width() == norm.width, "the weight has the wrong length");
    Tensor out = x.sibling(norm.width);
    x.program().append([op = *this, from = x.id, to = out.id](const Frame& frame) {
      normalize(frame.pool, op.norm, frame[from], frame.rows, frame[to]);
    });
    return out;
  }

  Tensor on_heads(const Tensor& x, Index first, Index count) const {
    require(within(first, 0, kMaxSize) && within(count, 0, x.width() / norm.width - first),
            "the heads lie outside x");
    x.program().append([op = *this, id = x.id, stride = x.width(), first, count](const Frame& frame) {
      normalize_heads(frame.pool, op.norm, frame[id] + first * op.norm.width, frame.rows, stride, count);
    });
    return x;
  }
};

Tensor cap_softly(const Tensor& x, float cap) {
  x.program().append([id = x.id, width = x.width(), cap](const Frame& frame) {
    apply_soft_cap(frame.pool, frame[id], frame.rows * width, cap);
  });
  return x;
}

}  // namespace

void define_norms(nb::module_& module) {
  nb::class_<NormOp>(module, "Norm")
      .def(nb::init<const Weight&, const Bias&, float, bool>(), "weight"_a, "bias"_a.none(), "epsilon"_a,
           "centered"_a)
      .def("__call__", &NormOp::apply)
      .def("on_heads", &NormOp::on_heads);
  module.def("soft_cap", cap_softly);
}

}  // namespace ODDSMITH_NAMESPACE
