#include "cpu/gemm.h"

#include <array>

namespace charcnn {
namespace {

// A tile of sums fills the registers, less one row of the right factor and one broadcast.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kVectorRegisters == 32 ? 4 : 2;
// The packed right factor is a run of panels, each (words, kPanel).
template <class T>
constexpr Index kPanel = kTileVectors * kLanes<T>;

constexpr Index kBlockWords = 384;    // depth of one pass over the output
constexpr Index kBlockColumns = 768;  // at most
constexpr Index kRunsAhead = 8;       // how far packing fetches ahead
constexpr Index kStripRows = 48;      // rows of the left factor that are packed at a time
// A tile of dot products has enough sums to hide their latency, even in one row.
constexpr Index kDotRows = kVectorRegisters == 32 ? 4 : 3;
constexpr Index kDotColumns = kVectorRegisters == 32 ? 6 : 4;
constexpr Index kDotBytesAhead = 1024;
constexpr Index kFewRows = 16;  // up to here, packing the right factor costs more than it saves

template <class T>
struct Exact {
  static constexpr Index kPack = 1;

  static Vec<T> multiply_add(Vec<T> sum, Vec<T> a, Vec<T> b) { return sum + a * b; }

  template <class Stored>
  static Vec<T> load_along(const Stored* from, Index depth) {
    return load_as<T>(from, depth);
  }

  template <class Stored>
  static Vec<T> load_across(const Stored* from, Index, Index lines, Index) {
    return load_as<T>(from, lines);
  }
};

#ifdef __AVX512BF16__
struct Rounded {
  using V = Vec<float>;
  static constexpr Index kPack = 2;

  static V multiply_add(V sum, V a, V b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }

  template <class Stored>
  static V load_along(const Stored* from, Index depth) {
    const V upper = depth > 16 ? load_as<float>(from + 16, depth - 16) : V{};
    return V(_mm512_cvtne2ps_pbh(upper, load_as<float>(from, depth)));
  }

