// Embedding then convolution is a look-up: with table[character, tap, filter] built for the batch's
// characters, a window is `width` vector additions. A thread takes a tile of filters, builds that
// tile's table in its own cache, and passes over all the words.
#include "char_conv.h"

#include <limits>

#include "cpu/copies.h"
#include "cpu/gemm.h"

namespace charcnn {
namespace {

constexpr int kMaxTileVectors = 4;
constexpr Index kWordsAhead = 4;

// The batch in terms of "slots", the rows of the table.
//
// Most words end in a long run of one slot, the batch's `tail_slot`. The table has one more row,
// kTailSum, whose entry for a tap is the sum of the tail slot's entries from that tap on, so that
// all the taps of a window that fall in such a run take one addition.
struct Batch {
  static constexpr std::int32_t kZeroSlot = 0, kTailSum = 1, kFirstCharacter = 2, kMasked = -1;

  struct Word {
    Index row;
    std::int32_t begin, end;          // the windows lie within these positions
    std::int32_t run_begin, run_end;  // these hold one slot, so one window inside stands for all
    std::int32_t tail;                // from here to the end there is only the tail slot
    bool has_gaps;
  };

  Index stride;
  std::vector<std::int32_t> slots;  // (words, stride)
  std::vector<Word> words;          // by length, which makes the loops over windows predictable
  std::vector<Index> ids{-1, -1};   // of each slot
  std::int32_t tail_slot = kZeroSlot;

  explicit Batch(const CharConv& conv)
      : stride(conv.padded_length()), slots(conv.words() * stride, kZeroSlot) {
    std::vector<std::int32_t> slot_of(conv.num_chars(), kZeroSlot);
    const Index num_chars = conv.num_chars();
    const auto slot = [&](Index id) {
      if (id < 0 || id >= num_chars) expect_in_range(id, "character id", num_chars);
      if (slot_of[id] == kZeroSlot) slot_of[id] = ids.size(), ids.push_back(id);
      return slot_of[id];
    };

    const std::int32_t given = conv.ids.shape[1], length = conv.length(), edge = conv.conv_padding;
    const std::int32_t end = stride;
    const Index padding = conv.padding_idx;
    words.reserve(conv.words());
    for (Index w = 0; w < conv.words(); ++w) {
      const Index* word = conv.ids.as<Index>() + w * given;
      std::int32_t* row = slots.data() + w * stride + edge;
      if (conv.mask_padding && padding >= 0) {
        std::int32_t first = 0, last = given;
        while (first < last && word[last - 1] == padding) --last;
        while (first < last && word[first] == padding) ++first;
        bool has_gaps = false;
        for (Index i = first; i < last; ++i) {
          has_gaps |= word[i] == padding;
          row[i] = word[i] == padding ? kMasked : slot(word[i]);
        }
        words.push_back(
            {w, first, first < last ? last + 2 * edge : first, end, end, end, has_gaps});
        continue;
      }
      const Index filler = given < length || given == 0 ? padding : word[given - 1];
      std::int32_t run = given;
      while (run > 0 && word[run - 1] == filler && filler >= 0) --run;
      for (Index i = 0; i < run; ++i) row[i] = slot(word[i]);
      const std::int32_t run_slot = filler >= 0 ? slot(filler) : kZeroSlot;
      std::fill(row + run, row + length, run_slot);

      words.push_back({w, 0, end, run + edge, length + edge, end, false});
    }

    std::stable_sort(words.begin(), words.end(), [](const Word& a, const Word& b) {
      return std::min(a.end, a.run_begin) < std::min(b.end, b.run_begin);
    });
    if (words.empty() || edge > 0 || words[0].run_begin == end) return;
    tail_slot = slots[words[0].row * stride + end - 1];
    for (Word& word : words) {
      if (slots[word.row * stride + end - 1] == tail_slot) word.tail = word.run_begin;
    }
  }

  Index characters() const { return ids.size(); }

  // For each window of the word that can win, in order, calls begin(position), then tap(offset)
  // with each of its entries in a table of the given shape, then finish(position).
  template <class Begin, class Tap, class Finish>
  CHARCNN_INLINE void for_each_window(Word word, Index width, Index columns, Begin begin, Tap tap,
                                      Finish finish) const {
    const std::int32_t* row = slots.data() + word.row * stride;
    for (Index p = word.begin; p + width <= word.end; ++p) {
      if (word.has_gaps && std::count(row + p, row + p + width, kMasked)) continue;
      begin(p);
      const Index before_tail = std::min(width, word.tail - p);
      for (Index k = 0; k < before_tail; ++k) tap((row[p + k] * width + k) * columns);
      if (before_tail < width) tap((kTailSum * width + before_tail) * columns);
      finish(p);
      if (p == word.run_begin) p = std::max(p, word.run_end - width);
    }
  }

