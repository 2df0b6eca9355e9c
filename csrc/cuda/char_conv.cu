// Embedding then convolution is a look-up in table[slot, column], which has a column for each tap
// of each filter. The backward pass adds each winning window's gradient into a table of the same
// kind, and two small products turn that into the gradients of the filters and the embedding.
#include "char_conv.h"

#include "cuda/spelling.cuh"

namespace charcnn {
namespace {

constexpr int kMaxConvs = 32;  // their descriptions travel as kernel parameters
constexpr int kPerThread = 4, kTile = kPerThread * kLanes;  // filters, going forward
constexpr int kPoolWarps = 16, kSlotsAtOnce = 8, kTapsInFlight = 4;
constexpr int kWordsInFlight = 8;
constexpr Index kMinChunkWords = 32;
constexpr Index kScatterBlocks = 1536;               // about two rounds of a large GPU
constexpr Index kRepeatableFloats = Index{1} << 25;  // for the tables of a deterministic pass

template <class T>
struct Conv {
  const T *weight, *bias;
  T *grad_weight, *grad_bias;
  int count, width;
  int padded_count;           // a multiple of kPerThread
  int feature, column, tile;  // its first of each
};

template <class T>
struct Filters {
  const T* embedding;
  int dim, features, columns, tiles, size;
  Activation activation;
  Conv<T> convs[kMaxConvs];

  explicit Filters(const CharConv& conv)
      : embedding(conv.embedding.as<T>()), activation(conv.activation), convs{} {
    require(!conv.weights.empty() && conv.weights.size() <= kMaxConvs,
            "the CUDA kernels take 1 to 32 convolutions");
    dim = conv.char_dim();
    features = columns = tiles = size = 0;
    for (const Array& weight : conv.weights) {
      const Index count = weight.shape[0], width = weight.shape[2];
      const Index padded = ceil_div(count, kPerThread) * kPerThread;
      require(columns + padded * width * conv.char_dim() < INT_MAX / 2, "too many filters");
      convs[size++] = {weight.as<T>(), nullptr,     nullptr,  nullptr, int(count),
                       int(width),     int(padded), features, columns, tiles};
      features += count;
      columns += padded * width;
      tiles += ceil_div(count, kTile);
    }
  }

  CHARCNN_INLINE const Conv<T>& with_column(int column) const {
    int i = size - 1;
    while (convs[i].column > column) --i;
    return convs[i];
  }

  CHARCNN_INLINE const Conv<T>& with_tile(int tile) const {
    int i = size - 1;
    while (convs[i].tile > tile) --i;
    return convs[i];
  }

  CHARCNN_INLINE float embedded(int id, int d) const {
    return id < 0 ? 0.0f : float(embedding[Index{id} * dim + d]);
  }
};

// Kernels over all columns repeat them for each slot, chunk or dimension: the "layer".
struct ColumnThread {
  int layer, column;