  template <class Stored>
  static V load_across(const Stored* from, Index stride, Index lines, Index depth) {
    const V even = load_as<float>(from, lines);
    const V odd = depth > 1 ? load_as<float>(from + stride, lines) : V{};
    return V(_mm512_cvtne2ps_pbh(zip<1, float>(even, odd), zip<0, float>(even, odd)));
  }
};
#else
using Rounded = Exact<float>;
#endif

template <class T, class Body>
void with_precision([[maybe_unused]] bool bf16, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (bf16) return body(Rounded{});
  }
  body(Exact<T>{});
}

// Copies a factor as words, a square of vectors at a time, to address(line, word). The stored
// vectors run along the depth or across it, and are padded with zeros.
template <class T, class Precision, bool StoreAlongDepth, class Stored, class Address>
void repack(const Factor<Stored> factor, Index lines, Index depth, Address address) {
  constexpr Index lanes = kLanes<T>, pack = Precision::kPack;
  const Index words = ceil_div(depth, pack);
  // The source is read as runs (lines, or words of the depth) of vectors. `whole` promises that a
  // vector is away from the edges, which spares it every test.
  const auto read = [=](auto along, auto whole, Index run,
                        Index at) __attribute__((always_inline)) {
    const Stored* from =
        factor.data + (along ? run * factor.stride + at * pack : run * pack * factor.stride + at);
    for (Index i = 0; i < pack; ++i) {
      __builtin_prefetch(from + kRunsAhead * factor.stride + i * (along ? lanes : factor.stride));
    }
    return along ? Precision::load_along(from, whole ? lanes * pack : depth - at * pack)
                 : Precision::load_across(from, factor.stride, whole ? lanes : lines - at,
                                          whole ? pack : depth - run * pack);
  };
  const auto write = [=](Index run, Index at, Vec<T> vector) __attribute__((always_inline)) {
    store(StoreAlongDepth ? address(run, at) : address(at, run), vector);
  };
  constexpr std::true_type whole;
  constexpr std::false_type at_edge;

  if (factor.depth_contiguous == StoreAlongDepth) {
    constexpr std::bool_constant<StoreAlongDepth> along;
    const Index runs = along ? lines : words, length = along ? words : lines;
    for (Index run = 0; run < runs; ++run) {
      const Index inside = along ? depth / pack : (run + 1) * pack <= depth ? lines : 0;
      Index at = 0;
      for (; at + lanes <= inside; at += lanes) write(run, at, read(along, whole, run, at));
      for (; at < length; at += lanes) write(run, at, read(along, at_edge, run, at));
    }
    return;
  }

  constexpr std::bool_constant<!StoreAlongDepth> along;
  const Index runs = along ? lines : words, length = along ? words : lines;
  for (Index run = 0; run < runs; run += lanes) {
    for (Index at = 0; at < length; at += lanes) {
      const Index line = along ? run : at, word = along ? at : run;
      Vec<T> square[lanes];
      if (line + lanes <= lines && (word + lanes) * pack <= depth) {
#pragma GCC unroll 16
        for (Index i = 0; i < lanes; ++i) square[i] = read(along, whole, run + i, at);
        transpose<T>(square);
#pragma GCC unroll 16
        for (Index i = 0; i < lanes; ++i) write(at + i, run, square[i]);
        continue;
      }
      Vec<T> edge[lanes];
      for (Index i = 0; i < lanes; ++i)
        edge[i] = run + i < runs ? read(along, at_edge, run + i, at) : Vec<T>{};
      transpose<T>(edge);
      for (Index i = 0; i < std::min(lanes, length - at); ++i) write(at + i, run, edge[i]);
    }
  }
}

template <class T>
struct Tile {
  Output<T> output;
  const T* left;
  Index left_stride;
  const T* panel;
  Index words;
  Index last_lanes;  // columns in the last vector
  const char* next;  // memory to fetch meanwhile, a cache line for each word
};

template <class T, class Precision, int Rows, int Vectors>
void micro_kernel(const Tile<T>& tile) {
  constexpr Index lanes = kLanes<T>;
  const Output<T> output = tile.output;
  Vec<T> sums[Rows][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int row = i / Vectors, v = i % Vectors;
    sums[row][v] = Vec<T>{};
    __builtin_prefetch(output.data + row * output.stride + v * lanes, 1);
  }

  const T *left = tile.left, *panel = tile.panel;
  const char* next = tile.next;
  const Index left_stride = tile.left_stride;
  for (Index word = tile.words; word > 0; --word, ++left, panel += kPanel<T>, next += 64) {
    __builtin_prefetch(next, 0, 2);
    Vec<T> right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = load(panel + v * lanes);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) {
      // Broadcast as an integer: a pair of bfloat16 must not be treated as a number.
      IntLike<T> bits;
      std::memcpy(&bits, left + row * left_stride, sizeof bits);
      const auto broadcast = Vec<T>(splat(bits));
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        sums[row][v] = Precision::multiply_add(sums[row][v], broadcast, right[v]);
      }
    }
  }

  const Index last_lanes = tile.last_lanes;
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i) {
    const int row = i / Vectors, v = i % Vectors;
    const Index count = v == Vectors - 1 ? last_lanes : lanes;
    Vec<T> sum = sums[row][v];
    if (output.start) sum += load(output.start + row * output.start_stride + v * lanes, count);
    store(output.data + row * output.stride + v * lanes, sum, count);
  }
}

template <class T, class Precision, std::size_t... I>
constexpr auto micro_kernels(std::index_sequence<I...>) {
  return std::array{micro_kernel<T, Precision, I / kTileVectors + 1, I % kTileVectors + 1>...};
}

