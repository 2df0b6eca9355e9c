// Linear map, log-softmax and loss, a few hundred tokens at a time. CPU only.
#pragma once

#include "array.h"

namespace charcnn {

struct FullSoftmax {
  Array hidden;   // (tokens, dim)
  Array weight;   // (words, dim)
  Array bias;     // (words)
  Array targets;  // int64 (tokens); -1 for a token to ignore
  // Optional, a dropout mask (tokens, dim) that `hidden` has been multiplied by. The kernel may
  // skip its zeros, and leave `grad_hidden` 0 there.
  Array mask;
  Array log_probs;  // (tokens); 0 where ignored
  // Each optional: the gradients of -scale * sum(log_probs), formed while the logits are at hand.
  double scale;
  Array grad_hidden;
  Array grad_weight;
  Array grad_bias;

  Index tokens() const { return hidden.shape[0]; }
  Index dim() const { return hidden.shape[1]; }
  Index words() const { return weight.shape[0]; }

  void check() const {
    const DType dtype = hidden.dtype;
    expect(hidden, "hidden", dtype, {tokens(), dim()});
    expect_optional(mask, "mask", dtype, {tokens(), dim()});
    expect_weight(weight, "weight", dtype, {std::max<Index>(words(), 1), dim()});
    expect(bias, "bias", dtype, {words()});
    expect(targets, "targets", DType::int64, {tokens()});
    expect(log_probs, "log_probs", dtype, {tokens()});
    expect_optional(grad_hidden, "grad_hidden", dtype, {tokens(), dim()});
    expect_optional(grad_weight, "grad_weight", dtype, {words(), dim()});
    expect_optional(grad_bias, "grad_bias", dtype, {words()});
  }
};

void full_softmax(const Context&, const FullSoftmax&);

}  // namespace charcnn
