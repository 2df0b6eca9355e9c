// Drawing from softmaxes. Each token brings a number from [0, 1), and gets the word at which the
// running sum of its probabilities passes that number. Logits without a softmax are an error.
#pragma once

#include "array.h"

namespace charcnn {

struct Draws {
  Array uniforms;  // float64 (tokens)
  Array words;     // int64 (tokens): the result

  Index tokens() const { return uniforms.shape[0]; }

  void check() const {
    expect(uniforms, "uniforms", DType::float64, {tokens()});
    expect(words, "words", DType::int64, {tokens()});
  }
};

struct Draw {
  Draws draws;
  Array logits;  // (tokens, words)

  void check() const {
    draws.check();
    expect(logits, "logits", logits.dtype, {draws.tokens(), logits.shape[1]});
  }
};

// The second level of a hierarchical softmax. A word is a row of the weight.
struct ClusterDraw {
  Draws draws;
  Array hidden;    // (tokens, dim)
  Array clusters;  // int64 (tokens): where to draw from
  Array weight;    // (words, dim)
  Array bias;      // (words)
  Array offsets;   // int64 (clusters + 1), as in cluster_softmax.h

  void check() const {
    draws.check();
    expect(hidden, "hidden", hidden.dtype, {draws.tokens(), hidden.shape[1]});
    expect(clusters, "clusters", DType::int64, {draws.tokens()});
    expect_weight(weight, "weight", hidden.dtype, {weight.shape[0], hidden.shape[1]});
    expect_weight(bias, "bias", hidden.dtype, {weight.shape[0]});
    expect(offsets, "offsets", DType::int64, {std::max<Index>(offsets.shape[0], 2)});
  }
};

void draw(const Context&, const Draw&);
void cluster_draw(const Context&, const ClusterDraw&);

}  // namespace charcnn
