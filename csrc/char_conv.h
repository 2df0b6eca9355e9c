// Character embedding, convolutions of several widths, max over positions, activation.
//
// A word is read as its ids, extended to `length()` with padding_idx (zero vectors if there is
// none), between conv_padding zero vectors on each side. With mask_padding the word is first
// stripped of padding at both ends, windows over any padding left inside it do not count, and a
// filter with no window gives 0. An empty word has no window.
#pragma once

#include "array.h"

namespace charcnn {

// Winners are positions in the padded word, stored as unsigned 16-bit numbers.
inline constexpr Index kNoWindow = 65535;

struct CharConv {
  Array ids;                   // int64 (words, characters)
  Array embedding;             // (num_chars, char_dim)
  std::vector<Array> weights;  // each (count, char_dim, width)
  Activation activation;
  Index conv_padding;
  Index padding_idx;  // -1 for none; this row of the embedding is read but gets no gradient
  bool mask_padding;
  Array output;   // (words, features), written by the forward pass and read by the backward
  Array winners;  // int16 (words, features), likewise
  Array notes;    // CUDA only, likewise: int32, of the size that cuda/spelling.cuh needs

  Index words() const { return ids.shape[0]; }
  Index num_chars() const { return embedding.shape[0]; }
  Index char_dim() const { return embedding.shape[1]; }
  Index features() const { return output.shape[1]; }
  Index widest() const {
    Index width = 0;
    for (const Array& weight : weights) width = std::max(width, weight.shape[2]);
    return width;
  }
  Index length() const { return std::max(ids.shape[1], widest() - 2 * conv_padding); }
  Index padded_length() const { return length() + 2 * conv_padding; }

  void check() const {
    expect(ids, "ids", DType::int64, {words(), ids.shape[1]});
    expect(embedding, "embedding", embedding.dtype, {num_chars(), char_dim()});
    Index total = 0;
    for (const Array& weight : weights) {
      expect(weight, "weight", embedding.dtype, {weight.shape[0], char_dim(), weight.shape[2]});
      require(weight.size() > 0, "weight: expected at least one filter, tap and dimension");
      total += weight.shape[0];
    }
    expect(output, "output", embedding.dtype, {words(), total});
    expect(winners, "winners", DType::int16, {words(), total});
    expect_in_range(conv_padding, "conv_padding", kNoWindow);
    expect_in_range(padded_length(), "word length", kNoWindow + 1);
    if (padding_idx != -1) expect_in_range(padding_idx, "padding_idx", num_chars());
  }
};

struct CharConvForward {
  CharConv conv;
  std::vector<Array> biases;  // each (count)

  void check() const {
    conv.check();
    require(biases.size() == conv.weights.size(), "expected one bias for each weight");
    for (std::size_t i = 0; i < biases.size(); ++i) {
      expect(biases[i], "bias", conv.embedding.dtype, {conv.weights[i].shape[0]});
    }
  }
};

// Each gradient is optional, and is overwritten.
struct CharConvBackward {
  CharConv conv;
  Array grad_output;
  Array grad_embedding;
  std::vector<Array> grad_weights;
  std::vector<Array> grad_biases;
  // Optional, CPU only: int64 (tokens). grad_output then has a row for each token, which is a copy
  // of the word that it names here.
  Array index;

  void check() const {
    conv.check();
    const DType dtype = conv.embedding.dtype;
    expect(grad_output, "grad_output", dtype,
           {index.present ? index.shape[0] : conv.words(), conv.features()});
    expect_optional(index, "index", DType::int64, {index.shape[0]});
    expect_optional(grad_embedding, "grad_embedding", dtype, {conv.num_chars(), conv.char_dim()});
    require(grad_weights.size() == conv.weights.size() && grad_biases.size() == conv.weights.size(),
            "expected a gradient or None for each weight and bias");
    for (std::size_t i = 0; i < conv.weights.size(); ++i) {
      const Index* shape = conv.weights[i].shape;
      expect_optional(grad_weights[i], "grad_weight", dtype, {shape[0], shape[1], shape[2]});
      expect_optional(grad_biases[i], "grad_bias", dtype, {shape[0]});
    }
  }
};

void char_conv_forward(const Context&, const CharConvForward&);
void char_conv_backward(const Context&, const CharConvBackward&);

}  // namespace charcnn
