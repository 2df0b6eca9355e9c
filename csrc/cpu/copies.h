// The copies of each distinct row, as linked lists in order.
#pragma once

#include <utility>

#include "array.h"

namespace charcnn {

struct Copies {
  std::vector<Index> first, next;  // -1 ends a list

  // Without an index, each row is its own only copy.
  Copies(const Array& index, Index rows)
      : first(rows, -1), next(index.present ? index.size() : rows) {
    for (Index copy = next.size(); copy-- > 0;) {
      const Index row = index.present ? index.as<Index>()[copy] : copy;
      expect_in_range(row, "index", rows);
      next[copy] = std::exchange(first[row], copy);
    }
  }
};

}  // namespace charcnn
