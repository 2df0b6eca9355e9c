// A hierarchical softmax's whole distribution from its logits: a log-softmax within each cluster,
// plus the cluster's own log-probability, in the order of the words' ids.
#pragma once

#include "array.h"

namespace charcnn {

struct ClusterLogits {
  Array logits;     // (tokens, words), in the order of the weight's rows
  Array offsets;    // int64 (clusters + 1), as in cluster_softmax.h
  Array row_words;  // int64 (words), a permutation: each row's word

  Index tokens() const { return logits.shape[0]; }
  Index words() const { return logits.shape[1]; }
  Index clusters() const { return offsets.shape[0] - 1; }

  void check() const {
    expect_by_word(logits, "logits");
    expect(offsets, "offsets", DType::int64, {std::max<Index>(clusters(), 1) + 1});
    expect(row_words, "row_words", DType::int64, {words()});
  }

  void expect_by_word(const Array& array, const char* name) const {
    expect(array, name, logits.dtype, {tokens(), words()});
  }
};

struct ClusterDistributionForward {
  ClusterLogits second;
  Array first;      // (tokens, clusters): each cluster's log-probability
  Array log_probs;  // (tokens, words)

  void check() const {
    second.check();
    expect(first, "first", second.logits.dtype, {second.tokens(), second.clusters()});
    second.expect_by_word(log_probs, "log_probs");
  }
};

struct ClusterDistributionBackward {
  ClusterLogits second;
  Array grad_log_probs, grad_first, grad_logits;

  void check() const {
    second.check();
    second.expect_by_word(grad_log_probs, "grad_log_probs");
    expect(grad_first, "grad_first", second.logits.dtype, {second.tokens(), second.clusters()});
    second.expect_by_word(grad_logits, "grad_logits");
  }
};

void cluster_distribution_forward(const Context&, const ClusterDistributionForward&);
void cluster_distribution_backward(const Context&, const ClusterDistributionBackward&);

}  // namespace charcnn
