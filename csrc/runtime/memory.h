// Page faults, kept out of the step. In a virtual machine, fresh memory can cost milliseconds a megabyte.
#pragma once

#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

// Memory for a kernel's result, aligned to a cache line. Large buffers are reused: malloc would hand
// them back to the system, to be faulted in again by the next layer. Call both under the GIL.
void* take_buffer(size_t bytes);
void return_buffer(void* buffer) noexcept;

// Faults memory in, leaving its contents as they are. Each thread takes huge pages of its own; left
// to the kernels, all threads would meet the same page at once.
void touch(ThreadPool& pool, char* memory, Index bytes);

}  // namespace ODDSMITH_NAMESPACE