// With few rows, reading the right factor is the whole cost, so it is read once, where it lies.
// A tile's columns are far `apart`: from one tile to the next, each then continues a stream through
// memory, which the processor fetches faster than neighbouring short runs.
template <class T, class Stored, int Rows>
void dot_products(Output<T> output, Factor<T> left, Factor<Stored> right, Index columns,
                  Index apart, Index depth) {
  using Bits = Vec<IntLike<T>>;
  Vec<T> sums[Rows][kDotColumns] = {};
  const auto add = [&](Index k, auto read) __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int column = 0; column < kDotColumns; ++column) {
      const Stored* line = right.data + std::min(column * apart, columns - 1) * right.stride + k;
      __builtin_prefetch(line + kDotBytesAhead / sizeof(Stored));
      const Vec<T> values = read(line);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        sums[row][column] += values * read(left.data + row * left.stride + k);
      }
    }
  };
  const auto whole = [](auto* from) { return load_as<T>(from, kLanes<T>); };
  Index k = 0;
  for (; k + kLanes<T> <= depth; k += kLanes<T>) add(k, whole);
  if (k < depth && (kHasMaskedLoads || k == 0)) {
    add(k, [=](auto* from) { return load_as<T>(from, depth - k); });
  } else if (k < depth) {
    // A whole vector that overlaps the last, with zeros in the lanes that are already counted.
    Bits lanes;
    for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = lane;
    const Bits is_new = lanes >= IntLike<T>(k + kLanes<T> - depth);
    add(depth - kLanes<T>, [=](auto* from) { return Vec<T>(is_new & Bits(whole(from))); });
  }

#pragma GCC unroll 24
  for (int i = 0; i < Rows * kDotColumns; ++i) {
    const int row = i / kDotColumns, column = i % kDotColumns;
    if (column * apart >= columns) continue;
    const Output<T> at = output.from(row, column * apart);
    *at.data = sum_lanes<T>(sums[row][column]) + (at.start ? *at.start : 0);
  }
}

template <class T, class Stored, std::size_t... I>
constexpr auto dot_kernels(std::index_sequence<I...>) {
  return std::array{dot_products<T, Stored, I + 1>...};
}

template <class T, class Stored>
void multiply_few_rows(Output<T> output, Factor<T> left, Factor<Stored> right, Extents extents) {
  static constexpr auto kernels = dot_kernels<T, Stored>(std::make_index_sequence<kDotRows>{});
  const Index apart = ceil_div(extents.columns, kDotColumns);
  for (Index column = 0; column < apart; ++column) {
    for (Index row = 0; row < extents.rows; row += kDotRows) {
      kernels[std::min(extents.rows - row, kDotRows) - 1](
          output.from(row, column), left.from(row, 0), right.from(column, 0),
          extents.columns - column, apart, extents.depth);
    }
  }
}

// A thread keeps its two packing buffers (1.3 MB in all) from one call to the next.
template <class T>
T* left_buffer() {
  thread_local const Scratch<T> buffer(kStripRows * (kBlockWords + kLanes<T>));
  return buffer.part();
}

template <class T>
T* right_buffer() {
  thread_local const Scratch<T> buffer(kBlockWords * kBlockColumns);
  return buffer.part();
}

// The size of the equal pieces, each a multiple of `unit`, that cover `count` within `limit`.
Index piece_size(Index count, Index limit, Index unit) {
  return std::max(unit,
                  round_up(ceil_div(count, std::max<Index>(1, ceil_div(count, limit))), unit));
}

}  // namespace

Block share_grid(const Team& team, Index rows, Index columns, Index unit) {
  Index best_parts = 1, best_cost = INT64_MAX;
  for (Index row_parts = 1; row_parts <= team.size; ++row_parts) {
    const Index height = ceil_div(rows, row_parts);
    const Index width = ceil_div(ceil_div(columns, unit), team.size / row_parts) * unit;
    // Fetching and packing a line costs about as much as 24 rows of products with it.
    const Index cost = height * width + 24 * (height + width);
    if (cost < best_cost) best_parts = row_parts, best_cost = cost;
  }
  const Index column_parts = team.size / best_parts;
  return {split(rows, team.thread / column_parts, best_parts),
          split(columns, team.thread % column_parts, column_parts, unit)};
}

template <class T>
Index Gemm<T>::packed_size(Index columns, Index depth) const {
  return round_up(columns, kPanel<T>) * words(depth);
}

template <class T>
void Gemm<T>::pack(T* packed, Index first_column, AnyFactor right, Index columns,
                   Index depth) const {
  const Index panel_words = words(depth);
  with_precision<T>(bf16_, [&](auto precision) {
    right.visit<T>([&](auto stored) {
      repack<T, decltype(precision), false>(stored, columns, depth, [=](Index line, Index word) {
        const std::size_t column = first_column + line;
        return packed + (column / kPanel<T> * panel_words + word) * kPanel<T> + column % kPanel<T>;
      });
    });
  });
}

