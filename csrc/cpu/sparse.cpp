#include "cpu/sparse.h"

namespace charcnn {
namespace {

using V = Vec<float>;
constexpr Index kMaxTileDepth = 256;

// Beyond these, listing the entries and transposing the right factor cost more than they save.
constexpr Index kMinRows = 64, kMinDepth = 64, kMinColumns = 1500;
constexpr double kMaxKept = 0.58;

inline const float* row_at(const float* tile, std::uint16_t offset) {
  const float* row = tile + offset;
  asm("" : "+r"(row));  // or GCC keeps a base for each vector, and indexed loads are slower
  return row;
}

// GCC would load a vector again for each of its uses.
template <int Uses>
inline V load_for(const float* from) {
  V vector = load(from);
#ifdef __AVX2__
  if (Uses > 1) asm("" : "+v"(vector));
#endif
  return vector;
}

// to[i] += the sum of vectors[i]
template <int kGroup>
inline void add_sums(float* to, const V (&vectors)[kGroup]) {
  const auto fold = [](V a, V b) {
    return zip<0, float, kGroup>(a, b) + zip<1, float, kGroup>(a, b);
  };
  const V folded = fold(fold(vectors[0], vectors[2]), fold(vectors[1], vectors[3]));
  typename VectorOf<float, kGroup>::type total, parts[kLanes<float> / kGroup];
  std::memcpy(&total, to, sizeof total);
  std::memcpy(parts, &folded, sizeof parts);
  for (const auto& part : parts) total += part;
  std::memcpy(to, &total, sizeof total);
}

// One of a pair's lists. Its entries have a value for each of `Rows` rows, from the pair's `First`.
template <int First, int Rows>
struct List {
  static constexpr int kFirst = First, kRows = Rows;
  Index count;
  std::uint16_t* offsets;
  Index place;  // of its first value in the tile
};

// A tile takes about two thirds of L1.
Index fitting_depth() {
  const Index fitting = l1_cache_bytes() * 2 / 3 / sizeof(float) / SparseFactor::kColumns;
  return std::min(kMaxTileDepth, round_up(fitting, kLanes<float>));
}

}  // namespace

bool is_worth_skipping(const Context& context, const float* mask, Extents extents) {
  // With narrower vectors this may be Arm, whose cores multiply faster than they load.
  if (kVectorBytes < 32 || (context.bf16 && has_bf16())) return false;
  if (extents.rows < kMinRows || extents.depth < kMinDepth || extents.columns < kMinColumns) {
    return false;
  }
  const Index sample = kMinRows * extents.depth;
  return sample - std::count(mask, mask + sample, 0.0f) <= kMaxKept * sample;
}

SparseFactor::SparseFactor(Index max_rows, Index max_depth)
    : tile_depth_(fitting_depth()),
      max_rows_(max_rows),
      counts_(ceil_div(max_rows, 2) * 3, tiles(max_depth)),
      offsets_(tile_capacity(), tiles(max_depth)),
      values_(tile_capacity(), tiles(max_depth)),
      entries_(1, tiles(max_depth)) {}

// Calls body(pair, for_each_list) with the two rows' numbers; an odd last row stands for both, with
// nothing in the second's lists. The body must call for_each_list(visit) once, to visit its lists.
template <class Body>
void SparseFactor::for_each_pair(Index tile, Index rows, Body body) const {
  const std::uint16_t* counts = counts_.part(tile);
  std::uint16_t* offsets = offsets_.part(tile);
  Index place = 0;
  for (Index row = 0; row < rows; row += 2) {
    const Index pair[] = {row, std::min(row + 1, rows - 1)};
    body(pair, [&](auto visit) {
      const auto next = [&](auto list) {
        list = {*counts++, offsets, place};
        visit(list);
        const Index values = (list.count * list.kRows + kGroup - 1) & -kGroup;
        offsets += values >> (list.kRows - 1), place += values;
      };
      next(List<0, 1>{}), next(List<1, 1>{}), next(List<0, 2>{});
    });
  }
}

void SparseFactor::fill(Index tile, Factor<float> factor, const float* mask, Index rows,
                        Index depth) const {
  const Range ks = span(tile, depth);
  const Index step = factor.depth_contiguous ? 1 : factor.stride;
  float* values = values_.part(tile);
  Index end = 0;
  for_each_pair(tile, rows, [&](const Index* pair, auto for_each_list) {
    Index first[2];
    for (int r = 0; r < 2; ++r) first[r] = factor.from(pair[r], ks.begin).data - factor.data;
    // By who kept them: neither, the first row, the second, both.
    std::uint16_t depths[4][kMaxTileDepth], counts[4] = {};
    const int second = pair[1] > pair[0] ? 2 : 0;
    for (Index k = 0; k < ks.size(); ++k) {
      const int kind = (mask[first[0] + k * step] > 0) + (mask[first[1] + k * step] > 0) * second;
      depths[kind][counts[kind]++] = k;
    }
    std::copy_n(counts + 1, 3, counts_.part(tile) + pair[0] / 2 * 3);

    for_each_list([&](auto list) {
      const std::uint16_t* kept = depths[list.kFirst + 2 * list.kRows - 1];
      end = list.place;
      for (Index i = 0; i < list.count; ++i) {
        list.offsets[i] = kept[i] * kColumns;
        for (int r = 0; r < list.kRows; ++r) {
          values[end++] = factor.data[first[list.kFirst + r] + kept[i] * step];
        }
      }
      std::fill_n(list.offsets + list.count, kGroup - 1, 0);
    });
  });
  *entries_.part(tile) = end;
}

__attribute__((flatten)) void SparseFactor::multiply(Index tile, Output<float> destination,
                                                     const float* right, Index rows,
                                                     Fetch& ahead) const {
  const Output<float> output = destination;  // a copy that the stores cannot alias
  const float* values = values_.part(tile);
  for_each_pair(tile, rows, [&](const Index* pair, auto for_each_list) {
    ahead.some();
    V sums[2][kVectors];
#pragma GCC unroll 16
    for (Index i = 0; i < 2 * kVectors; ++i) {
      const Index r = i / kVectors, v = i % kVectors;
      sums[r][v] = load(output.start + pair[r] * output.start_stride + v * kLanes<float>);
    }
    for_each_list([&](auto list) {
      const float* value = values + list.place;
      for (Index i = 0; i < list.count; ++i, value += list.kRows) {
        const float* line = row_at(right, list.offsets[i]);
#pragma GCC unroll 8
        for (Index v = 0; v < kVectors; ++v) {
          const V loaded = load_for<list.kRows>(line + v * kLanes<float>);
          for (int r = 0; r < list.kRows; ++r) sums[list.kFirst + r][v] += value[r] * loaded;
        }
      }
    });
#pragma GCC unroll 16
    for (Index i = 2 * kVectors - 1; i >= 0; --i) {  // the first row last: it may be both
      const Index r = i / kVectors, v = i % kVectors;
      store(output.data + pair[r] * output.stride + v * kLanes<float>, sums[r][v]);
    }
  });
}

__attribute__((flatten)) void SparseFactor::add_dots(Index tile, float* dots, const float* left,
                                                     const float* right, Index rows,
                                                     Fetch& ahead) const {
  for_each_pair(tile, rows, [&](const Index* pair, auto for_each_list) {
    ahead.some();
    V held[2][kVectors];
#pragma GCC unroll 16
    for (Index i = 0; i < 2 * kVectors; ++i) {
      const Index r = i / kVectors, v = i % kVectors;
      held[r][v] = load(left + pair[r] * kColumns + v * kLanes<float>);
    }
    for_each_list([&](auto list) {
      constexpr int kRows = list.kRows, kDepths = kGroup / kRows;
      for (Index i = 0; i < list.count; i += kDepths) {
        V sums[kGroup] = {};
#pragma GCC unroll 4
        for (int j = 0; j < kDepths; ++j) {
          const float* line = row_at(right, list.offsets[i + j]);
#pragma GCC unroll 8
          for (Index v = 0; v < kVectors; ++v) {
            const V loaded = load_for<kRows>(line + v * kLanes<float>);
            for (int r = 0; r < kRows; ++r) {
              V& sum = sums[j * kRows + r];
              sum = v ? sum + held[list.kFirst + r][v] * loaded : held[list.kFirst + r][v] * loaded;
            }
          }
        }
        add_sums(dots + list.place + i * kRows, sums);
      }
    });
  });
}

void SparseFactor::spread(Index tile, float* dense, const float* dots, Index rows,
                          Index depth) const {
  const Range ks = span(tile, depth);
  for_each_pair(tile, rows, [&](const Index* pair, auto for_each_list) {
    float* lines[] = {dense + pair[0] * depth + ks.begin, dense + pair[1] * depth + ks.begin};
    for (float* line : lines) std::fill_n(line, ks.size(), 0.0f);
    for_each_list([&](auto list) {
      const float* dot = dots + list.place;
      for (Index i = 0; i < list.count; ++i) {
        const Index k = list.offsets[i] / kColumns;
        for (int r = 0; r < list.kRows; ++r) lines[list.kFirst + r][k] = *dot++;
      }
    });
  });
}

}  // namespace charcnn
