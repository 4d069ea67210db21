#include "runtime/memory.h"

#include <algorithm>
#include <new>

namespace ODDSMITH_NAMESPACE {
namespace {

constexpr std::align_val_t kAlignment{kCacheLine};
constexpr int kSmallestReused = 16, kLargestReused = 27;  // Powers of two.
constexpr size_t kMostKept = 256 << 20;

// Lies just before the buffer.
struct alignas(kCacheLine) Header {
  int size_class;  // 0 if it is not to be reused.
  Header* next;
};

Header* spare[kLargestReused + 1];
size_t kept = 0;

}  // namespace

void* take_buffer(size_t bytes) {
  int size_class = 0;
  if (bytes > size_t{1} << (kSmallestReused - 1) && bytes <= size_t{1} << kLargestReused) {
    size_class = 64 - __builtin_clzll(bytes - 1);
    bytes = size_t{1} << size_class;
  }
  Header* header = spare[size_class];
  if (header) {
    spare[size_class] = header->next;
    kept -= bytes;
  } else {
    header = new (operator new(sizeof(Header) + bytes, kAlignment)) Header{size_class, nullptr};
  }
  return header + 1;
}

void return_buffer(void* buffer) noexcept {
  Header* header = static_cast<Header*>(buffer) - 1;
  size_t bytes = size_t{1} << header->size_class;
  if (!header->size_class || kept + bytes > kMostKept) return operator delete(header, kAlignment);
  header->next = spare[header->size_class];
  spare[header->size_class] = header;
  kept += bytes;
}

void touch(ThreadPool& pool, char* memory, Index bytes) {
  constexpr Index kPage = 4096, kHugePage = 2 << 20;
  Index skew = reinterpret_cast<uintptr_t>(memory) % kHugePage;
  pool.run(ceil_div(skew + bytes, kHugePage), [&](Index page) {
    Index end = std::min(bytes, (page + 1) * kHugePage - skew);
    for (Index at = std::max<Index>(0, page * kHugePage - skew); at < end; at += kPage) {
      // A read before the write would fault twice. This writes only if the byte is 0, and writes 0.
      char zero = 0;
      __atomic_compare_exchange_n(memory + at, &zero, 0, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    }
  });
}

}  // namespace ODDSMITH_NAMESPACE