  // The row of a word that the loop over `words` will soon reach.
  Index row_after(Index w) const {
    return words[std::min<Index>(w + kWordsAhead, words.size() - 1)].row;
  }
};

struct FilterTile {
  Index conv;     // which weight
  Index first;    // filter within that weight
  Index count;    // of filters
  Index feature;  // column of the output
  Index width;
  Index columns;  // count, rounded up to whole vectors

  Index table_stride() const { return width * columns; }
  Index cost() const { return (width + 12) * (columns + 16); }
};

// What both passes share: the tiles, and each thread's scratch memory.
template <class T>
class Plan {
 public:
  const CharConv& conv;
  const Batch batch;
  const Gemm<T> gemm{Context{}};  // always exact: these products are small
  const int threads;
  const Scratch<T> embedded;  // (characters, char_dim)

  Plan(const Context& context, const CharConv& conv)
      : conv(conv),
        batch(conv),
        threads(threads_for(context, (conv.words() + 20) * conv.features() * conv.widest() / 4)),
        embedded(batch.characters() * conv.char_dim()),
        filters_(conv.char_dim() * conv.widest() * kMaxTileVectors * kLanes<T>, threads),
        tables_(batch.characters() * conv.widest() * kMaxTileVectors * kLanes<T>, threads) {
    const Index dim = conv.char_dim();
    std::fill_n(embedded.part(), Batch::kFirstCharacter * dim, T{0});
    for (Index slot = Batch::kFirstCharacter; slot < batch.characters(); ++slot) {
      std::copy_n(conv.embedding.as<T>() + batch.ids[slot] * dim, dim,
                  embedded.part() + slot * dim);
    }

    // Narrower tiles when there would otherwise be too few to go round.
    const Index vectors =
        std::clamp<Index>(conv.features() / kLanes<T> / (2 * threads - 1), 1, kMaxTileVectors);
    Index feature = 0;
    for (Index c = 0; c < Index(conv.weights.size()); ++c) {
      const Index count = conv.weights[c].shape[0], parts = ceil_div(count, vectors * kLanes<T>);
      for (Index part = 0; part < parts; ++part) {
        const Range range = split(count, part, parts, kLanes<T>);
        tiles_.push_back({c, range.begin, range.size(), feature + range.begin,
                          conv.weights[c].shape[2], round_up(range.size(), kLanes<T>)});
      }
      feature += count;
    }
  }

  // Calls body(thread, tile, filters, table). The filters come as (char_dim, width, columns), and
  // the table has room for (characters, width, columns). Threads get runs of about equal cost.
  template <class Body>
  void for_each_tile(Body body) const {
    Index total = 0;
    for (const FilterTile& tile : tiles_) total += tile.cost();
    parallel(threads, [&](const Team& team) {
      Index before = 0;
      for (const FilterTile& tile : tiles_) {
        if ((before + tile.cost() / 2) * team.size / total == team.thread) {
          T* filters = filters_.part(team.thread);
          const Index taps = conv.char_dim() * tile.width;
          const T* weight = conv.weights[tile.conv].template as<T>() + tile.first * taps;
          transpose_into(filters, tile.columns, weight, taps, tile.count, taps, tile.columns);
          body(team.thread, tile, filters, tables_.part(team.thread));
        }
        before += tile.cost();
      }
    });
  }

  // to[column, row] = from[row, column]; rows from `rows` up to `padded_rows` count as zeros.
  static void transpose_into(T* to, Index to_stride, const T* from, Index from_stride, Index rows,
                             Index columns, Index padded_rows) {
    for (Index row = 0; row < padded_rows; row += kLanes<T>) {
      for (Index column = 0; column < columns; column += kLanes<T>) {
        Vec<T> square[kLanes<T>] = {};
        for (Index i = 0; i < std::min(kLanes<T>, rows - row); ++i) {
          square[i] = load(from + (row + i) * from_stride + column, columns - column);
        }
        transpose<T>(square);
        for (Index i = 0; i < std::min(kLanes<T>, columns - column); ++i) {
          store(to + (column + i) * to_stride + row, square[i], padded_rows - row);
        }
      }
    }
  }