  CHARCNN_INLINE ColumnThread(int columns, unsigned block) {
    const unsigned blocks = ceil_div(columns, kThreads);
    layer = block / blocks;
    column = block % blocks * kThreads + threadIdx.x;
  }
};

// A thread a column of kSlotsAtOnce slots. Going forward a convolution's columns are (tap, filter).
template <class T>
__global__ void __launch_bounds__(kThreads)
    build_table(const __grid_constant__ Filters<T> filters, const Spelling batch, float* table) {
  const auto [group, column] = ColumnThread(filters.columns, blockIdx.x);
  const int first = group * kSlotsAtOnce, used = *batch.used;
  if (first >= used || column >= filters.columns) return;
  const Conv<T>& conv = filters.with_column(column);
  const int tap = (column - conv.column) / conv.padded_count;
  const int filter = min((column - conv.column) % conv.padded_count, conv.count - 1);
  const T* weights = conv.weight + filter * filters.dim * conv.width + tap;
  int ids[kSlotsAtOnce];
  float sums[kSlotsAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kSlotsAtOnce; ++i) ids[i] = batch.id_of[min(first + i, used - 1)];
#pragma unroll 4
  for (int d = 0; d < filters.dim; ++d) {
    const float weight = weights[d * conv.width];
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) sums[i] += filters.embedded(ids[i], d) * weight;
  }
#pragma unroll
  for (int i = 0; i < kSlotsAtOnce; ++i) {
    if (first + i < used) table[Index{first + i} * filters.columns + column] = sums[i];
  }
}

// A warp takes one word and one tile of filters from `first`, so it never diverges and reads 512
// adjacent bytes a tap.
template <class T>
CHARCNN_INLINE void pool_word(const Filters<T>& filters, const Conv<T>& conv, const Spelling& batch,
                              Index word, int first, const float* table, T* output,
                              std::uint16_t* winners) {
  const int width = conv.width, tap_stride = conv.padded_count;
  const Span span = batch.spans[word];
  const int* slots = batch.slots + word * batch.stride;
  const float* entries = table + conv.column + first;
  float best[kPerThread] = {};
  int winner[kPerThread] = {};
  bool found = false;
  for (int p = span.begin; p + width <= span.end; ++p) {
    float sum[kPerThread] = {};
    int lowest_slot = kZeroSlot;
    for (int base = 0; base < width; base += kTapsInFlight) {
      float4 taps[kTapsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kTapsInFlight; ++i) {
        if (base + i >= width) continue;
        const int slot = slots[p + base + i];
        taps[i] = __ldg(reinterpret_cast<const float4*>(entries + (base + i) * tap_stride +
                                                        Index{slot} * filters.columns));
        lowest_slot = min(lowest_slot, slot);
      }
#pragma unroll
      for (int i = 0; i < kTapsInFlight; ++i) {
        sum[0] += taps[i].x, sum[1] += taps[i].y, sum[2] += taps[i].z, sum[3] += taps[i].w;
      }
    }
    if (lowest_slot == kMasked) continue;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (!found || beats(sum[i], best[i])) best[i] = sum[i], winner[i] = p;
    }
    found = true;
    if (p == span.run_begin) p = max(p, span.run_end - width);
  }

  const Index at = word * filters.features + conv.feature + first;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (first + i >= conv.count) continue;
    const float value = activate(filters.activation, best[i] + float(conv.bias[first + i]));
    output[at + i] = found ? value : 0.0f;
    winners[at + i] = found ? winner[i] : kNoWindow;
  }
}

// A block's words share a tile, whose common characters then stay in the L1 cache. The last tiles
// go first, as they are usually the widest.
template <class T>
__global__ void __launch_bounds__(kPoolWarps* kLanes, 2)
    pool(const __grid_constant__ Filters<T> filters, const __grid_constant__ Spelling batch,
         unsigned word_blocks, const float* table, T* output, std::uint16_t* winners) {
  const int tile = filters.tiles - 1 - blockIdx.x / word_blocks, count = batch.computed_words();
  const Conv<T>& conv = filters.with_tile(tile);
  const int first = (tile - conv.tile) * kTile + lane() * kPerThread;
  if (first >= conv.count) return;
  const int stride = word_blocks * kPoolWarps;
  for (int i = blockIdx.x % word_blocks * kPoolWarps + warp(); i < count; i += stride) {
    pool_word(filters, conv, batch, batch.computed_word(i), first, table, output, winners);
  }
}

// Going backward a convolution's columns are (filter, tap), so that neighbouring threads read the
// same winner.
template <class T>
struct Tap {
  const Conv<T>& conv;
  int filter, tap;

  CHARCNN_INLINE Tap(const Conv<T>& conv, int column)
      : conv(conv),
        filter((column - conv.column) / conv.width),
        tap((column - conv.column) % conv.width) {}

  CHARCNN_INLINE bool exists() const { return filter < conv.count; }
  CHARCNN_INLINE int weight_index(int dim, int d) const {
    return (filter * dim + d) * conv.width + tap;
  }
};

template <class T, class Grad>
struct Scatter {
  const T* output;
  const Grad* grad_output;
  const std::uint16_t* winners;
  int chunks;
  float* tables;
  Index table_stride;  // between chunks; 0 if they share one table
};

