#pragma once

#include <memory>

#include "runtime/simd.h"

namespace ODDSMITH_NAMESPACE {

// Runs numbered tasks on the calling thread and `threads - 1` workers.
//
// Each thread starts on a contiguous share of the tasks, so it can prefetch for its next one, and
// then steals from the far end of the other shares. The caller waits for tasks, never for threads:
// a worker that is asleep or descheduled only loses its share.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return threads_; }

  template <class Body>
  void run(Index tasks, const Body& body) {
    if (threads_ == 1 || tasks <= 1) {
      for (Index task = 0; task < tasks; task++) body(task);
    } else {
      share(tasks, &body, [](const void* erased, Index task) { (*static_cast<const Body*>(erased))(task); });
    }
  }

 private:
  class Crew;
  void share(Index tasks, const void* body, void (*call)(const void*, Index));
  void forget_crew_if_forked();

  int threads_;
  std::unique_ptr<Crew> crew_;
};

// Memory for the calling thread alone, aligned to a cache line and valid until its next call.
float* thread_scratch(Index floats);

}  // namespace ODDSMITH_NAMESPACE
