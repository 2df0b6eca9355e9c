// A dropout mask from a hash of each element's position, so that threads can share the work.
// CPU only: torch's own generator there is serial, and takes a tenth of a training step.
#pragma once

#include "array.h"

namespace charcnn {

struct DropoutMask {
  Array seed;   // int64 (1)
  double rate;  // the chance of a 0; the other elements are 1 / (1 - rate)
  Array mask;   // (elements)

  void check() const {
    expect(seed, "seed", DType::int64, {1});
    expect(mask, "mask", mask.dtype, {mask.shape[0]});
    require(rate >= 0 && rate < 1, "dropout: expected a rate of at least 0 and below 1");
  }
};

void dropout_mask(const Context&, const DropoutMask&);

}  // namespace charcnn
