// Attention, and the step that tells it where the tokens lie.
#include "bindings/checked.h"

namespace ODDSMITH_NAMESPACE {
namespace {

struct AttentionShape {
  Heads heads;
  std::vector<float> frequencies;
  float rotary_scale;
};

void init_shape(AttentionShape* self, Index query_heads, Index kv_heads, Index dim, float scale,
                std::vector<float> frequencies, float rotary_scale, Index window, float cap) {
  require(window >= 0, "the window is negative");
  require(within(query_heads, 1, 4096) && within(kv_heads, 1, 4096) && within(dim, 1, 4096),
          "a head count or size is out of range");
  require(query_heads % kv_heads == 0, "the query heads do not divide among the key heads");
  require(2 * Index(frequencies.size()) <= dim, "there are more frequencies than pairs of dimensions");
  new (self)
      AttentionShape{{query_heads, kv_heads, dim, scale, window, cap}, std::move(frequencies), rotary_scale};
}

void init_step(Step* self, const std::vector<AttentionShape>& shapes,
               std::vector<std::tuple<Index, Index, std::vector<Index>>> spans, decltype(Step::cache) cache,
               std::vector<Index> offsets) {
  require(cache.dtype() == nb::dtype<float>() || cache.dtype() == nb::dtype<Half>(),
          "the cache has the wrong type");
  std::vector<Span> checked;
  for (auto& [start, count, blocks] : spans) {
    require(within(start, 0, kMaxSize) && within(count, 0, kMaxSize), "a span is out of range");
    require(start + count <= Index(blocks.size()) * kBlockSize, "a span has too few blocks");
    for (Index block : blocks) {
      require(block >= 0, "a block id is negative");
      require(block < extent(cache, 0), "a block lies outside the cache");
    }
    checked.push_back({start, count, std::move(blocks)});
  }
  std::vector<AttentionPlan> plans;
  for (const auto& shape : shapes)
    plans.emplace_back(shape.heads, checked, shape.frequencies, shape.rotary_scale);
  new (self) Step{std::move(plans), cache, std::move(offsets)};
}

struct AttentionOp {
  Heads heads;
  Index plan, layer;  // Its places in a step's plans and offsets.

  AttentionOp(const AttentionShape& shape, Index plan, Index layer)
      : heads(shape.heads), plan(plan), layer(layer) {}

  // The step is only a placeholder until the program runs.
  Tensor apply(const Tensor& qkv, nb::handle) const {
    require(qkv.width() == heads.qkv_width(), "qkv has the wrong shape");
    Tensor out = qkv.sibling(heads.out_width());
    qkv.program().append([op = *this, from = qkv.id, to = out.id](const Frame& frame) {
      op.attend(frame, frame[from], frame[to]);
    });
    return out;
  }

  void attend(const Frame& frame, const float* qkv, float* out) const {
    const Step* step = frame.step;
    require(step && within(plan, 0, Index(step->plans.size()) - 1),
            "the step has no plan for this attention");
    const AttentionPlan& own = step->plans[plan];
    require(own.heads().qkv_width() == heads.qkv_width() && own.heads().out_width() == heads.out_width(),
            "the plan has the wrong heads");
    require(own.rows() == frame.rows, "qkv has the wrong shape");
    require(within(layer, 0, Index(step->offsets.size()) - 1), "the layer lies outside the cache");
    const Index offset = step->offsets[layer], block_stride = extent(step->cache, 1);
    require(within(offset, 0, block_stride - own.heads().block_items()), "the cache has the wrong shape");
    if (step->cache.itemsize() == sizeof(Half)) {
      own.run(frame.pool, qkv, static_cast<Half*>(step->cache.data()) + offset, block_stride, out);
    } else {
      own.run(frame.pool, qkv, static_cast<float*>(step->cache.data()) + offset, block_stride, out);
    }
  }
};

}  // namespace

void define_attention(nb::module_& module) {
  nb::class_<AttentionShape>(module, "AttentionShape").def("__init__", init_shape);
  nb::class_<Step>(module, "Step")
      .def("__init__", init_step, "shapes"_a, "spans"_a, "cache"_a.noconvert(), "offsets"_a);
  nb::class_<AttentionOp>(module, "Attention")
      .def(nb::init<const AttentionShape&, Index, Index>())
      .def("__call__", &AttentionOp::apply, "qkv"_a, "step"_a.none());
}

}  // namespace ODDSMITH_NAMESPACE
