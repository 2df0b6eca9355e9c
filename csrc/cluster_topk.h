// The k most probable words of a hierarchical softmax, best first. Ties go to the lower label, and
// NaN counts as the largest value, as in torch.topk. Only the clusters that can matter are read.
#pragma once

#include "cluster_softmax.h"

namespace charcnn {

struct ClusterTopK {
  Array hidden;   // (tokens, dim)
  Array first;    // (tokens, clusters): each cluster's log-probability
  Array weight;   // (words, dim)
  Array bias;     // (words)
  Array offsets;  // int64 (clusters + 1), as in cluster_softmax.h
  // int64 (words): what to report for each row of the weight. A row with -1 is never reported, but
  // keeps its share of the probability.
  Array labels;
  // Each (tokens, k). Places for which no word is left hold -inf and -1.
  Array values;
  Array indices;

  Index tokens() const { return hidden.shape[0]; }
  Index dim() const { return hidden.shape[1]; }
  Index words() const { return weight.shape[0]; }
  Index k() const { return values.shape[1]; }

  void check() const {
    expect(hidden, "hidden", hidden.dtype, {tokens(), dim()});
    expect(first, "first", hidden.dtype, {tokens(), first.shape[1]});
    expect_weight(weight, "weight", hidden.dtype, {words(), dim()});
    expect(bias, "bias", hidden.dtype, {words()});
    expect(offsets, "offsets", DType::int64, {first.shape[1] + 1});
    expect(labels, "labels", DType::int64, {words()});
    expect(values, "values", hidden.dtype, {tokens(), std::max<Index>(k(), 1)});
    expect(indices, "indices", DType::int64, {tokens(), k()});
  }
};

void cluster_topk(const Context&, const ClusterTopK&);

}  // namespace charcnn