 private:
  std::vector<FilterTile> tiles_;
  const Scratch<T> filters_, tables_;
};

template <class T>
using Positions = Vec<IntLike<T>>;

template <class T>
using Winners = typename VectorOf<std::uint16_t, kLanes<T>>::type;

template <class T>
void store_winners(std::uint16_t* to, Positions<T> positions, Index count) {
  const auto narrow = __builtin_convertvector(positions, Winners<T>);
  if (count >= kLanes<T>) {
    std::memcpy(to, &narrow, sizeof narrow);
  } else {
    std::memcpy(to, &narrow, count * sizeof *to);
  }
}

// A whole vector, unless the array ends first.
template <class T>
Positions<T> load_winners(const std::uint16_t* from, const std::uint16_t* end) {
  Winners<T> narrow{};
  if (end - from >= kLanes<T>) {
    std::memcpy(&narrow, from, sizeof narrow);
  } else {
    std::memcpy(&narrow, from, (end - from) * sizeof *from);
  }
  return __builtin_convertvector(narrow, Positions<T>);
}

// Calls body(number of vectors) with the tile's number as a constant, so that they fit registers.
template <class T, class Body>
void with_vectors(const FilterTile& tile, Body body) {
  static_assert(kMaxTileVectors == 4);
  switch (tile.columns / kLanes<T>) {
    case 1:
      return body(std::integral_constant<int, 1>{});
    case 2:
      return body(std::integral_constant<int, 2>{});
    case 3:
      return body(std::integral_constant<int, 3>{});
    default:
      return body(std::integral_constant<int, 4>{});
  }
}

template <class T, int Vectors>
void pool_tile(const CharConv& conv, const Batch& batch, FilterTile tile, const T* table,
               const T* bias) {
  constexpr Index lanes = kLanes<T>, columns = Vectors * lanes;
  const Index words = conv.words(), features = conv.features();
  const Activation activation = conv.activation;
  T* const output = conv.output.as<T>();
  std::uint16_t* const winners = conv.winners.as<std::uint16_t>();

  for (Index w = 0; w < words; ++w) {
    Vec<T> best[Vectors];
    Positions<T> winner[Vectors];
    bool found = false;
    for (int v = 0; v < Vectors; ++v) best[v] = Vec<T>{}, winner[v] = Positions<T>{} + kNoWindow;

    Vec<T> sum[Vectors];
    const auto begin = [&](Index) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sum[v] = Vec<T>{};
    };
    const auto add = [&](Index offset) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sum[v] += load(table + offset + v * lanes);
    };
    batch.for_each_window(batch.words[w], tile.width, columns, begin, add, [&](Index p) {
      const Positions<T> position = splat<IntLike<T>>(p);
      if (found) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) {
          const auto better = beats(sum[v], best[v]);
          best[v] = better ? sum[v] : best[v];
          winner[v] = better ? position : winner[v];
        }
      } else {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) best[v] = sum[v], winner[v] = position;
        found = true;
      }
    });

    // tanh and ReLU never decrease, so one activation after the max is exact.
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Index at = batch.words[w].row * features + tile.feature + v * lanes;
      const Index soon = batch.row_after(w) * features + tile.feature + v * lanes;
      const Index count = v + 1 < Vectors ? lanes : tile.count - v * lanes;
      __builtin_prefetch(output + soon, 1);
      __builtin_prefetch(winners + soon, 1);
      const Vec<T> value = activate(activation, best[v] + load(bias + v * lanes, count));
      store(output + at, found ? value : Vec<T>{}, count);
      store_winners<T>(winners + at, winner[v], count);
    }
  }
}

// Only the winning window has a gradient. Each window adds that of the filters it won to its
// entries of the table, which is faster than following each filter to its window.
template <class T, int Vectors>
void scatter_tile(const CharConvBackward& op, const Batch& batch, const Copies& copies,
                  FilterTile tile, T* grad_table, T* grad_bias) {
  constexpr Index lanes = kLanes<T>, columns = Vectors * lanes;
  const Index words = op.conv.words(), features = op.conv.features();
  const Activation activation = op.conv.activation;
  const T *output = op.conv.output.as<T>(), *grad_output = op.grad_output.as<T>();
  const std::uint16_t* winners = op.conv.winners.as<std::uint16_t>();

  Vec<T> sums[Vectors] = {};
  for (Index w = 0; w < words; ++w) {
    const Index first = batch.words[w].row * features + tile.feature;
    const Index soon = batch.row_after(w) * features + tile.feature;
    if (winners[first] == kNoWindow) continue;
    const auto count = [&](int v) { return v + 1 < Vectors ? lanes : tile.count - v * lanes; };
    Vec<T> grads[Vectors] = {};
    for (Index copy = copies.first[batch.words[w].row]; copy >= 0; copy = copies.next[copy]) {
      const T* row = grad_output + copy * features + tile.feature;
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) grads[v] += load(row + v * lanes, count(v));
    }
    const T* next_grads = grad_output +
                          std::max<Index>(copies.first[batch.row_after(w)], 0) * features +
                          tile.feature;
    Positions<T> winner[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Index at = first + v * lanes;

      __builtin_prefetch(output + soon + v * lanes);
      __builtin_prefetch(next_grads + v * lanes);
      __builtin_prefetch(winners + soon + v * lanes);
      grads[v] = activation_backward(activation, load(output + at, count(v)), grads[v]);
      sums[v] += grads[v];
      winner[v] = load_winners<T>(winners + at, winners + words * features);
    }
    if (!grad_table) continue;

    Vec<T> won[Vectors];
    const auto begin = [&](IntLike<T> p) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) won[v] = winner[v] == p ? grads[v] : Vec<T>{};
    };
    const auto add = [&](Index offset) {
      T* entry = grad_table + offset;
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) store(entry + v * lanes, load(entry + v * lanes) + won[v]);
    };
    batch.for_each_window(batch.words[w], tile.width, columns, begin, add, [](Index) {});
  }
  for (int v = 0; grad_bias && v < Vectors; ++v) {
    store(grad_bias + tile.first + v * lanes, sums[v], tile.count - v * lanes);
  }
}

