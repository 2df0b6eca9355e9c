// The matrix product that all CPU ops share: one register-tiled micro-kernel and its packing.
// Everything here runs on the calling thread; an op divides its own work, and follows each block of
// the product with its own arithmetic while that block is in cache.
//
// The micro-kernel consumes "words" along the depth: one element, or with bf16 two rounded ones.
#pragma once

#include "cpu/parallel.h"

namespace charcnn {

// A factor of the product. A "line" is a row of the left factor or a column of the right one.
template <class T>
struct Factor {
  const T* data;
  Index stride;
  bool depth_contiguous;  // element (line, k) is at line * stride + k, else at k * stride + line

  Factor from(Index line, Index k) const {
    return {data + (depth_contiguous ? line * stride + k : k * stride + line), stride,
            depth_contiguous};
  }
};

template <class T>
Factor<T> along_depth(const T* data, Index stride) {
  return {data, stride, true};
}

template <class T>
Factor<T> across_depth(const T* data, Index stride) {
  return {data, stride, false};
}

// Where a product goes: data[row, column] = start[row, column] + product. The start is nothing, a
// bias (stride 0), or the output itself.
template <class T>
struct Output {
  T* data;
  Index stride;
  const T* start = nullptr;
  Index start_stride = 0;

  Output accumulating(bool yes = true) const {
    return yes ? Output{data, stride, data, stride} : *this;
  }

  Output from(Index row, Index column) const {
    return {data + row * stride + column, stride,
            start ? start + row * start_stride + column : nullptr, start_stride};
  }
};

struct Extents {
  Index rows, columns, depth;
};

struct Block {
  Range rows, columns;
};

// This thread's block of a rows x columns output, on the grid of threads that finishes soonest.
// Columns are cut at multiples of `unit`.
Block share_grid(const Team& team, Index rows, Index columns, Index unit);

template <class T>
class Gemm {
 public:
  explicit Gemm(const Context& context)
      : bf16_(context.bf16 && std::is_same_v<T, float> && has_bf16()) {}

  void multiply(Output<T> output, Factor<T> left, Factor<T> right, Extents extents) const;

  // For a right factor that serves many products: pack it once, in any number of pieces that each
  // start at a whole vector of columns. A piece's last vector is filled with zeros.
  Index packed_size(Index columns, Index depth) const;
  void pack(T* packed, Index first_column, Factor<T> right, Index columns, Index depth) const;
  void multiply_packed(Output<T> output, Factor<T> left, const T* packed, Extents extents) const;

 private:
  Index words(Index depth) const { return bf16_ ? ceil_div(depth, 2) : depth; }
  void multiply_block(Output<T> output, Factor<T> left, const T* panels, Index panel_words,
                      Extents extents) const;

  bool bf16_;
};

}  // namespace charcnn
