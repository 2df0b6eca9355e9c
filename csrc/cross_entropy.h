// Each target's log-probability from half-precision logits, in float32, without a copy of them.
// CUDA only.
#pragma once

#include "array.h"

namespace charcnn {

struct CrossEntropy {
  static constexpr int kAlignment = 8;

  Array logits;    // (tokens, a multiple of kAlignment)
  Index classes;   // the columns that count
  Array targets;   // int64 (tokens); -1 for a token to ignore
  Array log_sums;  // (tokens), written by the forward pass and read by the backward

  Index tokens() const { return logits.shape[0]; }
  Index pitch() const { return logits.shape[1]; }

  void check() const {
    expect(logits, "logits", logits.dtype, {tokens(), pitch() / kAlignment * kAlignment});
    require(reinterpret_cast<std::uintptr_t>(logits.data) % 16 == 0, "logits: not aligned");
    expect_in_range(classes, "classes", pitch() + 1);
    expect(targets, "targets", DType::int64, {tokens()});
    expect(log_sums, "log_sums", DType::float32, {tokens()});
  }
};

struct CrossEntropyForward {
  CrossEntropy loss;
  Array log_probs;  // (tokens); 0 where ignored

  void check() const {
    loss.check();
    expect(log_probs, "log_probs", DType::float32, {loss.tokens()});
  }
};

struct CrossEntropyBackward {
  CrossEntropy loss;
  Array grad_log_probs;
  Array grad_logits;

  void check() const {
    loss.check();
    expect(grad_log_probs, "grad_log_probs", DType::float32, {loss.tokens()});
    expect(grad_logits, "grad_logits", loss.logits.dtype, {loss.tokens(), loss.pitch()});
  }
};

void cross_entropy_forward(const Context&, const CrossEntropyForward&);
void cross_entropy_backward(const Context&, const CrossEntropyBackward&);

}  // namespace charcnn