// At most kBlockWords deep. The tiles of a strip pass over one panel after another, and share the
// fetching of the next, which may lie beyond L2.
template <class T>
void Gemm<T>::multiply_block(Output<T> output, AnyFactor left, const T* panels, Index panel_words,
                             Extents extents) const {
  const Index block_words = words(extents.depth);
  with_precision<T>(bf16_, [&](auto precision) {
    using Precision = decltype(precision);
    static constexpr auto kernels =
        micro_kernels<T, Precision>(std::make_index_sequence<kTileRows * kTileVectors>{});

    for (Index first_row = 0; first_row < extents.rows; first_row += kStripRows) {
      const Index rows = std::min(kStripRows, extents.rows - first_row);
      const AnyFactor rest = left.from(first_row, 0);
      Factor<T> strip = rest.as<T>();
      if (Precision::kPack > 1 || !left.depth_contiguous || is_half(left.dtype)) {
        T* buffer = left_buffer<T>();
        constexpr Index stride = kBlockWords + kLanes<T>;
        rest.visit<T>([&](auto stored) {
          repack<T, Precision, true>(stored, rows, extents.depth, [=](Index line, Index word) {
            return buffer + line * stride + word;
          });
        });
        strip = along_depth(buffer, stride);
      }

      const Index tiles = ceil_div(rows, kTileRows), short_rows = rows / tiles;
      for (Index column = 0; column < extents.columns; column += kPanel<T>) {
        const Index width = std::min(kPanel<T>, extents.columns - column);
        const Index vectors = ceil_div(width, kLanes<T>);
        const T* panel = panels + column * panel_words;
        const char* next = reinterpret_cast<const char*>(panel + kPanel<T> * panel_words);
        for (Index tile = 0, row = 0; tile < tiles; ++tile) {
          const Index height = short_rows + (tile < rows - short_rows * tiles);
          kernels[(height - 1) * kTileVectors + vectors - 1](
              {output.from(first_row + row, column), strip.data + row * strip.stride, strip.stride,
               panel, block_words, width - (vectors - 1) * kLanes<T>,
               next + tile % (kPanel<T> * sizeof(T) / 64 + 1) * block_words * 64});
          row += height;
        }
      }
    }
  });
}

template <class T>
void Gemm<T>::multiply_packed(Output<T> output, AnyFactor left, const T* packed,
                              Extents extents) const {
  const Index pack = bf16_ ? 2 : 1;
  const Index step = piece_size(extents.depth, kBlockWords * pack, pack);
  for (Index k = 0; k == 0 || k < extents.depth; k += step) {
    multiply_block(output.accumulating(k > 0), left.from(0, k), packed + k / pack * kPanel<T>,
                   words(extents.depth),
                   {extents.rows, extents.columns, std::min(step, extents.depth - k)});
  }
}

template <class T>
void Gemm<T>::multiply(Output<T> output, Factor<T> left, AnyFactor right, Extents extents) const {
  if (extents.rows == 0 || extents.columns == 0) return;
  if (extents.rows <= kFewRows && left.depth_contiguous && right.depth_contiguous) {
    return right.visit<T>([&](auto stored) { multiply_few_rows(output, left, stored, extents); });
  }
  const Index per_word = bf16_ ? 2 : 1;
  const Index step = piece_size(extents.depth, kBlockWords * per_word, per_word);
  // Wide blocks only spare passes over the left factor, which cost nothing for one strip in place.
  const bool one_strip = extents.rows <= kStripRows && left.depth_contiguous && !bf16_;
  const Index width = piece_size(extents.columns, kBlockColumns / (one_strip ? 4 : 1), kPanel<T>);
  T* packed = right_buffer<T>();
  for (Index column = 0; column < extents.columns; column += width) {
    const Index columns = std::min(width, extents.columns - column);
    for (Index k = 0; k == 0 || k < extents.depth; k += step) {
      const Index depth = std::min(step, extents.depth - k);
      pack(packed, 0, right.from(column, k), columns, depth);
      multiply_block(output.from(0, column).accumulating(k > 0), left.from(0, k), packed,
                     words(depth), {extents.rows, columns, depth});
    }
  }
}

template class Gemm<float>;
template class Gemm<double>;

}  // namespace charcnn
