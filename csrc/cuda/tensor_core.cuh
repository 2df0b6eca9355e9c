// A warp's product of bfloat16 matrices, (16 x 16) by (16 x 8), added to float32 sums.
#pragma once

#include "cuda/device.cuh"

namespace charcnn {

// Two bfloat16 in a register, the first in the low half. A NaN becomes 0x7fff.
CHARCNN_INLINE unsigned pair_of(float first, float second) {
  return __bfloat16_as_ushort(__nv_bfloat16(first)) |
         unsigned{__bfloat16_as_ushort(__nv_bfloat16(second))} << 16;
}

CHARCNN_INLINE float dot_of_pairs(unsigned a, unsigned b) {
  return __uint_as_float(a << 16) * __uint_as_float(b << 16) +
         __uint_as_float(a >> 16 << 16) * __uint_as_float(b >> 16 << 16);
}

// Lane 4g + t holds, of `left`, rows g, g + 8, g, g + 8 at its first, first, second and second pair
// of depths; of `right`, column g at those two pairs; of `sums`, rows g and g + 8 at columns 2t and
// 2t + 1.
CHARCNN_INLINE void add_product(float (&sums)[4], const unsigned (&left)[4], unsigned right0,
                                unsigned right1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1));
#else
  const auto from = [](int source, unsigned low, unsigned high) {
    return __shfl_sync(kAllLanes, low | std::uint64_t{high} << 32, source);
  };
#pragma unroll 1
  for (int t = 0; t < 4; ++t) {
    const int row_lane = lane() / 4 * 4 + t, column_lane = lane() % 4 * 8 + t;
    const std::uint64_t rows[] = {from(row_lane, left[0], left[2]),
                                  from(row_lane, left[1], left[3])};
    const std::uint64_t columns[] = {from(column_lane, right0, right1),
                                     from(column_lane + 4, right0, right1)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const std::uint64_t a = rows[i / 2], b = columns[i % 2];
      sums[i] += dot_of_pairs(a, b) + dot_of_pairs(a >> 32, b >> 32);
    }
  }
#endif
}

}  // namespace charcnn
