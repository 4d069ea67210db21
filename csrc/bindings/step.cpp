#include "bindings/step.h"

namespace ODDSMITH_NAMESPACE {
namespace {

using Pages = std::vector<Index>;
// As Python's Span: start, length, blocks, windows, state and saves.
using GivenSpan =
    std::tuple<Index, Index, Pages, std::vector<Pages>, Pages, std::vector<std::pair<Index, Pages>>>;

void init_cache(Cache* self, const Array<uint8_t, 2>& memory, bool has_halves,
                std::vector<std::vector<Offset>> offsets) {
  require(extent(memory, 1) % sizeof(float) == 0, "a page is not aligned");
  for (const auto& own : offsets) {
    for (auto [page, byte] : own) {
      require(page >= 0 && within(byte, 0, extent(memory, 1)), "an offset is out of range");
      require(byte % sizeof(float) == 0, "an offset is not aligned");
    }
  }
  new (self) Cache{memory, has_halves, std::move(offsets)};
}

Pages checked_pages(const Cache& cache, Pages pages) {
  for (Index page : pages) {
    require(page >= 0, "a page's id is negative");
    require(page < cache.pages(), "a page lies outside the cache");
  }
  return pages;
}

Span checked_span(const Cache& cache, GivenSpan given) {
  auto& [start, count, blocks, windows, state, saves] = given;
  const Index length = blocks.size();
  require(within(start, 0, kMaxSize) && within(count, 0, kMaxSize), "a span is out of range");
  require(start + count <= length * kBlockSize && Index(windows.size()) <= length,
          "a span has too few blocks");
  Span span{start, count, {}, length - Index(windows.size()), checked_pages(cache, std::move(state)), {}};

  span.tables.push_back(checked_pages(cache, std::move(blocks)));
  for (size_t table = 0; !windows.empty() && table < windows[0].size(); table++) {
    Pages pages(span.first_window);
    for (const Pages& window : windows) {
      require(window.size() == windows[0].size(), "a span's windows differ in size");
      pages.push_back(window[table]);
    }
    span.tables.push_back(checked_pages(cache, std::move(pages)));
  }

  Index position = start;
  for (auto& [end, pages] : saves) {
    require(within(end, position + 1, start + count), "a save is out of order");
    require(pages.size() == span.state.size(), "a span's states differ in size");
    span.saves.push_back({position = end, checked_pages(cache, std::move(pages))});
  }
  require(span.state.empty() || (count && position == start + count), "a span's last state is not saved");
  return span;
}

void init_step(Step* self, const std::vector<AttentionShape>& shapes, std::vector<GivenSpan> given,
               std::shared_ptr<Cache> cache, const ThreadPool& pool) {
  auto spans = std::make_shared<std::vector<Span>>();
  for (GivenSpan& span : given) spans->push_back(checked_span(*cache, std::move(span)));
  std::vector<AttentionPlan> plans;
  for (const AttentionShape& shape : shapes) plans.emplace_back(shape, *spans, pool.threads());
  new (self) Step{std::move(cache), spans, first_rows(*spans).back(), std::move(plans)};
}

}  // namespace

void define_step(nb::module_& module) {
  nb::class_<Cache>(module, "Cache")
      .def("__init__", init_cache, "memory"_a.noconvert(), "has_halves"_a, "offsets"_a);
  nb::class_<Step>(module, "Step").def("__init__", init_step);
}

}  // namespace ODDSMITH_NAMESPACE
