// Sharing repeated words: find the distinct rows, and sum their copies' gradients. CPU only.
#pragma once

#include "array.h"

namespace charcnn {

struct UniqueRows {
  Array ids;       // int64 (rows, length)
  Array distinct;  // int64 (rows, length); the first rows are written, in order of appearance
  Array index;     // int64 (rows): where each row is in `distinct`

  void check() const {
    expect(ids, "ids", DType::int64, {ids.shape[0], ids.shape[1]});
    expect(distinct, "distinct", DType::int64, {ids.shape[0], ids.shape[1]});
    expect(index, "index", DType::int64, {ids.shape[0]});
  }
};

struct SumRows {
  Array values;  // (rows, dim)
  Array index;   // int64 (rows): the row of `sums` that each value is added to
  Array sums;    // (groups, dim), overwritten

  void check() const {
    expect(values, "values", values.dtype, {values.shape[0], values.shape[1]});
    expect(index, "index", DType::int64, {values.shape[0]});
    expect(sums, "sums", values.dtype, {sums.shape[0], values.shape[1]});
  }
};

// Returns the number of distinct rows.
Index unique_rows(const Context&, const UniqueRows&);
void sum_rows(const Context&, const SumRows&);

}  // namespace charcnn
