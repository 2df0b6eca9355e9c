// The matrix product behind every linear map. CPU only: on CUDA, torch calls cuBLAS.
#pragma once

#include "array.h"

namespace charcnn {

struct Matmul {
  Array left;  // (rows, depth), or its transpose
  bool transpose_left;
  Array right;  // (depth, columns), or its transpose
  bool transpose_right;
  Array bias;    // optional (columns)
  Array output;  // (rows, columns)

  Index rows() const { return left.shape[transpose_left]; }
  Index depth() const { return left.shape[!transpose_left]; }
  Index columns() const { return right.shape[!transpose_right]; }

  void check() const {
    expect(left, "input", left.dtype, {left.shape[0], left.shape[1]});
    expect_weight(right, "weight", left.dtype,
                  {transpose_right ? columns() : depth(), transpose_right ? depth() : columns()});
    expect_optional(bias, "bias", left.dtype, {columns()});
    expect(output, "output", left.dtype, {rows(), columns()});
  }
};

void matmul(const Context&, const Matmul&);

}  // namespace charcnn
