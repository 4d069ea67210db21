// The Python face of the kernels. Every shape and index is checked here, and nowhere below.
#include <algorithm>
#include <new>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "bindings/checked.h"
#include "products/int8.h"
#include "vocabulary/vocabulary.h"

namespace ODDSMITH_NAMESPACE {
namespace {

void touch_memory(ThreadPool& pool, const Array<uint8_t, 1>& memory) {
  without_gil([&] { touch(pool, reinterpret_cast<char*>(memory.data()), extent(memory, 0)); });
}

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

auto embed(ThreadPool& pool, const PackedMatrix& packed, const std::vector<Index>& ids) {
  for (Index id : ids) require(within(id, 0, packed.matrix.rows() - 1), "an id lies outside the matrix");
  auto out = new_array<float>(ids.size(), packed.matrix.inputs);
  without_gil([&] { unpack(pool, packed.matrix, ids.data(), ids.size(), out.data()); });
  return out;
}

void run_product(ThreadPool& pool, const Array<const float, 2>& x, const Matrix& matrix, const Bias& bias,
                 Activation activation, bool accumulate, const Array<float, 2>& out) {
  require(extent(x, 1) == matrix.inputs, "x has the wrong width");
  require(extent(out, 0) == extent(x, 0) && extent(out, 1) == matrix.outputs, "the sum has the wrong shape");
  Product product{x.data(),   extent(x, 0), checked_bias(bias, matrix.rows()),
                  activation, accumulate,   out.data()};
  without_gil([&] { multiply(pool, matrix, product); });
}

auto linear(ThreadPool& pool, const Array<const float, 2>& x, const PackedMatrix& packed, const Bias& bias,
            Activation activation) {
  require(extent(x, 0) <= kMaxSize, "x has too many rows");
  auto out = new_array<float>(extent(x, 0), packed.matrix.outputs);
  run_product(pool, x, packed.matrix, bias, activation, false, out);
  return out;
}

void add_linear(ThreadPool& pool, const Array<float, 2>& sum, const Array<const float, 2>& x,
                const PackedMatrix& packed, const Bias& bias) {
  run_product(pool, x, packed.matrix, bias, Activation::kNone, true, sum);
}

auto norm(ThreadPool& pool, const Array<const float, 2>& x, const Array<const float, 1>& weight,
          const Bias& bias, float epsilon, bool centered) {
  Index rows = extent(x, 0), width = extent(x, 1);
  Norm settings = checked_norm(width, weight, bias, epsilon, centered);
  auto out = new_array<float>(rows, width);
  without_gil([&] { normalize(pool, settings, x.data(), rows, out.data()); });
  return out;
}

void norm_heads(ThreadPool& pool, const Array<float, 2>& x, Index first, Index count,
                const Array<const float, 1>& weight, const Bias& bias, float epsilon, bool centered) {
  Norm settings = checked_norm(extent(x, 1), first, count, weight, bias, epsilon, centered);
  without_gil([&] {
    normalize_heads(pool, settings, x.data() + first * settings.width, extent(x, 0), extent(x, 1), count);
  });
}

void cap_softly(ThreadPool& pool, const Array<float, 2>& x, float cap) {
  without_gil([&] { apply_soft_cap(pool, x.data(), x.size(), cap); });
}

void init_heads(Heads* self, Index query_heads, Index kv_heads, Index dim, float scale, Index window,
                float cap) {
  require(window >= 0, "the window is negative");
  require(within(query_heads, 1, 4096) && within(kv_heads, 1, 4096) && within(dim, 1, 4096),
          "a head count or size is out of range");
  require(query_heads % kv_heads == 0, "the query heads do not divide among the key heads");
  new (self) Heads{query_heads, kv_heads, dim, scale, window, cap};
}

void init_plan(AttentionPlan* self, const Heads& heads,
               std::vector<std::tuple<Index, Index, std::vector<Index>>> spans,
               const std::vector<float>& frequencies, float rotary_scale) {
  require(2 * Index(frequencies.size()) <= heads.dim, "there are more frequencies than pairs of dimensions");
  std::vector<Span> checked;
  for (auto& [start, count, blocks] : spans) {
    require(within(start, 0, kMaxSize) && within(count, 0, kMaxSize), "a span is out of range");
    require(start + count <= Index(blocks.size()) * kBlockSize, "a span has too few blocks");
    for (Index block : blocks) require(block >= 0, "a block id is negative");
    checked.push_back({start, count, std::move(blocks)});
  }
  new (self) AttentionPlan(heads, std::move(checked), frequencies, rotary_scale);
}

template <class Item>
auto attention(ThreadPool& pool, const Array<const float, 2>& qkv, const AttentionPlan& plan,
               const Array<Item, 5>& cache, Index layer) {
  auto attend = checked_attention(pool, extent(qkv, 0), extent(qkv, 1), plan, cache, layer);
  auto out = new_array<float>(plan.rows(), plan.heads().query_heads * plan.heads().dim);
  without_gil([&] { attend(qkv.data(), out.data()); });
  return out;
}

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

// The builds that this CPU can run, fastest first.
std::vector<std::string> supported_isas() {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {"baseline"};
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return {"avx512", "avx2", "baseline"};
  }
  return {"avx2", "baseline"};
#else
  return {"neon"};
#endif
}

void define(nb::module_& module) {
  module.attr("BLOCK_SIZE") = kBlockSize;
  module.def("supported_isas", supported_isas);
  module.def("has_byte_dot", has_byte_dot);
  module.def("mask", mask, "row"_a.noconvert(), "allowed"_a);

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

  define_program(module);
  nb::class_<PackedMatrix>(module, "Matrix").def("__init__", init_matrix);
  nb::class_<Heads>(module, "Heads").def("__init__", init_heads).def_prop_ro("page", &Heads::page);
  nb::class_<AttentionPlan>(module, "AttentionPlan").def("__init__", init_plan);

  // An array that a kernel writes to is never converted: the result would land in a copy.
  nb::class_<ThreadPool>(module, "Kernels")
      .def("__init__",
           [](ThreadPool* self, int threads) {
             require(within(threads, 1, 1024), "the thread count is out of range");
             new (self) ThreadPool(threads);
           })
      .def("touch", touch_memory, "memory"_a.noconvert())
      .def("pack", pack_rows)
      .def("embed", embed)
      .def("linear", linear, "x"_a, "matrix"_a, "bias"_a.none(), "activation"_a)
      .def("add_linear", add_linear, "sum"_a.noconvert(), "x"_a, "matrix"_a, "bias"_a.none())
      .def("norm", norm, "x"_a, "weight"_a, "bias"_a.none(), "epsilon"_a, "centered"_a)
      .def("norm_heads", norm_heads, "x"_a.noconvert(), "first"_a, "count"_a, "weight"_a, "bias"_a.none(),
           "epsilon"_a, "centered"_a)
      .def("soft_cap", cap_softly, "x"_a.noconvert(), "cap"_a)
      .def("attention", attention<float>, "qkv"_a, "plan"_a, "cache"_a.noconvert(), "layer"_a)
      .def("attention_on_halves", attention<Half>, "qkv"_a, "plan"_a, "cache"_a.noconvert(), "layer"_a)
      .def("summarize", summarize)
      .def("draw", draw, "rows"_a.noconvert(), "settings"_a);
}

}  // namespace
}  // namespace ODDSMITH_NAMESPACE

// One more level of macro, so that the name is expanded before nanobind pastes it.
#define ODDSMITH_DEFINE(name) \
  NB_MODULE(name, module) { ODDSMITH_NAMESPACE::define(module); }
ODDSMITH_DEFINE(ODDSMITH_MODULE)
