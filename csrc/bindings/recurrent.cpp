// The ops that carry a state from each token to the next.
#include "bindings/step.h"
#include "recurrent/convolution.h"
#include "recurrent/delta_rule.h"

namespace ODDSMITH_NAMESPACE {
namespace {

using Vector = Array<const float, 1>;

StatePiece piece_at(const Step& step, Offset offset, Index floats) {
  for (const Span& span : *step.spans)
    require(offset.first < Index(span.state.size()), "a span has no state");
  return {step.cache->at(offset, floats * sizeof(float)), step.cache->page_bytes(), offset.first};
}

struct ConvolutionOp {
  Convolution filter;
  Index layer;
  Array<const float, 2> weight;
  Bias bias;

  ConvolutionOp(Index layer, const Array<const float, 2>& weight, const Bias& bias, Activation activation)
      : filter{extent(weight, 1), extent(weight, 0), weight.data(), checked_bias(bias, extent(weight, 1)),
               activation},
        layer(layer),
        weight(weight),
        bias(bias) {
    require(within(filter.channels, 1, kMaxSize) && within(filter.taps, 1, 4096),
            "the filter is out of range");
  }

  Tensor apply(const Tensor& x, nb::handle) const {
    require(x.width() == filter.channels, "x has the wrong width");
    Tensor out = x.sibling(filter.channels);
    x.program().append([op = *this, from = x.id, to = out.id](const Frame& frame) {
      const Step& step = step_of(frame);
      const StatePiece state = piece_at(step, step.cache->offsets_of(op.layer)[0], op.filter.state_floats());
      convolve(frame.pool, op.filter, *step.spans, state, frame[from], frame[to]);
    });
    return out;
  }
};

struct DeltaRuleOp {
  DeltaRule rule;
  Index layer;
  Vector rates, biases;

  DeltaRuleOp(Index key_heads, Index value_heads, Index key_dim, Index value_dim, bool tiled, Index layer,
              const Vector& rates, const Vector& biases)
      : rule{key_heads, value_heads, key_dim, value_dim, tiled, rates.data(), biases.data()},
        layer(layer),
        rates(rates),
        biases(biases) {
    for (Index size : {key_heads, value_heads, key_dim, value_dim})
      require(within(size, 1, 4096), "a head count or size is out of range");
    require(value_heads % key_heads == 0, "the value heads do not divide among the key heads");
    require(extent(rates, 0) == value_heads && extent(biases, 0) == value_heads,
            "a vector has the wrong length");
  }

  Tensor apply(const Tensor& qkv, const Tensor& gates, nb::handle) const {
    require(qkv.width() == rule.qkv_width(), "qkv has the wrong shape");
    qkv.require_sibling(gates, 2 * rule.value_heads);
    Tensor out = qkv.sibling(rule.out_width());
    qkv.program().append([op = *this, from = qkv.id, by = gates.id, to = out.id](const Frame& frame) {
      const Step& step = step_of(frame);
      apply_delta_rule(frame.pool, op.rule, *step.spans, op.states(step), frame[from], frame[by], frame[to]);
    });
    return out;
  }

  std::vector<StatePiece> states(const Step& step) const {
    const std::vector<Offset>& offsets = step.cache->offsets_of(layer);
    require(Index(offsets.size()) >= rule.value_heads, "the layer's state has too few pieces");
    std::vector<StatePiece> pieces;
    for (auto offset = offsets.end() - rule.value_heads; offset != offsets.end(); offset++)
      pieces.push_back(piece_at(step, *offset, rule.state_floats()));
    return pieces;
  }
};

}  // namespace

void define_recurrent(nb::module_& module) {
  nb::class_<ConvolutionOp>(module, "Convolution")
      .def(nb::init<Index, const Array<const float, 2>&, const Bias&, Activation>(), "layer"_a, "weight"_a,
           "bias"_a.none(), "activation"_a)
      .def("__call__", &ConvolutionOp::apply, "x"_a, "step"_a.none());
  nb::class_<DeltaRuleOp>(module, "DeltaRule")
      .def(nb::init<Index, Index, Index, Index, bool, Index, const Vector&, const Vector&>())
      .def("__call__", &DeltaRuleOp::apply, "qkv"_a, "gates"_a, "step"_a.none());
}

}  // namespace ODDSMITH_NAMESPACE
