// Products on Intel's tile registers, which take the same words as AVX-512's bfloat16 instruction.
#pragma once

#include <atomic>

#include "cpu/gemm.h"

namespace charcnn {

// Holds the calling thread's tiles. torch's own products set them up differently in between.
class TileUnit {
 public:
  static constexpr Index kSide = 32;  // of the largest output: two tiles by two
  static constexpr Index kWords = 16;

  TileUnit() = default;
  TileUnit(const TileUnit&) = delete;
  ~TileUnit() { _tile_release(); }

  // `panel` is (words, kSide). Both factors are filled with zeros to a multiple of kWords.
  //
  // The four tiles have one shape, and overlap where a side is odd. So no edge needs a mask.
  void multiply(Output<float> output, Factor<float> left, const float* panel, Index rows,
                Index columns, Index words) {
    const Index height = ceil_div(rows, 2), width = ceil_div(columns, 2);
    const Index down = rows - height, across = columns - width;
    set_shape(height, width);
    fence();
    if (output.start) {
      const Index stride = output.start_stride * sizeof(float);
      _tile_loadd(0, output.from(0, 0).start, stride);
      _tile_loadd(1, output.from(0, across).start, stride);
      _tile_loadd(2, output.from(down, 0).start, stride);
      _tile_loadd(3, output.from(down, across).start, stride);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }

    const Index left_stride = left.stride * sizeof(float), panel_stride = kSide * sizeof(float);
    for (Index word = 0, row = 0; word < words; word += kWords) {
      // The left factor stays in L1 while the panels stream past it.
      _tile_loadd(4, left.data + word, left_stride);
      _tile_stream_loadd(6, panel + word * kSide, panel_stride);
      _tile_dpbf16ps(0, 4, 6);
      _tile_stream_loadd(7, panel + word * kSide + across, panel_stride);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(5, left.data + down * left.stride + word, left_stride);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
      // The next output lies to the right.
      for (const Index end = std::min(rows, row + 4); row < end; ++row) {
        __builtin_prefetch(output.from(row, kSide + 15).data, 1);
        __builtin_prefetch(output.from(row, kSide + 31).data, 1);
      }
    }

    const Index stride = output.stride * sizeof(float);
    _tile_stored(0, output.from(0, 0).data, stride);
    _tile_stored(1, output.from(0, across).data, stride);
    _tile_stored(2, output.from(down, 0).data, stride);
    _tile_stored(3, output.from(down, across).data, stride);
    fence();
  }

 private:
  // GCC's tile intrinsics do not tell it which memory they use.
  static void fence() { std::atomic_signal_fence(std::memory_order_seq_cst); }

  // Tiles 0 to 3 are sums, 4 and 5 the left factor, 6 and 7 the right one.
  void set_shape(Index height, Index width) {
    if (config_.rows[0] == height && config_.bytes[0] == width * 4) return;
    for (int tile = 0; tile < 8; ++tile) {
      config_.rows[tile] = tile < 6 ? height : kWords;
      config_.bytes[tile] = (tile == 4 || tile == 5 ? kWords : width) * 4;
    }
    asm volatile("ldtilecfg %0" : : "m"(config_));  // the intrinsic declares only 8 bytes as read
  }

  struct alignas(64) {
    std::uint8_t palette = 1, reserved[15] = {};
    std::uint16_t bytes[16] = {};  // in a row
    std::uint8_t rows[16] = {};
  } config_;
};

}  // namespace charcnn
