// A linear map and its gradients, for one chunk of rows and one block of outputs at a time, so that
// an op can work on each block while it is in cache. The two classes have the same interface.
//
// A team takes a chunk through `prepare`, a barrier, `forward` and `backward` on blocks that the
// threads divide, a barrier, and `finish`. A block is (rows, kStride).
#pragma once

#include "cpu/sparse.h"

namespace charcnn {

template <class T>
struct Projection {
  const T* input;  // (rows, dim)
  // Optional, likewise. Where it is 0, so is the input, whose gradient is not needed there.
  const T* mask;
  Array weight;                 // (outputs, dim); only the dense class takes half precision
  const T* bias;                // (outputs)
  T *grad_input, *grad_weight;  // each optional
  Index outputs, dim;
  Index chunk_rows;  // at most
  int threads;
};

template <class T>
class DenseProjection {
 public:
  static constexpr Index kBlockOutputs = 384;
  // Not a power of two, so that a block's rows spread over the cache's sets.
  static constexpr Index kStride = kBlockOutputs + kLanes<T>;

  DenseProjection(const Context& context, const Projection<T>& map);

  Index blocks() const { return blocks_; }
  Range outputs_of(Index block) const { return split(map_.outputs, block, blocks_, kLanes<T>); }

  void prepare(const Team& team, Range rows) const;
  void forward(const Team& team, Range rows, Index block, T* output) const;
  // May overwrite `grad`. The weight's gradient is set by the first chunk and added to by the rest.
  void backward(const Team& team, Range rows, Index block, T* grad) const;
  void finish(const Team& team, Range rows) const;

 private:
  const Projection<T> map_;
  const Gemm<T> gemm_;
  const Index blocks_;
  const Scratch<T> grad_input_;  // (rows, dim) for each thread
  const Scratch<T> packed_input_;
};

class SparseProjection {
 public:
  static constexpr Index kStride = SparseFactor::kColumns;

  SparseProjection(const Context& context, const Projection<float>& map);

  Index blocks() const { return ceil_div(map_.outputs, kStride); }
  Range outputs_of(Index block) const {
    return {block * kStride, std::min(map_.outputs, (block + 1) * kStride)};
  }

  void prepare(const Team& team, Range rows) const;
  void forward(const Team& team, Range rows, Index block, float* output) const;
  void backward(const Team& team, Range rows, Index block, float* grad) const;
  void finish(const Team& team, Range rows) const;

 private:
  const float* weight() const { return map_.weight.as<float>(); }
  const float* packed_weights(const Team& team, Index block, Index tile) const;
  Fetch fetch_rows(const float* matrix, Index block, Index rows) const;
  float* dots(Index thread, Index tile) const {
    return dots_.part(thread) + tile * input_.tile_capacity();
  }

  const Projection<float> map_;
  const SparseFactor input_, transposed_input_;
  // For each thread:
  const Scratch<float> weight_tile_;
  const Scratch<float> dots_;         // the input's gradient at the kept entries
  const Scratch<float> grad_weight_;  // a block's, transposed: (dim, kStride)
};

}  // namespace charcnn
