// Products that skip what dropout removed from their left factor, in float32.
//
// With scattered zeros, few multiplications can share the loading of the right factor. It is
// therefore cut into tiles that stay in L1, from which x86 cores load almost as fast as they
// multiply, and rows go in pairs, which share the loads for the entries that both have kept.
// In bfloat16 the entries would have to be paired up as they are loaded, which eats the gain.
#pragma once

#include "cpu/gemm.h"

namespace charcnn {

// Whether a product is better done this way, given its left factor's dropout mask.
bool is_worth_skipping(const Context& context, const float* mask, Extents extents);

// Brings memory into L2 a few cache lines at a time, while a product goes through `rows` rows in
// pairs.
class Fetch {
 public:
  Fetch() = default;
  Fetch(const float* data, Index count, Index rows)
      : data_(data), count_(count), step_(ceil_div(count, ceil_div(rows, 2) * kLine) * kLine) {}

  void some() {
    for (const Index end = std::min(count_, next_ + step_); next_ < end; next_ += kLine) {
      __builtin_prefetch(data_ + next_, 0, 2);
    }
  }

 private:
  static constexpr Index kLine = 64 / sizeof(float);
  const float* data_ = nullptr;
  Index count_ = 0, step_ = 0, next_ = 0;
};

// A left factor's kept entries, by tiles of the depth. Threads may fill different tiles at once.
// The tile of a right factor is (tile_depth, kColumns).
class SparseFactor {
 public:
  static constexpr Index kVectors = kVectorRegisters == 32 ? 8 : 6;
  static constexpr Index kColumns = kVectors * kLanes<float>;

  SparseFactor(Index max_rows, Index max_depth);

  Index tile_depth() const { return tile_depth_; }
  Index tile_capacity() const { return ceil_div(max_rows_, 2) * (2 * tile_depth_ + 4 * kGroup); }
  Index tiles(Index depth) const { return ceil_div(depth, tile_depth_); }
  Range span(Index tile, Index depth) const {
    return {tile * tile_depth_, std::min(depth, (tile + 1) * tile_depth_)};
  }

  // `mask` is laid out as `factor` is, and is 0 at the entries to skip.
  void fill(Index tile, Factor<float> factor, const float* mask, Index rows, Index depth) const;

  // output (rows, kColumns) = its start + this tile x right
  void multiply(Index tile, Output<float> output, const float* right, Index rows,
                Fetch& ahead) const;

  // `dots` has a place for each of the tile's `entries`. To that of (row, k) is added the dot
  // product of that row of `left`, (rows, kColumns), and row k of `right`.
  void add_dots(Index tile, float* dots, const float* left, const float* right, Index rows,
                Fetch& ahead) const;
  Index entries(Index tile) const { return *entries_.part(tile); }
  // Spreads `dots` over the tile's part of a dense (rows, depth) matrix, with zeros between.
  void spread(Index tile, float* dense, const float* dots, Index rows, Index depth) const;

 private:
  static constexpr Index kGroup = 4;  // dot products that are reduced together

  template <class Body>
  void for_each_pair(Index tile, Index rows, Body body) const;

  const Index tile_depth_, max_rows_;
  // For each tile and each pair of rows, three lists: the depths that the first row alone has kept,
  // the second alone, and both. Each is padded to whole groups of values.
  const Scratch<std::uint16_t> counts_;   // without that padding
  const Scratch<std::uint16_t> offsets_;  // of each depth's row in the right factor's tile
  const Scratch<float> values_;           // one for each depth, or two side by side
  const Scratch<Index> entries_;          // the tile's number of values
};

}  // namespace charcnn
