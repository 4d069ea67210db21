// Work on one row of logits. A row is never split between threads, so its sums have one order.
#pragma once

#include "runtime/simd.h"

namespace ODDSMITH_NAMESPACE {

// A token's logprob is (logit - peak) - log_total. log_total is NaN if the row has NaN or +inf in
// it, or nothing above -inf.
struct Softmax {
  float peak, log_total, entropy;
};

Softmax softmax_of(const float* logits, Index size);

// How many logits are at least as large as the token's.
int32_t rank_of(const float* logits, Index size, Index token);

// The k best tokens, best first; equal logits go by id.
void select_top(const float* logits, Index size, Index k, int32_t* ids);

// Sets to -inf each logit whose bit in `allowed` is clear. Bit i is bit i % 8 of byte i / 8.
void apply_bitmask(float* logits, Index size, const uint8_t* allowed);

struct Draw {
  float temperature;  // 0 takes the best token.
  float min_p;
  Index top_k;  // 0 keeps all.
  double top_p;
  double uniform;  // in [0, 1)
  bool rewrite;    // Leave the row as it was drawn from: divided by the temperature, and filtered.
};

// A token, or -1 for a row that has no softmax.
int32_t draw_token(float* logits, Index size, const Draw& draw);

}  // namespace ODDSMITH_NAMESPACE
