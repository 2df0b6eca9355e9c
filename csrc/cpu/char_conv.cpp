// Embedding then convolution is a look-up: with table[character, tap, filter] built for the batch's
// characters, a window is `width` vector additions. A thread takes a tile of filters, builds that
// tile's table in its own cache, and passes over all the words.
#include "char_conv.h"

#include <limits>

#include "cpu/gemm.h"

namespace charcnn {
namespace {

constexpr int kMaxTileVectors = 4;

// The batch in terms of "slots", the rows of the table.
struct Batch {
  static constexpr std::int32_t kZeroSlot = 0, kMasked = -1;

  // A word's windows lie within [begin, end). Positions [run_begin, run_end) hold one slot, so the
  // first window inside them stands for all.
  struct Word {
    std::int32_t begin, end, run_begin, run_end;
    bool has_gaps;
  };

  Index stride;
  std::vector<std::int32_t> slots;  // (words, stride)
  std::vector<Word> words;
  std::vector<Index> ids{-1};  // of each slot

  explicit Batch(const CharConv& conv)
      : stride(conv.padded_length()), slots(conv.words() * stride, kZeroSlot) {
    std::vector<std::int32_t> slot_of(conv.num_chars(), kZeroSlot);
    const auto slot = [&](Index id) {
      expect_in_range(id, "character id", slot_of.size());
      if (slot_of[id] == kZeroSlot) slot_of[id] = ids.size(), ids.push_back(id);
      return slot_of[id];
    };

    const std::int32_t given = conv.ids.shape[1], length = conv.length(), edge = conv.conv_padding;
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
        words.push_back({first, first < last ? last + 2 * edge : first, -1, -1, has_gaps});
      } else {
        for (Index i = 0; i < given; ++i) row[i] = slot(word[i]);
        if (padding >= 0 && given < length) std::fill(row + given, row + length, slot(padding));
        std::int32_t run = std::max(length - 1, 0);
        while (run > 0 && row[run - 1] == row[run]) --run;
        words.push_back({0, length + 2 * edge, run + edge, length + edge, false});
      }
    }
  }

  Index characters() const { return ids.size(); }
};

struct FilterTile {
  Index conv;     // which weight
  Index first;    // filter within that weight
  Index count;    // of filters
  Index feature;  // column of the output
  Index width;
  Index columns;  // count, rounded up to whole vectors

  Index table_stride() const { return width * columns; }
  Index cost() const { return (width + 2) * columns; }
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
    std::fill_n(embedded.part(), dim, T{0});
    for (Index slot = 1; slot < batch.characters(); ++slot) {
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
void store_winners(std::uint16_t* to, Positions<T> positions, Index count) {
  const auto narrow =
      __builtin_convertvector(positions, typename VectorOf<std::uint16_t, kLanes<T>>::type);
  if (count >= kLanes<T>) {
    std::memcpy(to, &narrow, sizeof narrow);
  } else {
    for (Index i = 0; i < count; ++i) to[i] = narrow[i];
  }
}

template <class T, int Vectors>
void pool_tile(const CharConv& conv, const Batch& batch, const FilterTile& tile, const T* table,
               const T* bias) {
  constexpr Index lanes = kLanes<T>, columns = Vectors * lanes;
  const Index width = tile.width, table_stride = tile.table_stride();

  for (Index w = 0; w < conv.words(); ++w) {
    const Batch::Word word = batch.words[w];
    const std::int32_t* slots = batch.slots.data() + w * batch.stride;
    Vec<T> best[Vectors];
    Positions<T> winner[Vectors];
    bool found = false;
    for (int v = 0; v < Vectors; ++v) best[v] = Vec<T>{}, winner[v] = Positions<T>{} + kNoWindow;

    for (Index p = word.begin; p + width <= word.end; ++p) {
      if (word.has_gaps && std::count(slots + p, slots + p + width, Batch::kMasked)) continue;
      Vec<T> sum[Vectors];
      const T* entry = table + slots[p] * table_stride;
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sum[v] = load(entry + v * lanes);
      for (Index tap = 1; tap < width; ++tap) {
        entry = table + slots[p + tap] * table_stride + tap * columns;
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) sum[v] += load(entry + v * lanes);
      }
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
      if (p == word.run_begin) p = std::max(p, word.run_end - width);
    }

    // tanh and ReLU never decrease, so one activation after the max is exact.
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Index at = w * conv.features() + tile.feature + v * lanes;
      const Index count = tile.count - v * lanes;
      const Vec<T> value = activate(conv.activation, best[v] + load(bias + v * lanes, count));
      store(conv.output.as<T>() + at, found ? value : Vec<T>{}, count);
      store_winners<T>(conv.winners.as<std::uint16_t>() + at, winner[v], count);
    }
  }
}

