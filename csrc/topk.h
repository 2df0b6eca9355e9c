// The k most probable words of a softmax, best first. Ties go to the lower label, and NaN counts as
// the largest value, as in torch.topk. CPU only.
#pragma once

#include "array.h"

namespace charcnn {

struct TopK {
  Array hidden;  // (tokens, dim)
  Array weight;  // (words, dim)
  Array bias;    // (words)
  // int64 (words): what to report for each row of the weight, if not its number. A row with -1 is
  // never reported, but keeps its share of the probability.
  Array labels;
  // Each (tokens, k): log-probabilities and labels. Places with no word left hold -inf and -1.
  Array values;
  Array indices;

  Index tokens() const { return hidden.shape[0]; }
  Index dim() const { return hidden.shape[1]; }
  Index words() const { return weight.shape[0]; }
  Index k() const { return values.shape[1]; }
  Index label(Index row) const { return labels.present ? labels.as<Index>()[row] : row; }

  void check() const {
    expect(hidden, "hidden", hidden.dtype, {tokens(), dim()});
    expect_weight(weight, "weight", hidden.dtype, {words(), dim()});
    expect_weight(bias, "bias", hidden.dtype, {words()});
    expect_optional(labels, "labels", DType::int64, {words()});
    expect(values, "values", hidden.dtype, {tokens(), std::max<Index>(k(), 1)});
    expect(indices, "indices", DType::int64, {tokens(), k()});
  }
};

// The same for a hierarchical softmax. Only the clusters that can matter are read.
struct ClusterTopK {
  TopK topk;
  Array first;    // (tokens, clusters): each cluster's log-probability
  Array offsets;  // int64 (clusters + 1), as in cluster_softmax.h

  void check() const {
    topk.check();
    expect(first, "first", topk.hidden.dtype, {topk.tokens(), first.shape[1]});
    expect(offsets, "offsets", DType::int64, {first.shape[1] + 1});
  }
};

void topk(const Context&, const TopK&);
void cluster_topk(const Context&, const ClusterTopK&);

}  // namespace charcnn