// A thread owns one column for one chunk of words. It keeps the sums of the first slots in shared
// memory that no other thread touches, and adds those of later slots straight to the table.
template <class T, class Grad>
__global__ void __launch_bounds__(kThreads)
    scatter(const __grid_constant__ Filters<T> filters, const Spelling batch,
            const Scatter<T, Grad> op) {
  __shared__ float sums[kFewSlots][kThreads];
  const auto [chunk, column] = ColumnThread(filters.columns, blockIdx.x);
  const Tap<T> own(filters.with_column(column), column);
  if (!own.exists()) return;
  const int shared_slots = min(*batch.used, kFewSlots);
  for (int slot = 0; slot < shared_slots; ++slot) sums[slot][threadIdx.x] = 0;

  float* table = op.tables + chunk * op.table_stride + column;
  const int feature = own.conv.feature + own.filter, last_window = batch.stride - own.conv.width;
  const int count = batch.computed_words();
  const int size = ceil_div(count, op.chunks * kWordsInFlight) * kWordsInFlight;
  const int begin = chunk * size, end = min(begin + size, count);
  for (int first = begin; first < end; first += kWordsInFlight) {
    // Indices are clamped, not branched on, so that all these loads can be in flight together.
    int slots[kWordsInFlight];
    float outputs[kWordsInFlight], grads[kWordsInFlight];
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      const Index word = batch.computed_word(min(first + i, end - 1));
      const Index at = word * filters.features + feature;
      const int winner = op.winners[at];
      const int slot = batch.slots[word * batch.stride + min(winner, last_window) + own.tap];
      slots[i] = first + i < end && winner <= last_window ? slot : -1;
      outputs[i] = op.output[at], grads[i] = op.grad_output[at];
    }
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      const float grad = activation_backward(filters.activation, outputs[i], grads[i]);
      if (slots[i] >= kFewSlots) {
        atomicAdd(table + Index{slots[i]} * filters.columns, grad);
      } else if (slots[i] >= 0) {
        sums[slots[i]][threadIdx.x] += grad;
      }
    }
  }
  for (int slot = 0; slot < shared_slots; ++slot) {
    const float sum = sums[slot][threadIdx.x];
    if (sum != 0) atomicAdd(table + Index{slot} * filters.columns, sum);
  }
}

// A thread an entry: adds the other tables to the first, in order.
__global__ void __launch_bounds__(kThreads)
    merge_tables(float* tables, int count, Index stride, const int* used, int columns) {
  const Index at = thread_in_grid();
  if (at >= Index{*used} * columns) return;
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += tables[i * stride + at];
  tables[at] = sum;
}

// A thread a weight. The bias is one more dimension, in which every character is 1.
template <class T>
CHARCNN_INLINE void filter_gradients(const Filters<T>& filters, const Spelling& batch,
                                     const float* table, unsigned block) {
  const auto [d, column] = ColumnThread(filters.columns, block);
  const Tap<T> own(filters.with_column(column), column);
  const bool is_bias = d == filters.dim;
  T* grad = is_bias ? own.conv.grad_bias : own.conv.grad_weight;
  if (!own.exists() || !grad || (is_bias && own.tap > 0)) return;
  const int used = *batch.used;
  float sum = 0;
#pragma unroll 8
  for (int slot = kZeroSlot; slot < used; ++slot) {
    const float input = is_bias ? 1.0f : filters.embedded(batch.id_of[slot], d);
    const float entry = table[Index{slot} * filters.columns + column];
    sum += entry == 0 ? 0 : input * entry;  // the vector of an absent character may be NaN
  }
  grad[is_bias ? own.filter : own.weight_index(filters.dim, d)] = sum;
}

// A block for each dimension of each slot.
template <class T>
CHARCNN_INLINE void embedding_gradient(const Filters<T>& filters, const Spelling& batch,
                                       const float* table, T* grad_embedding) {
  constexpr int kInFlight = 8;
  const int slot = kFirstCharacter + blockIdx.x / filters.dim, d = blockIdx.x % filters.dim;
  if (slot >= *batch.used || batch.id_of[slot] == batch.padding_idx) return;
  float sum = 0;
  for (int i = 0; i < filters.size; ++i) {
    const Conv<T>& conv = filters.convs[i];
    const float* grads = table + Index{slot} * filters.columns + conv.column;
    const unsigned width = conv.width, end = conv.count * width;
    for (unsigned first = threadIdx.x; first < end; first += kInFlight * kThreads) {
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const unsigned column = min(first + j * kThreads, end - 1), filter = column / width;
        const float weight = conv.weight[column + (filter * (filters.dim - 1) + d) * width];
        const float product = grads[column] * weight;
        sum += first + j * kThreads < end ? product : 0;
      }
    }
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) grad_embedding[Index{batch.id_of[slot]} * filters.dim + d] = sum;
}

