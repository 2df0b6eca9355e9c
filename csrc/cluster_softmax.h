// The second level of the hierarchical softmax: each token's log-probability within its target's
// cluster. Cluster c owns rows offsets[c] to offsets[c + 1] of the weight.
//
// Sums (log_probs, residuals, directions) are float64 for float64 input and float32 otherwise.
#pragma once

#include "array.h"

namespace charcnn {

struct ClusterSoftmax {
  Array hidden;   // (tokens, dim)
  Array offsets;  // int64 (clusters + 1), rising from 0 to the number of words
  Array targets;  // int64 (tokens): a row of the weight, or -1 for a token to ignore
  // (tokens, largest cluster): one-hot minus softmax, for the backward pass. Rows are in the stable
  // order of the tokens' clusters, and only a cluster's own columns are defined. Optional in the
  // forward pass.
  Array residuals;

  Index tokens() const { return hidden.shape[0]; }
  Index dim() const { return hidden.shape[1]; }
  Index clusters() const { return offsets.shape[0] - 1; }
  DType sum_dtype() const { return hidden.dtype == DType::float64 ? hidden.dtype : DType::float32; }

  void check() const {
    expect(hidden, "hidden", hidden.dtype, {tokens(), dim()});
    expect(offsets, "offsets", DType::int64, {std::max<Index>(clusters(), 1) + 1});
    expect(targets, "targets", DType::int64, {tokens()});
    expect_optional(residuals, "residuals", sum_dtype(), {tokens(), residuals.shape[1]});
  }
};

struct ClusterSoftmaxForward {
  ClusterSoftmax softmax;
  Array weight;     // (words, dim)
  Array bias;       // (words)
  Array log_probs;  // (tokens); 0 where ignored
  // Optional (tokens, dim): d log_prob / d hidden. Forming it now, while the cluster is in cache,
  // spares the backward pass from reading the weight.
  Array directions;
  Index largest;  // words in the largest cluster, which CUDA cannot read back from the offsets

  void check() const {
    softmax.check();
    expect_weight(weight, "weight", softmax.hidden.dtype, {weight.shape[0], softmax.dim()});
    expect_weight(bias, "bias", softmax.hidden.dtype, {weight.shape[0]});
    expect(log_probs, "log_probs", softmax.sum_dtype(), {softmax.tokens()});
    expect_optional(directions, "directions", softmax.sum_dtype(),
                    {softmax.tokens(), softmax.dim()});
  }
};

struct ClusterSoftmaxBackward {
  ClusterSoftmax softmax;
  Array grad_log_probs;  // (tokens)
  // Dense, the gradients have a row for each word. Compact, they have only the rows of the
  // clusters that hold a target, in order. Either way every row is written.
  bool compact;
  Array grad_weight;
  Array grad_bias;

  void check() const {
    softmax.check();
    require(softmax.residuals.present, "the backward pass needs the residuals");
    expect(grad_log_probs, "grad_log_probs", softmax.sum_dtype(), {softmax.tokens()});
    expect(grad_weight, "grad_weight", softmax.hidden.dtype, {grad_weight.shape[0], softmax.dim()});
    expect(grad_bias, "grad_bias", softmax.hidden.dtype, {grad_weight.shape[0]});
  }
};

void cluster_softmax_forward(const Context&, const ClusterSoftmaxForward&);
void cluster_softmax_backward(const Context&, const ClusterSoftmaxBackward&);

}  // namespace charcnn