// Only the winning window has a gradient: it is added to that window's entries of the table.
// Width is the tile's width where that is small enough to unroll, and otherwise 0.
template <class T, int Width>
void scatter_word(T* grad_table, const FilterTile& tile, const Index* offsets,
                  const std::uint16_t* winners, const T* grads, Index last_window) {
  const Index width = Width ? Width : tile.width, columns = tile.columns;
  for (Index filter = 0; filter < tile.count; ++filter) {
    if (winners[filter] > last_window) continue;
    const Index* window = offsets + winners[filter];
    const T grad = grads[filter];
#pragma GCC unroll 8
    for (Index tap = 0; tap < width; ++tap)
      grad_table[window[tap] + tap * columns + filter] += grad;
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
    constexpr decltype(&pool_tile<T, 1>) kernels[kMaxTileVectors] = {
        pool_tile<T, 1>, pool_tile<T, 2>, pool_tile<T, 3>, pool_tile<T, 4>};
    kernels[tile.columns / kLanes<T> - 1](op.conv, plan.batch, tile, table,
                                          op.biases[tile.conv].as<T>() + tile.first);
  });
}

template <class T>
void backward(const Context& context, const CharConvBackward& op) {
  const CharConv& conv = op.conv;
  const Plan<T> plan(context, conv);
  const Batch& batch = plan.batch;
  const Index dim = conv.char_dim(), characters = batch.characters();
  const Scratch<Index> offsets(batch.stride, plan.threads);
  const Scratch<T> grad_embedded(characters * dim, plan.threads);
  for (int t = 0; t < plan.threads; ++t) std::fill_n(grad_embedded.part(t), characters * dim, T{0});

  plan.for_each_tile([&](int thread, const FilterTile& tile, T* filters, T* grad_table) {
    const Array &grad_weight = op.grad_weights[tile.conv], &grad_bias = op.grad_biases[tile.conv];
    const bool needs_table = grad_weight.present || op.grad_embedding.present;
    const Index stride = tile.table_stride();
    if (needs_table) std::fill_n(grad_table, characters * stride, T{0});
    constexpr decltype(&scatter_word<T, 0>) kernels[] = {
        scatter_word<T, 0>, scatter_word<T, 1>, scatter_word<T, 2>, scatter_word<T, 3>,
        scatter_word<T, 4>, scatter_word<T, 5>, scatter_word<T, 6>, scatter_word<T, 7>};
    const auto scatter = kernels[tile.width < 8 ? tile.width : 0];

    T grads[kMaxTileVectors * kLanes<T>], sums[kMaxTileVectors * kLanes<T>] = {};
    for (Index w = 0; w < conv.words(); ++w) {
      const Batch::Word word = batch.words[w];
      const Index at = w * conv.features() + tile.feature;
      const std::uint16_t* winners = conv.winners.as<std::uint16_t>() + at;
      if (winners[0] == kNoWindow) continue;
      for (Index i = 0; i < tile.count; i += kLanes<T>) {
        const Vec<T> grad =
            activation_backward(conv.activation, load(conv.output.as<T>() + at + i, tile.count - i),
                                load(op.grad_output.as<T>() + at + i, tile.count - i));
        store(grads + i, grad);
        store(sums + i, load(sums + i) + grad);
      }
      if (!needs_table) continue;
      const std::int32_t* slots = batch.slots.data() + w * batch.stride;
      Index* word_offsets = offsets.part(thread);
      for (Index p = 0; p < word.end; ++p) word_offsets[p] = std::max(slots[p], 0) * stride;
      scatter(grad_table, tile, word_offsets, winners, grads, word.end - tile.width);
    }

    if (grad_bias.present) std::copy_n(sums, tile.count, grad_bias.as<T>() + tile.first);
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
  for (Index slot = 1; slot < characters; ++slot) {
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
