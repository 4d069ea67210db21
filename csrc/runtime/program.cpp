#include "runtime/program.h"

namespace ODDSMITH_NAMESPACE {

struct Program::Frame {
  const Program& program;
  ThreadPool& pool;
  float *x, *workspace;
  Index rows;
  const Attend& attend;

  // Rows are rounded up so that every tensor starts on a cache line.
  float* operator[](Index tensor) const {
    return tensor ? workspace + program.tensors_[tensor].start * round_up(rows, 16) : x;
  }
};

Index Program::new_tensor(Index width) {
  tensors_.push_back({end_, width});
  end_ += width;
  return tensors() - 1;
}

Index Program::norm(Index x, Norm norm) {
  Index out = new_tensor(norm.width);
  calls_.push_back([=](const Frame& f) { normalize(f.pool, norm, f[x], f.rows, f[out]); });
  return out;
}

void Program::norm_heads(Index x, Index first, Index count, Norm norm) {
  calls_.push_back([=, stride = width(x)](const Frame& f) {
    normalize_heads(f.pool, norm, f[x] + first * norm.width, f.rows, stride, count);
  });
}

Index Program::linear(Index x, Matrix matrix, const float* bias, Activation activation) {
  Index out = new_tensor(matrix.outputs);
  calls_.push_back(
      [=](const Frame& f) { multiply(f.pool, matrix, {f[x], f.rows, bias, activation, false, f[out]}); });
  return out;
}

void Program::add_linear(Index total, Index x, Matrix matrix, const float* bias) {
  calls_.push_back([=](const Frame& f) {
    multiply(f.pool, matrix, {f[x], f.rows, bias, Activation::kNone, true, f[total]});
  });
}

void Program::add(Index total, Index x) {
  calls_.push_back([=, size = width(x)](const Frame& f) {
    float *to = f[total], *from = f[x];
    for (Index i = 0; i < f.rows * size; i++) to[i] += from[i];
  });
}

Index Program::attention(Index qkv, Index width) {
  Index out = new_tensor(width);
  calls_.push_back([=](const Frame& f) { f.attend(f[qkv], f[out]); });
  return out;
}

void Program::run(ThreadPool& pool, float* x, Index rows, float* workspace, const Attend& attend) const {
  Frame frame{*this, pool, x, workspace, rows, attend};
  for (const auto& call : calls_) call(frame);
}

}  // namespace ODDSMITH_NAMESPACE
