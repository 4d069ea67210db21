#include "bindings/adapters.h"

namespace ODDSMITH_NAMESPACE {
namespace {

using Factor = Array<const float, 3>;
using GivenRun = std::tuple<Index, Factor, Factor>;  // outputs, down, up

void require_panels(const Factor& factor, Index outputs, Index inputs) {
  require(extent(factor, 0) == ceil_div(outputs, kFactorPanel) && extent(factor, 1) == inputs &&
              extent(factor, 2) == kFactorPanel,
          "a factor has the wrong shape");
}

void init_adapter(Adapter* self, const std::vector<std::pair<Index, std::vector<GivenRun>>>& changes) {
  Adapter adapter;
  for (const auto& [site, runs] : changes) {
    require(!runs.empty(), "a change is empty");
    Adapter::Change change{extent(std::get<1>(runs[0]), 1), 0, {}};
    for (const auto& [outputs, down, up] : runs) {
      const Index rank = extent(up, 1);
      require(within(outputs, 1, kMaxSize) && rank <= kMaxSize, "a factor's side is out of range");
      require_panels(down, rank, change.inputs);
      require_panels(up, outputs, rank);
      change.outputs += outputs;
      change.runs.push_back({outputs, rank, down.data(), up.data()});
      adapter.factors.insert(adapter.factors.end(), {down, up});
    }
    adapter.changes[site] = std::move(change);
  }
  new (self) Adapter{std::move(adapter)};
}

void init_selection(Selection* self, decltype(Selection::groups) groups) {
  Index count = 0;
  for (const auto& [adapter, rows] : groups) {
    require(adapter != nullptr, "a group has no adapter");
    count += rows.size();
  }
  std::vector<bool> is_taken(count);
  for (const auto& [adapter, rows] : groups) {
    for (Index row : rows) {
      require(within(row, 0, count - 1) && !is_taken[row], "each row belongs in one group");
      is_taken[row] = true;
    }
  }
  new (self) Selection{std::move(groups), count};
}

}  // namespace

const float* adapters_terms(const Frame& frame, Index site, const float* x, Index inputs, float* terms,
                            Index outputs) {
  if (!frame.selection) return nullptr;
  require(frame.selection->rows == frame.rows, "the adapters were selected for other rows");
  const std::vector<LowRank> unchanged{{outputs, 0, nullptr, nullptr}};
  std::vector<AdaptedRows> groups;
  bool is_changed = false;
  for (const auto& [adapter, rows] : frame.selection->groups) {
    const auto found = adapter->changes.find(site);
    if (found == adapter->changes.end()) {
      groups.push_back({&unchanged, &rows});
      continue;
    }
    const Adapter::Change& change = found->second;
    require(change.inputs == inputs && change.outputs == outputs, "the adapter does not fit the layer");
    groups.push_back({&change.runs, &rows});
    is_changed = true;
  }
  if (!is_changed) return nullptr;
  low_rank_terms(frame.pool, groups, x, inputs, terms, outputs);
  return terms;
}

void define_adapters(nb::module_& module) {
  module.attr("FACTOR_PANEL") = kFactorPanel;
  nb::class_<Adapter>(module, "Adapter").def("__init__", init_adapter);
  nb::class_<Selection>(module, "Selection").def("__init__", init_selection);
}

}  // namespace ODDSMITH_NAMESPACE
