// The two factors of a linear map, copied into half precision and extended with zeros, and the way
// back for their gradients. The bias rides in the product: it is one more column of the weight,
// opposite a column of ones. CUDA only.
#pragma once

#include "array.h"

namespace charcnn {

struct Padded {
  Array matrix;  // (rows, columns), float32 or like `padded`
  Array column;  // optional (rows), like `matrix`: what follows its last column
  bool ones;     // ones follow it instead
  Array padded;  // absent to leave this factor out

  void check(DType dtype) const {
    if (!padded.present) return;
    const Index rows = matrix.shape[0], columns = matrix.shape[1];
    expect(matrix, "matrix", matrix.dtype == dtype ? dtype : DType::float32, {rows, columns});
    expect_optional(column, "bias", matrix.dtype, {rows});
    expect(padded, "padded", dtype,
           {std::max(rows, padded.shape[0]),
            std::max(columns + (column.present || ones), padded.shape[1])});
  }
};

struct Factors {
  Padded input, weight;

  const Array& either() const { return input.padded.present ? input.padded : weight.padded; }

  void check() const {
    input.check(either().dtype);
    weight.check(either().dtype);
  }
};

void padding_forward(const Context&, const Factors&);   // writes `padded`
void padding_backward(const Context&, const Factors&);  // writes `matrix` and `column`

}  // namespace charcnn
