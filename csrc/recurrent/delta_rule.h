// The gated delta rule: linear attention whose memory is one matrix for each value head.
//
// Prompts take the same recurrence as decoding, a token at a time. A chunked form would be a little
// faster, but its bits would depend on where the chunks were cut.
#pragma once

#include "runtime/span.h"
#include "runtime/thread_pool.h"

namespace ODDSMITH_NAMESPACE {

struct DeltaRule {
  Index key_heads, value_heads, key_dim, value_dim;
  bool tiled;           // Value head h uses key head h % key_heads, not h / (value_heads / key_heads).
  const float* rates;   // [value_heads] A state decays by exp(rate * softplus(a + bias)).
  const float* biases;  // [value_heads]

  Index key_head(Index head) const { return tiled ? head % key_heads : head / (value_heads / key_heads); }
  Index state_floats() const { return key_dim * round_up(value_dim, 16); }
  Index out_width() const { return value_heads * value_dim; }
  Index qkv_width() const { return 2 * key_heads * key_dim + out_width(); }
};

// `states` has a piece for each value head. A row of `gates` has each head's b, and then each head's a.
void apply_delta_rule(ThreadPool& pool, const DeltaRule& rule, const std::vector<Span>& spans,
                      const std::vector<StatePiece>& states, const float* qkv, const float* gates,
                      float* out);

}  // namespace ODDSMITH_NAMESPACE
