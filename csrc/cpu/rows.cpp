#include "rows.h"

#include "cpu/copies.h"
#include "cpu/parallel.h"

namespace charcnn {

Index unique_rows(const Context&, const UniqueRows& op) {
  const Index rows = op.ids.shape[0], length = op.ids.shape[1];
  Index *distinct = op.distinct.as<Index>(), *index = op.index.as<Index>();

  // An open hash table, at most half full. A row hashes to its dot product with odd constants.
  int bits = 1;
  while ((Index{1} << bits) < 2 * rows) ++bits;
  std::vector<Index> table(Index{1} << bits, -1);
  std::vector<std::uint64_t> factors(length);
  std::uint64_t state = 0x9E3779B97F4A7C15;
  for (auto& factor : factors) factor = (state = (state ^ state >> 29) * 0xBF58476D1CE4E5B9) | 1;

  Index count = 0;
  for (Index r = 0; r < rows; ++r) {
    const Index* row = op.ids.as<Index>() + r * length;
    std::uint64_t hash = 0;
    for (Index i = 0; i < length; ++i) hash += factors[i] * row[i];
    std::size_t at = (hash ^ hash >> 32) * 0x9E3779B97F4A7C15 >> (64 - bits);
    while (table[at] >= 0 && !std::equal(row, row + length, distinct + table[at] * length)) {
      at = (at + 1) & (table.size() - 1);
    }
    if (table[at] < 0) {
      std::copy_n(row, length, distinct + count * length);
      table[at] = count++;
    }
    index[r] = table[at];
  }
  return count;
}

void sum_rows(const Context& context, const SumRows& op) {
  const Index dim = op.values.shape[1], groups = op.sums.shape[0];
  const Copies copies(op.index, groups);
  const std::vector<Index>&first = copies.first, &next = copies.next;

  with_element_type(op.values, [&](auto zero) {
    using T = decltype(zero);
    const T* values = op.values.as<T>();
    // Threads take turns, since the frequent words come first.
    constexpr Index kTurn = 16;
    parallel(threads_for(context, op.values.size() / 4), [&](const Team& team) {
      for (Index turn = team.thread * kTurn; turn < groups; turn += team.size * kTurn) {
        for (Index g = turn; g < std::min(groups, turn + kTurn); ++g) {
          T* sum = op.sums.as<T>() + g * dim;
          if (first[g] < 0) {
            std::fill_n(sum, dim, zero);
            continue;
          }
          std::copy_n(values + first[g] * dim, dim, sum);
          for (Index r = next[first[g]]; r >= 0; r = next[r])
            add_scaled_to(sum, values + r * dim, dim);
        }
      }
    });
  });
}

}  // namespace charcnn
