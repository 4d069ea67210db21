// Attention, and the shapes that a step plans for.
#include "bindings/step.h"

namespace ODDSMITH_NAMESPACE {
namespace {

void init_shape(AttentionShape* self, Index query_heads, Index kv_heads, Index dim, float scale,
                std::vector<float> frequencies, float rotary_scale, Index window, float cap,
                std::pair<float, Index> growth, bool queries_only) {
  require(window >= 0, "the window is negative");
  require(within(query_heads, 1, 4096) && within(kv_heads, 1, 4096) && within(dim, 1, 4096),
          "a head count or size is out of range");
  require(query_heads % kv_heads == 0, "the query heads do not divide among the key heads");
  require(2 * Index(frequencies.size()) <= dim, "there are more frequencies than pairs of dimensions");
  require(growth.second > 0, "the length after which queries grow is out of range");
  const Heads heads{query_heads, kv_heads, dim, scale, window, cap, queries_only};
  new (self) AttentionShape{heads, std::move(frequencies), rotary_scale, growth.first, growth.second};
}

struct AttentionOp {
  Heads heads;
  Index plan, layer;  // Its places in a step's plans and in the cache.
  Bias sinks;

  AttentionOp(const AttentionShape& shape, Index plan, Index layer, const Bias& sinks)
      : heads(shape.heads), plan(plan), layer(layer), sinks(sinks) {
    checked_bias(sinks, heads.query_heads);
  }

  // The step is only a placeholder until the program runs.
  Tensor apply(const Tensor& qkv, nb::handle) const {
    require(qkv.width() == heads.qkv_width(), "qkv has the wrong shape");
    Tensor out = qkv.sibling(heads.out_width());
    qkv.program().append([op = *this, from = qkv.id, to = out.id](const Frame& frame) {
      const Step& step = step_of(frame);
      if (step.cache->has_halves) return op.attend<Half>(frame.pool, step, frame[from], frame[to]);
      op.attend<float>(frame.pool, step, frame[from], frame[to]);
    });
    return out;
  }

  template <class Item>
  void attend(ThreadPool& pool, const Step& step, const float* qkv, float* out) const {
    require(within(plan, 0, Index(step.plans.size()) - 1), "the step has no plan for this attention");
    const AttentionPlan& own = step.plans[plan];
    require(own.heads().qkv_width() == heads.qkv_width() && own.heads().query_heads == heads.query_heads &&
                own.heads().dim == heads.dim,
            "the plan has the wrong heads");
    const Offset offset = step.cache->offsets_of(layer)[0];
    const Index table = offset.first;
    for (const Span& span : *step.spans) {
      const bool has_slid_past = table && own.heads().first_seen(span.start) < span.first_window * kBlockSize;
      require(table < Index(span.tables.size()) && !has_slid_past, "a span has too few windows");
    }
    require(!table || own.heads().window, "a layer with no window lies in the windows' pages");
    auto* pages = reinterpret_cast<Item*>(step.cache->at(offset, own.heads().block_items() * sizeof(Item)));
    const LayerCache<Item> cache{pages, step.cache->page_bytes() / Index(sizeof(Item)), table};
    own.run(pool, qkv, cache, sinks ? sinks->data() : nullptr, out);
  }
};

}  // namespace

void define_attention(nb::module_& module) {
  nb::class_<AttentionShape>(module, "AttentionShape").def("__init__", init_shape);
  nb::class_<AttentionOp>(module, "Attention")
      .def(nb::init<const AttentionShape&, Index, Index, const Bias&>(), "shape"_a, "plan"_a, "layer"_a,
           "sinks"_a.none())
      .def("__call__", &AttentionOp::apply, "qkv"_a, "step"_a.none());
}

}  // namespace ODDSMITH_NAMESPACE
