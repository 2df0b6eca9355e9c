// Both levels of the hierarchical softmax and its loss in one call, without gradients. On a few
// tokens the separate calls around the two levels cost several times their arithmetic. CPU only.
#pragma once

#include "array.h"

namespace charcnn {

struct HierarchicalSoftmax {
  Array hidden;          // (tokens, dim)
  Array targets;         // int64 (tokens): a word, or `ignore_index`
  Array cluster_weight;  // (clusters, dim)
  Array cluster_bias;    // (clusters)
  Array weight;          // (words, dim)
  Array bias;            // (words)
  Array offsets;         // int64 (clusters + 1), as in cluster_softmax.h
  Array word_rows;       // int64 (words): each word's row of the weight
  Array clusters;        // int64 (words): each word's cluster
  Index ignore_index;
  Array log_probs;  // (tokens); 0 where ignored
  Array loss;       // (): their negated mean over the targets that are not ignored

  Index tokens() const { return hidden.shape[0]; }
  Index words() const { return weight.shape[0]; }

  // Each level checks its own arguments.
  void check() const {
    expect(targets, "targets", DType::int64, {tokens()});
    expect(word_rows, "word_rows", DType::int64, {words()});
    expect(clusters, "clusters", DType::int64, {words()});
    expect(log_probs, "log_probs", hidden.dtype, {tokens()});
    expect(loss, "loss", hidden.dtype, {});
  }
};

void hierarchical_softmax(const Context&, const HierarchicalSoftmax&);

}  // namespace charcnn
