// Embedding then convolution is a look-up in table[slot, column], which has a column for each tap
// of each filter. The backward pass adds each winning window's gradient into a table of the same
// kind, and two small products turn that into the gradients of the filters and the embedding.
#include "char_conv.h"

#include "cuda/spelling.cuh"

namespace charcnn {
namespace {

constexpr int kMaxConvs = 32;  // their descriptions travel as kernel parameters
constexpr int kPerThread = 4, kTile = kPerThread * kLanes;  // filters, going forward
constexpr int kSharedSlots = 64;                            // covers most alphabetic text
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

  CHARCNN_INLINE explicit ColumnThread(int columns) {
    const unsigned blocks = ceil_div(columns, kThreads);
    layer = blockIdx.x / blocks;
    column = blockIdx.x % blocks * kThreads + threadIdx.x;
  }
};

// A thread an entry. Going forward a convolution's columns are (tap, filter).
template <class T>
__global__ void __launch_bounds__(kThreads)
    build_table(const __grid_constant__ Filters<T> filters, const Spelling batch, float* table) {
  const auto [slot, column] = ColumnThread(filters.columns);
  if (slot >= *batch.used || column >= filters.columns) return;
  const Conv<T>& conv = filters.with_column(column);
  const int tap = (column - conv.column) / conv.padded_count;
  const int filter = (column - conv.column) % conv.padded_count, id = batch.id_of[slot];
  float sum = 0;
  if (filter < conv.count) {
    const T* weight = conv.weight + filter * filters.dim * conv.width + tap;
#pragma unroll 4
    for (int d = 0; d < filters.dim; ++d) {
      sum += filters.embedded(id, d) * float(weight[d * conv.width]);
    }
  }
  table[Index{slot} * filters.columns + column] = sum;
}

// A warp takes one word and one tile of filters, so it never diverges and reads 512 adjacent bytes
// a tap. Neighbouring blocks share a tile, whose common characters then stay in the L1 cache.
template <class T>
__global__ void __launch_bounds__(kThreads)
    pool(const __grid_constant__ Filters<T> filters, const Spelling batch, const float* table,
         T* output, std::uint16_t* winners) {
  const unsigned word_blocks = ceil_div(batch.words, kWarps);
  const int tile = blockIdx.x / word_blocks;
  const Index word = Index{blockIdx.x % word_blocks} * kWarps + warp();
  const Conv<T>& conv = filters.with_tile(tile);
  const int first = (tile - conv.tile) * kTile + lane() * kPerThread;
  if (word >= batch.words || first >= conv.count) return;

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
#pragma unroll 4
    for (int tap = 0; tap < width; ++tap) {
      const int slot = slots[p + tap];
      const float4 entry = __ldg(reinterpret_cast<const float4*>(entries + tap * tap_stride +
                                                                 Index{slot} * filters.columns));
      sum[0] += entry.x, sum[1] += entry.y, sum[2] += entry.z, sum[3] += entry.w;
      lowest_slot = min(lowest_slot, slot);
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

template <class T>
struct Scatter {
  const T *output, *grad_output;
  const std::uint16_t* winners;
  Index chunk_words;
  float* tables;
  Index table_stride;  // between chunks; 0 if they share one table
};

// A thread owns one column for one chunk of words. It keeps the sums of the first slots in shared
// memory that no other thread touches, and adds those of later slots straight to the table.
template <class T>
__global__ void __launch_bounds__(kThreads)
    scatter(const __grid_constant__ Filters<T> filters, const Spelling batch, const Scatter<T> op) {
  __shared__ float sums[kSharedSlots][kThreads];
  const auto [chunk, column] = ColumnThread(filters.columns);
  const Tap<T> own(filters.with_column(column), column);
  if (!own.exists()) return;
  const int shared_slots = min(*batch.used, kSharedSlots);
  for (int slot = 0; slot < shared_slots; ++slot) sums[slot][threadIdx.x] = 0;

  float* table = op.tables + chunk * op.table_stride + column;
  const int feature = own.conv.feature + own.filter, last_window = batch.stride - own.conv.width;
  const Index begin = chunk * op.chunk_words, end = min(begin + op.chunk_words, batch.words);
  for (Index first = begin; first < end; first += kWordsInFlight) {
    // Indices are clamped, not branched on, so that all these loads can be in flight together.
    int slots[kWordsInFlight];
    float outputs[kWordsInFlight], grads[kWordsInFlight];
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      const Index word = min(first + i, end - 1), at = word * filters.features + feature;
      const int winner = op.winners[at];
      const int slot = batch.slots[word * batch.stride + min(winner, last_window) + own.tap];
      slots[i] = first + i < end && winner <= last_window ? slot : -1;
      outputs[i] = op.output[at], grads[i] = op.grad_output[at];
    }
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      const float grad = activation_backward(filters.activation, outputs[i], grads[i]);
      if (slots[i] >= kSharedSlots) {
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
__global__ void __launch_bounds__(kThreads)
    filter_gradients(const __grid_constant__ Filters<T> filters, const Spelling batch,
                     const float* table) {
  const auto [d, column] = ColumnThread(filters.columns);
  const Tap<T> own(filters.with_column(column), column);
  const bool is_bias = d == filters.dim;
  T* grad = is_bias ? own.conv.grad_bias : own.conv.grad_weight;
  if (!own.exists() || !grad || (is_bias && own.tap > 0)) return;
  const int used = *batch.used;
  float sum = 0;
#pragma unroll 8
  for (int slot = kZeroSlot; slot < used; ++slot) {
    const float input = is_bias ? 1.0f : filters.embedded(batch.id_of[slot], d);
    sum += input * table[Index{slot} * filters.columns + column];
  }
  grad[is_bias ? own.filter : own.weight_index(filters.dim, d)] = sum;
}

// A block for each dimension of each slot.
template <class T>
__global__ void __launch_bounds__(kThreads)
    embedding_gradient(const __grid_constant__ Filters<T> filters, const Spelling batch,
                       const float* table, T* grad_embedding) {
  __shared__ float warp_sums[kWarps];
  const int slot = kFirstCharacter + blockIdx.x / filters.dim, d = blockIdx.x % filters.dim;
  if (slot >= *batch.used || batch.id_of[slot] == batch.padding_idx) return;
  const float* row = table + Index{slot} * filters.columns;
  float sum = 0;
  for (int i = 0; i < filters.size; ++i) {
    const Conv<T>& conv = filters.convs[i];
    const int end = conv.column + conv.count * conv.width;
#pragma unroll 4
    for (int column = conv.column + threadIdx.x; column < end; column += kThreads) {
      sum += row[column] * float(conv.weight[Tap<T>(conv, column).weight_index(filters.dim, d)]);
    }
  }
  sum = warp_sum(sum);
  if (lane() == 0) warp_sums[warp()] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int w = 1; w < kWarps; ++w) sum += warp_sums[w];
  grad_embedding[Index{batch.id_of[slot]} * filters.dim + d] = sum;
}

template <class T>
void forward(const Context& context, const CharConvForward& op) {
  Filters<T> filters(op.conv);
  for (int i = 0; i < filters.size; ++i) filters.convs[i].bias = op.biases[i].as<T>();
  const Spelling batch = spell(context, op.conv);
  float* table = scratch<float>(context, Index{batch.capacity} * filters.columns);
  launch(context, build_table<T>, batch.capacity * ceil_div(filters.columns, kThreads), filters,
         batch, table);
  launch(context, pool<T>, filters.tiles * ceil_div(batch.words, kWarps), filters, batch, table,
         op.conv.output.as<T>(), op.conv.winners.as<std::uint16_t>());
}

template <class T>
void backward(const Context& context, const CharConvBackward& op) {
  Filters<T> filters(op.conv);
  for (int i = 0; i < filters.size; ++i) {
    filters.convs[i].grad_weight = op.grad_weights[i].as<T>();
    filters.convs[i].grad_bias = op.grad_biases[i].as<T>();
  }
  const Spelling batch = spell(context, op.conv);
  const Index column_blocks = ceil_div(filters.columns, kThreads);
  const Index table_size = Index{batch.capacity} * filters.columns;

  // With a table for each chunk an entry has one writer, so the order of additions is fixed.
  Index chunks = std::min(batch.words / kMinChunkWords, kScatterBlocks / column_blocks);
  if (context.deterministic) chunks = std::min(chunks, kRepeatableFloats / table_size);
  chunks = std::max<Index>(chunks, 1);
  const int tables = context.deterministic ? chunks : 1;
  float* table = zero(context, scratch<float>(context, tables * table_size), tables * table_size);
  launch(context, scatter<T>, chunks * column_blocks, filters, batch,
         Scatter<T>{op.conv.output.as<T>(), op.grad_output.as<T>(),
                    op.conv.winners.as<std::uint16_t>(), ceil_div(batch.words, chunks), table,
                    tables > 1 ? table_size : 0});
  if (tables > 1) {
    launch(context, merge_tables, ceil_div(table_size, kThreads), table, tables, table_size,
           batch.used, filters.columns);
  }

  launch(context, filter_gradients<T>, (filters.dim + 1) * column_blocks, filters, batch, table);
  if (!op.grad_embedding.present) return;
  launch(context, embedding_gradient<T>, Index{batch.capacity - kFirstCharacter} * filters.dim,
         filters, batch, table, zero(context, op.grad_embedding.as<T>(), op.grad_embedding.size()));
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
