// Prints this machine's float32 multiply-add rate (GFLOP/s) and memory read rate (GB/s), once for
// each line of input, so that a benchmark can measure them beside every run.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Floats = float __attribute__((vector_size(kLanes * 4)));

constexpr int kChains = 12, kStreams = 4;
constexpr long kTurns = 20'000'000;
volatile float opaque = 0.5f;

// The shortest of three times for every thread to run `body`.
template <class Body>
double seconds(int threads, Body body) {
  double best = 1e9;
  for (int attempt = 0; attempt < 3; attempt++) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> crew;
    for (int t = 0; t < threads; t++) crew.emplace_back(body, t);
    for (auto& thread : crew) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main(int, char** argv) {
  int threads = std::atoi(argv[1]);
  std::vector<Floats> memory((512 << 20) / sizeof(Floats), Floats{} + 1);
  size_t run = memory.size() / threads / kStreams;
  auto multiply = [](int) {
    Floats chains[kChains], factor = Floats{} + opaque;
    for (int c = 0; c < kChains; c++) chains[c] = factor + float(c);
    for (long turn = 0; turn < kTurns; turn++) {
      for (auto& chain : chains) chain = chain * factor + factor;
    }
    for (auto& chain : chains) [[maybe_unused]]
      volatile float used = chain[0];
  };
  auto read = [&](int thread) {
    Floats sums[kStreams] = {};
    for (size_t i = 0; i < run; i++) {
      for (int s = 0; s < kStreams; s++) sums[s] += memory[(thread * kStreams + s) * run + i];
    }
    for (auto& sum : sums) [[maybe_unused]]
      volatile Floats used = sum;
  };
  while (std::getchar() == '\n') {
    std::printf("%f %f\n", 2e-9 * kLanes * kChains * kTurns * threads / seconds(threads, multiply),
                1e-9 * memory.size() * sizeof(Floats) / seconds(threads, read));
    std::fflush(stdout);
  }
}
