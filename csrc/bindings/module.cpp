// The Python module of one instruction set.
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "bindings/checked.h"

namespace ODDSMITH_NAMESPACE {
namespace {

void init_pool(ThreadPool* self, int threads) {
  require(within(threads, 1, 1024), "the thread count is out of range");
  new (self) ThreadPool(threads);
}

void touch_memory(ThreadPool& pool, const Array<uint8_t, 1>& memory) {
  without_gil([&] { touch(pool, reinterpret_cast<char*>(memory.data()), extent(memory, 0)); });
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
  nb::set_leak_warnings(false);  // An engine that a daemon thread holds at exit is no leak.
  module.def("supported_isas", supported_isas);
  nb::class_<ThreadPool> pool(module, "ThreadPool");
  pool.def("__init__", init_pool).def("touch", touch_memory, "memory"_a.noconvert());
  define_adapters(module);
  define_program(module);
  define_matrices(module, pool);
  define_products(module, pool);
  define_norms(module);
  define_attention(module);
  define_recurrent(module);
  define_step(module);
  define_vocabulary(module, pool);
}

}  // namespace
}  // namespace ODDSMITH_NAMESPACE

// One more level of macro, so that the name is expanded before nanobind pastes it.
#define ODDSMITH_DEFINE(name) \
  NB_MODULE(name, module) { ODDSMITH_NAMESPACE::define(module); }
ODDSMITH_DEFINE(ODDSMITH_MODULE)