// Neither fills the GPU, so they share a launch.
template <class T>
__global__ void __launch_bounds__(kThreads)
    find_gradients(const __grid_constant__ Filters<T> filters,
                   const __grid_constant__ Spelling batch, const float* table, T* grad_embedding,
                   unsigned embedding_blocks) {
  if (blockIdx.x < embedding_blocks) {
    embedding_gradient(filters, batch, table, grad_embedding);
  } else {
    filter_gradients(filters, batch, table, blockIdx.x - embedding_blocks);
  }
}

template <class T>
void forward(const Context& context, const CharConvForward& op) {
  Filters<T> filters(op.conv);
  for (int i = 0; i < filters.size; ++i) filters.convs[i].bias = op.biases[i].as<T>();
  const Spelling batch(op.conv);
  spell(context, batch);
  float* table = scratch<float>(context, Index{batch.capacity} * filters.columns);
  launch(context, build_table<T>,
         ceil_div(batch.capacity, kSlotsAtOnce) * ceil_div(filters.columns, kThreads), filters,
         batch, table);
  // Most words of running text are copies, and blocks that find nothing to do are not free.
  const bool has_copies = batch.shares && !context.deterministic;
  const Index word_blocks = ceil_div(batch.words, kPoolWarps * (has_copies ? 8 : 1));
  T* output = op.conv.output.as<T>();
  launch(context, pool<T>, Grid(filters.tiles * word_blocks, kPoolWarps * kLanes), filters, batch,
         unsigned(word_blocks), table, output, op.conv.winners.as<std::uint16_t>());
  if (has_copies) launch(context, copy_originals<T>, batch.words, batch, filters.features, output);
}

template <class T>
void backward(const Context& context, const CharConvBackward& op) {
  Filters<T> filters(op.conv);
  for (int i = 0; i < filters.size; ++i) {
    filters.convs[i].grad_weight = op.grad_weights[i].as<T>();
    filters.convs[i].grad_bias = op.grad_biases[i].as<T>();
  }
  const Spelling batch(op.conv);
  const Index column_blocks = ceil_div(filters.columns, kThreads);
  const Index table_size = Index{batch.capacity} * filters.columns;

  // With a table for each chunk an entry has one writer, so the order of additions is fixed.
  Index chunks = std::min(batch.words / kMinChunkWords, kScatterBlocks / column_blocks);
  if (context.deterministic) chunks = std::min(chunks, kRepeatableFloats / table_size);
  chunks = std::max<Index>(chunks, 1);
  const int tables = context.deterministic ? chunks : 1;
  float* table = zero(context, scratch<float>(context, tables * table_size), tables * table_size);
  const auto scatter_from = [&](auto* grads) {
    using Grad = std::remove_pointer_t<decltype(grads)>;
    launch(context, scatter<T, Grad>, chunks * column_blocks, filters, batch,
           Scatter<T, Grad>{op.conv.output.as<T>(), grads, op.conv.winners.as<std::uint16_t>(),
                            int(chunks), table, tables > 1 ? table_size : 0});
  };
  if (batch.shares) {
    float* sums = scratch<float>(context, batch.words * filters.features);
    for (const bool starts : {true, false}) {
      launch(context, sum_copies<T>, batch.words, batch, filters.features, op.grad_output.as<T>(),
             sums, starts);
    }
    scatter_from(sums);
  } else {
    scatter_from(op.grad_output.as<T>());
  }
  if (tables > 1) {
    launch(context, merge_tables, ceil_div(table_size, kThreads), table, tables, table_size,
           batch.used, filters.columns);
  }

  const Array& embedding = op.grad_embedding;
  const Index embedding_blocks =
      embedding.present ? Index{batch.capacity - kFirstCharacter} * filters.dim : 0;
  if (embedding.present) zero(context, embedding.as<T>(), embedding.size());
  launch(context, find_gradients<T>, embedding_blocks + (filters.dim + 1) * column_blocks, filters,
         batch, table, embedding.as<T>(), unsigned(embedding_blocks));
}

}  // namespace

void char_conv_forward(const Context& context, const CharConvForward& op) {
  with_element_type(op.conv.output, [&](auto element) { forward<decltype(element)>(context, op); });
}

void char_conv_backward(const Context& context, const CharConvBackward& op) {
  require(!op.index.present, "the CUDA kernels take no index");
  with_element_type(op.conv.output,
                    [&](auto element) { backward<decltype(element)>(context, op); });
}

}  // namespace charcnn
