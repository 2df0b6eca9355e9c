// The matrix product that all CPU ops share: one register-tiled micro-kernel and its packing.
// Everything here runs on the calling thread; an op divides its own work, and follows each block of
// the product with its own arithmetic while that block is in cache.
//
// The micro-kernel consumes "words" along the depth: one element, or with bf16 two rounded ones.
#pragma once

#include "cpu/half.h"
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

// A factor whose type is known at run time: that of the product or, for float32, half precision.
struct AnyFactor {
  const void* data;
  DType dtype;
  Index stride;
  bool depth_contiguous;

  template <class T>
  AnyFactor(Factor<T> factor)
      : data(factor.data),
        dtype(std::is_same_v<T, double> ? DType::float64 : DType::float32),
        stride(factor.stride),
        depth_contiguous(factor.depth_contiguous) {}

  AnyFactor(const Array& matrix, bool rows_are_lines)
      : data(matrix.data),
        dtype(matrix.dtype),
        stride(matrix.shape[1]),
        depth_contiguous(rows_are_lines) {}

  AnyFactor from(Index line, Index k) const {
    const Index bytes = is_half(dtype) ? 2 : dtype == DType::float32 ? 4 : 8;
    AnyFactor rest = *this;
    rest.data = Factor<char>{static_cast<const char*>(data), stride, depth_contiguous}
                    .from(line * bytes, k * bytes)
                    .data;
    return rest;
  }

  template <class Stored>
  Factor<Stored> as() const {
    return {static_cast<const Stored*>(data), stride, depth_contiguous};
  }

  // Calls body(factor) with the type that is stored.
  template <class T, class Body>
  void visit(Body body) const {
    if constexpr (std::is_same_v<T, float>) {
      if (dtype == DType::bfloat16) return body(as<BFloat16>());
      if (dtype == DType::float16) return body(as<Float16>());
    }
    body(as<T>());
  }
};

// The rows of a matrix, from `first_row` on.
inline AnyFactor along_depth(const Array& matrix, Index first_row) {
  return AnyFactor(matrix, true).from(first_row, 0);
}

inline AnyFactor across_depth(const Array& matrix, Index first_row) {
  return AnyFactor(matrix, false).from(0, first_row);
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

  void multiply(Output<T> output, Factor<T> left, AnyFactor right, Extents extents) const;

  // For a right factor that serves many products: pack it once, in any number of pieces that each
  // start at a whole vector of columns. A piece's last vector is filled with zeros.
  Index packed_size(Index columns, Index depth) const;
  void pack(T* packed, Index first_column, AnyFactor right, Index columns, Index depth) const;
  void multiply_packed(Output<T> output, AnyFactor left, const T* packed, Extents extents) const;

 private:
  Index words(Index depth) const { return bf16_ ? ceil_div(depth, 2) : depth; }
  void multiply_block(Output<T> output, AnyFactor left, const T* panels, Index panel_words,
                      Extents extents) const;

  bool bf16_;
};

}  // namespace charcnn
