// The sampler's primitives, on rows of logits.
#include "vocabulary/vocabulary.h"

#include "bindings/checked.h"

namespace ODDSMITH_NAMESPACE {
namespace {

auto summarize(ThreadPool& pool, const std::vector<Array<const float, 1>>& rows,
               const std::vector<Index>& tokens, Index k) {
  Index count = rows.size();
  require(tokens.size() == rows.size(), "each row needs one token");
  require(within(k, 0, kMaxSize), "k is out of range");
  for (Index r = 0; r < count; r++) {
    require(within(extent(rows[r], 0), k, kMaxSize), "a row is shorter than k, or too long");
    require(within(tokens[r], 0, extent(rows[r], 0) - 1), "a token lies outside its row");
  }
  auto logits = new_array<float>(count), peaks = new_array<float>(count);
  auto log_totals = new_array<float>(count), entropies = new_array<float>(count);
  auto ranks = new_array<int32_t>(count);
  auto top_ids = new_array<int32_t>(count, k);
  auto top_logits = new_array<float>(count, k);
  without_gil([&] {
    pool.run(count, [&](Index r) {
      const float* row = rows[r].data();
      Index size = extent(rows[r], 0);
      Softmax softmax = softmax_of(row, size);
      logits(r) = row[tokens[r]];
      ranks(r) = rank_of(row, size, tokens[r]);
      peaks(r) = softmax.peak;
      log_totals(r) = softmax.log_total;
      entropies(r) = softmax.entropy;
      select_top(row, size, k, top_ids.data() + r * k);
      for (Index i = 0; i < k; i++) top_logits(r, i) = row[top_ids(r, i)];
    });
  });
  return std::tuple(logits, ranks, peaks, log_totals, entropies, top_ids, top_logits);
}

auto draw(ThreadPool& pool, const std::vector<Array<float, 1>>& rows,
          const std::vector<std::tuple<float, float, Index, double, double, bool>>& settings) {
  require(settings.size() == rows.size(), "each row needs its settings");
  std::vector<Draw> draws;
  for (auto [temperature, min_p, top_k, top_p, uniform, rewrite] : settings) {
    require(temperature >= 0 && min_p >= 0 && min_p <= 1 && top_p > 0 && uniform >= 0 && uniform < 1,
            "a sampling setting is out of range");
    require(within(extent(rows[draws.size()], 0), 1, kMaxSize), "a row is empty or too long");
    draws.push_back({temperature, min_p, top_k, top_p, uniform, rewrite});
  }
  std::vector<int32_t> tokens(rows.size());
  without_gil([&] {
    pool.run(rows.size(),
             [&](Index r) { tokens[r] = draw_token(rows[r].data(), extent(rows[r], 0), draws[r]); });
  });
  return tokens;
}

void mask(const Array<float, 1>& row, const nb::bytes& allowed) {
  require(Index(allowed.size()) * 8 >= extent(row, 0), "the bitmask is too short");
  apply_bitmask(row.data(), extent(row, 0), static_cast<const uint8_t*>(allowed.data()));
}

}  // namespace

void define_vocabulary(nb::module_& module, nb::class_<ThreadPool>& pool) {
  module.def("mask", mask, "row"_a.noconvert(), "allowed"_a);
  pool.def("summarize", summarize).def("draw", draw, "rows"_a.noconvert(), "settings"_a);
}

}  // namespace ODDSMITH_NAMESPACE
