#include "recurrent/convolution.h"

#include <algorithm>

namespace ODDSMITH_NAMESPACE {
namespace {

// A row's part is long enough to stream, and a few rows of it stay in the L1 cache.
constexpr Index kChannelsPerTask = 512;

// `x` and `out` start at the span's first row. The channels are those from `first` on.
void convolve_span(const Convolution& filter, const Span& span, StatePiece state, Index first, const float* x,
                   float* out) {
  const Index channels = filter.channels, width = std::min(kChannelsPerTask, channels - first);
  const Index past = filter.taps - 1;
  // A copy, since a save may go into the pages that it came from.
  float* history = thread_scratch(past * width);
  for (Index t = 0; t < past; t++) {
    if (span.start == 0) std::fill_n(history + t * width, width, 0.0f);
    if (span.start > 0) std::copy_n(state.in(span.state) + t * channels + first, width, history + t * width);
  }
  auto input = [&](Index t) { return t < 0 ? history + (t + past) * width : x + t * channels + first; };

  for (Index t = 0; t < span.count; t++) {
    for (Index c = 0; c < width; c += kLanes) {
      Floats sum = filter.bias ? load_up_to(filter.bias + first + c, width - c) : Floats{};
      for (Index tap = 0; tap < filter.taps; tap++) {
        Floats weight = load_up_to(filter.weight + tap * channels + first + c, width - c);
        sum = multiply_add(weight, load_up_to(input(t - past + tap) + c, width - c), sum);
      }
      store_up_to(out + t * channels + first + c, width - c, activate(filter.activation, sum));
    }
  }
  for (const Save& save : span.saves) {
    for (Index t = 0; t < past; t++)
      std::copy_n(input(save.end - span.start - past + t), width,
                  state.in(save.pages) + t * channels + first);
  }
}

}  // namespace

void convolve(ThreadPool& pool, const Convolution& filter, const std::vector<Span>& spans, StatePiece state,
              const float* x, float* out) {
  const std::vector<Index> rows = first_rows(spans);
  const Index parts = ceil_div(filter.channels, kChannelsPerTask), count = spans.size();
  // Part by part, so that the threads' shares are even however unequal the spans are.
  pool.run(parts * count, [&](Index task) {
    const Index offset = rows[task % count] * filter.channels;
    convolve_span(filter, spans[task % count], state, task / count * kChannelsPerTask, x + offset,
                  out + offset);
  });
}

}  // namespace ODDSMITH_NAMESPACE
