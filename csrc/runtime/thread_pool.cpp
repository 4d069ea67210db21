#include "runtime/thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace ODDSMITH_NAMESPACE {
namespace {

// Long enough to bridge the Python between two steps; a sleeper takes tens of microseconds to wake.
constexpr auto kSpinTime = std::chrono::microseconds(1000);

std::atomic<int> forks{0};
std::mutex hiring;

// Spins until `ready()` or for kSpinTime, and says which came first.
template <class Ready>
bool spin_until(Ready ready) {
  auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 512; i++) {
      if (ready()) return true;
#if defined(__x86_64__)
      _mm_pause();
#else
      asm volatile("yield");
#endif
    }
    std::this_thread::yield();  // The thread we wait for may need this very core.
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// The unclaimed tasks [first, end) of one thread, in one word so that a claim is one exchange.
struct alignas(2 * kCacheLine) Share {
  std::atomic<uint64_t> range{0};

  void assign(uint64_t first, uint64_t end) { range.store(end << 32 | first, std::memory_order_release); }

  // A task, or -1 if none is left.
  Index claim(bool from_front) {
    uint64_t seen = range.load(std::memory_order_relaxed);
    for (;;) {
      uint32_t first = seen, end = seen >> 32;
      if (first == end) return -1;
      uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
      if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire))
        return from_front ? first : end - 1;
    }
  }
};

}  // namespace

class ThreadPool::Crew {
 public:
  const int born_at_fork = forks;

  explicit Crew(int threads) : shares_(threads) {}

  ~Crew() {
    closing_ = true;
    announce();
    for (auto& worker : workers_) worker.join();
  }

  void run(Index tasks, const void* body, void (*call)(const void*, Index)) {
    std::lock_guard one_job_at_a_time(job_mutex_);
    Index threads = shares_.size();
    for (Index self = workers_.size() + 1; self < threads; self++)
      workers_.emplace_back(&Crew::serve, this, self);
    body_ = body;
    call_ = call;
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (Index t = 0; t < threads; t++) {
      shares_[t].assign(ceil_div(tasks * t, threads), ceil_div(tasks * (t + 1), threads));
    }
    announce();
    work(0);
    while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    }
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  void announce() {
    job_number_++;
    if (sleepers_ > 0) {
      std::lock_guard lock(mutex_);
      wake_.notify_all();
    }
  }

  // The job is read only after a claim. A claim holds the caller, so the job cannot be a stale one.
  void work(Index self) {
    Index threads = shares_.size(), done = 0;
    for (Index offset = 0; offset < threads; offset++) {
      Share& share = shares_[(self + offset) % threads];
      for (Index task; (task = share.claim(offset == 0)) >= 0; done++) {
        try {
          call_(body_, task);
        } catch (...) {
          std::lock_guard lock(mutex_);
          failure_ = std::current_exception();
        }
      }
    }
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  }

  void serve(Index self) {
    uint64_t served = 0;
    auto has_news = [&] { return job_number_ != served; };
    for (;;) {
      if (!spin_until(has_news)) {
        std::unique_lock lock(mutex_);
        sleepers_++;
        wake_.wait(lock, has_news);
        sleepers_--;
      }
      served = job_number_;
      if (closing_) return;
      work(self);
    }
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex job_mutex_, mutex_;
  std::condition_variable wake_;
  std::exception_ptr failure_;
  alignas(kCacheLine) std::atomic<uint64_t> job_number_{0};
  const void* body_ = nullptr;
  void (*call_)(const void*, Index) = nullptr;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> closing_{false};
  alignas(kCacheLine) std::atomic<Index> unfinished_{0};
};

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  [[maybe_unused]] static int registered = pthread_atfork([] { hiring.lock(); }, [] { hiring.unlock(); },
                                                          [] {
                                                            forks++;
                                                            hiring.unlock();
                                                          });
}

ThreadPool::~ThreadPool() { forget_crew_if_forked(); }

// A forked child has none of the workers, and may find their locks held: it must not touch the crew.
void ThreadPool::forget_crew_if_forked() {
  if (crew_ && crew_->born_at_fork != forks) static_cast<void>(crew_.release());
}

void ThreadPool::share(Index tasks, const void* body, void (*call)(const void*, Index)) {
  {
    std::lock_guard lock(hiring);
    forget_crew_if_forked();
    if (!crew_) crew_ = std::make_unique<Crew>(threads_);
  }
  crew_->run(tasks, body, call);
}

float* thread_scratch(Index floats) {
  struct alignas(kCacheLine) Line {
    float values[kCacheLine / sizeof(float)];
  };
  thread_local std::vector<Line> lines;
  size_t needed = ceil_div(floats * sizeof(float), kCacheLine);
  if (lines.size() < needed) lines.resize(needed);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace ODDSMITH_NAMESPACE