template <class T>
void forward(const Context& context, const CharConvForward& op) {
  const Plan<T> plan(context, op.conv);
  const Index dim = op.conv.char_dim();
  plan.for_each_tile([&](int, const FilterTile& tile, const T* filters, T* table) {
    const Index stride = tile.table_stride();
    plan.gemm.multiply({table, stride}, along_depth(plan.embedded.part(), dim),
                       across_depth(filters, stride), {plan.batch.characters(), stride, dim});
    T* sums = table + Batch::kTailSum * stride;
    std::copy_n(table + plan.batch.tail_slot * stride, stride, sums);
    for (Index tap = tile.width - 1; tap > 0; --tap) {
      add_scaled_to(sums + (tap - 1) * tile.columns, sums + tap * tile.columns, tile.columns);
    }
    with_vectors<T>(tile, [&](auto vectors) {
      pool_tile<T, vectors>(op.conv, plan.batch, tile, table,
                            op.biases[tile.conv].as<T>() + tile.first);
    });
  });
}

template <class T>
void backward(const Context& context, const CharConvBackward& op) {
  const CharConv& conv = op.conv;
  const Plan<T> plan(context, conv);
  const Batch& batch = plan.batch;
  const Copies copies(op.index, conv.words());
  const Index dim = conv.char_dim(), characters = batch.characters();

  const Scratch<T> grad_embedded(characters * dim, plan.threads);
  for (int t = 0; t < plan.threads; ++t) std::fill_n(grad_embedded.part(t), characters * dim, T{0});

  plan.for_each_tile([&](int thread, const FilterTile& tile, T* filters, T* grad_table) {
    const Array &grad_weight = op.grad_weights[tile.conv], &grad_bias = op.grad_biases[tile.conv];
    const bool needs_table = grad_weight.present || op.grad_embedding.present;
    const Index stride = tile.table_stride();
    if (needs_table) std::fill_n(grad_table, characters * stride, T{0});
    with_vectors<T>(tile, [&](auto vectors) {
      scatter_tile<T, vectors>(op, batch, copies, tile, needs_table ? grad_table : nullptr,
                               grad_bias.as<T>());
    });
    if (!needs_table) return;
    T* sums = grad_table + Batch::kTailSum * stride;
    for (Index tap = 1; tap < tile.width; ++tap) {
      add_scaled_to(sums + tap * tile.columns, sums + (tap - 1) * tile.columns, tile.columns);
    }
    add_scaled_to(grad_table + batch.tail_slot * stride, sums, stride);

    if (op.grad_embedding.present) {
      plan.gemm.multiply(Output<T>{grad_embedded.part(thread), dim}.accumulating(),
                         along_depth(grad_table, stride), along_depth(filters, stride),
                         {characters, dim, stride});
    }
    if (grad_weight.present) {
      const Index taps = dim * tile.width;
      plan.gemm.multiply({filters, stride}, across_depth(plan.embedded.part(), dim),
                         across_depth(grad_table, stride), {dim, stride, characters});
      Plan<T>::transpose_into(grad_weight.as<T>() + tile.first * taps, taps, filters, tile.columns,
                              taps, tile.count, taps);
    }
  });

  if (!op.grad_embedding.present) return;
  T* grad_embedding = op.grad_embedding.as<T>();
  std::fill_n(grad_embedding, op.grad_embedding.size(), T{0});
  for (Index slot = Batch::kFirstCharacter; slot < characters; ++slot) {
    if (batch.ids[slot] == conv.padding_idx) continue;
    for (int t = 0; t < plan.threads; ++t) {
      add_scaled_to(grad_embedding + batch.ids[slot] * dim, grad_embedded.part(t) + slot * dim,
                    dim);
    }
  }
}

}  // namespace

void char_conv_forward(const Context& context, const CharConvForward& op) {
  with_element_type(op.conv.output, [&](auto zero) { forward<decltype(zero)>(context, op); });
}

void char_conv_backward(const Context& context, const CharConvBackward& op) {
  with_element_type(op.conv.output, [&](auto zero) { backward<decltype(zero)>(context, op); });
}

}  // namespace charcnn
