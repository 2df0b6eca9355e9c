// A stable counting sort groups the tokens by their target's cluster. Three products then run over
// tiles of those groups: the logits, the directions and the weight's gradient. A cluster seldom has
// more than a few tokens, so they are bound by the weight's memory and need no tensor cores.
//
// Grids are sized for the most tiles there can be; blocks past the real number leave at once.
// Each result has one writer, so the bits always repeat.
#include "cluster_softmax.h"

#include "cuda/device.cuh"

namespace charcnn {
namespace {

constexpr int kColumns = kThreads;  // of a tile
constexpr int kBlocksAtOnce = 6;    // on a multiprocessor, to keep enough loads in flight

// What is summed over the clusters before each one.
enum Sum { kTokens, kTokenTiles, kGradientRows, kGradientTiles, kSums };

__host__ __device__ constexpr int tile_rows(int tiles) { return tiles == kTokenTiles ? 16 : 32; }

struct Groups {
  const Index *offsets, *targets;
  Index tokens, clusters, dim;
  Index largest;  // the residuals' stride
  Index rows;     // of the weight, or of its gradient
  bool compact;

  int* counts;      // (clusters): tokens
  int* cluster_of;  // (tokens); -1 where ignored
  int* order;       // place in the sorted order -> token
  int* place_of;    // token -> place
  Index* sums;      // (kSums, clusters + 1)

  CHARCNN_INLINE Index* starts(int sum) const { return sums + sum * (clusters + 1); }
  CHARCNN_INLINE Index words(Index cluster) const {
    return offsets[cluster + 1] - offsets[cluster];
  }

  // The last cluster that starts at or before `value`.
  CHARCNN_INLINE Index find(const Index* starts, Index value) const {
    Index low = 0, high = clusters;
    while (high - low > 1) {
      const Index middle = (low + high) / 2;
      if (starts[middle] <= value) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// A thread a token.
__global__ void __launch_bounds__(kThreads) count_tokens(const Groups groups) {
  const Index token = thread_in_grid();
  if (token >= groups.tokens) return;
  const Index target = groups.targets[token];
  CHARCNN_ASSERT(target >= -1 && target < groups.offsets[groups.clusters], "target out of range");
  const int cluster = target < 0 ? -1 : groups.find(groups.offsets, target);
  groups.cluster_of[token] = cluster;
  if (cluster >= 0) atomicAdd(groups.counts + cluster, 1);
}

// A block for each Sum.
__global__ void __launch_bounds__(kThreads) sum_clusters(const Groups groups) {
  const int sum = blockIdx.x;
  Index* starts = groups.starts(sum);
  const auto amount = [&](Index cluster) {
    const Index tokens = groups.counts[cluster], words = groups.words(cluster);
    CHARCNN_ASSERT(words >= 0 && groups.offsets[0] == 0,
                   "offsets: expected a rising sequence from 0");
    CHARCNN_ASSERT(words <= groups.largest, "expected room for the largest cluster");
    const Index rows = groups.compact && tokens == 0 ? 0 : words;
    const Index items = sum == kTokens || sum == kTokenTiles ? tokens : rows;
    return sum == kTokenTiles || sum == kGradientTiles ? ceil_div(items, tile_rows(sum)) : items;
  };
  const Index total = running_sum(groups.clusters, amount,
                                  [&](Index cluster, Index before) { starts[cluster] = before; });
  if (threadIdx.x > 0) return;
  starts[groups.clusters] = total;
  CHARCNN_ASSERT(sum != kGradientRows || total == groups.rows,
                 "offsets: expected the last to be the number of words");
}

// A warp a cluster, which picks its tokens out of all of them.
__global__ void __launch_bounds__(kThreads) sort_tokens(const Groups groups) {
  constexpr int kInFlight = 8;
  const Index cluster = warp_in_grid();
  if (cluster >= groups.clusters) return;
  Index next = groups.starts(kTokens)[cluster];
  const Index end = next + groups.counts[cluster];
  for (Index first = lane(); next < end; first += kInFlight * kLanes) {
    bool mine[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Index token = first + i * kLanes;
      mine[i] =
          (groups.cluster_of[min(token, groups.tokens - 1)] == cluster) & (token < groups.tokens);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned lanes = __ballot_sync(kAllLanes, mine[i]);
      if (mine[i]) {
        const Index place = next + __popc(lanes & ((1u << lane()) - 1));
        groups.order[place] = first + i * kLanes;
        groups.place_of[first + i * kLanes] = place;
      }
      next += __popc(lanes);
    }
  }
}

Groups group(const Context& context, const ClusterSoftmax& op, Index largest, Index rows,
             bool compact) {
  const Index tokens = op.tokens(), clusters = op.clusters();
  require(std::max({tokens, clusters, largest, op.dim() * kColumns}) < INT_MAX - kColumns,
          "too many tokens, clusters or dimensions");
  Groups groups{op.offsets.as<Index>(),
                op.targets.as<Index>(),
                tokens,
                clusters,
                op.dim(),
                largest,
                rows,
                compact};
  groups.counts = zero(context, scratch<int>(context, clusters + 3 * tokens), clusters);
  groups.cluster_of = groups.counts + clusters;
  groups.order = groups.cluster_of + tokens;
  groups.place_of = groups.order + tokens;
  groups.sums = scratch<Index>(context, kSums * (clusters + 1));
  launch(context, count_tokens, ceil_div(tokens, kThreads), groups);
  launch(context, sum_clusters, kSums, groups);
  launch(context, sort_tokens, ceil_div(clusters, kWarps), groups);
  return groups;
}

// A block's share of a product: some of one cluster's tokens or words, by kColumns columns.
struct Tile {
  bool exists;
  Index cluster;
  int first_row, first_column;

  CHARCNN_INLINE Tile(const Groups& groups, Sum tiles, Index columns) {
    const unsigned across = ceil_div(columns, kColumns);
    const Index tile = blockIdx.x / across, *starts = groups.starts(tiles);
    exists = tile < starts[groups.clusters];
    cluster = exists ? groups.find(starts, tile) : 0;
    first_row = (tile - starts[cluster]) * tile_rows(tiles);
    first_column = blockIdx.x % across * kColumns;
  }
};

enum class Adjacent { columns, depths };  // which of the right operand's lie together in memory

// Calls write(row, the sum over k of left(row, k) * right(threadIdx.x, k)) for a tile of at least
// one row and column, advancing by Depth. A thread owns a column, and holds the right operand in
// registers; the left one is broadcast from shared memory. Indices past an edge are clamped, not
// branched on, so that a step's loads are all in flight together.
template <Adjacent Layout, int Rows, int Depth, class Left, class Right, class Write>
CHARCNN_INLINE void multiply(int rows, int columns, int depth, Left left, Right right,
                             Write write) {
  static_assert(Layout == Adjacent::columns || Depth == kLanes);
  __shared__ __align__(16) float lefts[Depth][Rows + 4];
  const int column = threadIdx.x;
  const int own_rows = warp() * kLanes < columns ? rows : 0;
  float sums[Rows] = {};
  for (int first = 0; first < depth; first += Depth) {
    const int own_k = threadIdx.x % Depth, clamped_k = min(first + own_k, depth - 1);
    float rights[Depth];
#pragma unroll
    for (int i = 0; i < Depth; ++i) {
      rights[i] = Layout == Adjacent::columns
                      ? right(min(column, columns - 1), min(first + i, depth - 1))
                      : right(min(warp() * kLanes + i, columns - 1), clamped_k);
    }
#pragma unroll
    for (int i = 0; i < Rows; i += kThreads / Depth) {
      const int row = i + threadIdx.x / Depth;
      const float value = left(min(row, rows - 1), clamped_k);
      lefts[own_k][row] = first + own_k < depth ? value : 0;
    }
    if constexpr (Layout == Adjacent::depths) {
      __shared__ float transposed[kColumns][Depth + 1];
#pragma unroll
      for (int i = 0; i < Depth; ++i) transposed[warp() * kLanes + i][lane()] = rights[i];
      __syncthreads();
#pragma unroll
      for (int k = 0; k < Depth; ++k) rights[k] = transposed[column][k];
    } else {
      __syncthreads();
    }
#pragma unroll
    for (int k = 0; k < Depth; ++k) rights[k] = first + k < depth ? rights[k] : 0;
#pragma unroll
    for (int four = 0; four < Rows; four += 4) {
      if (four >= own_rows) break;
#pragma unroll
      for (int k = 0; k < Depth; ++k) {
#pragma unroll
        for (int row = four; row < four + 4; ++row) sums[row] += lefts[k][row] * rights[k];
      }
    }
    __syncthreads();
  }
  if (column >= columns) return;
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    if (row < rows) write(row, sums[row]);
  }
}

// Tokens by words, over the dimensions.
template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    find_logits(const Groups groups, const T* hidden, const T* weight, const T* bias,
                float* logits) {
  const Tile tile(groups, kTokenTiles, groups.largest);
  const int columns = groups.words(tile.cluster) - tile.first_column, dim = groups.dim;
  if (!tile.exists || columns <= 0) return;
  const Index place = groups.starts(kTokens)[tile.cluster] + tile.first_row;
  const Index word = groups.offsets[tile.cluster] + tile.first_column;
  const T* words = weight + word * dim;
  const float own_bias = bias[word + min(int(threadIdx.x), columns - 1)];
  float* own = logits + place * groups.largest + tile.first_column + threadIdx.x;
  multiply<Adjacent::depths, tile_rows(kTokenTiles), kLanes>(
      groups.counts[tile.cluster] - tile.first_row, columns, dim,
      [&](int row, int k) { return float(hidden[Index{groups.order[place + row]} * dim + k]); },
      [&](int column, int k) { return float(words[column * dim + k]); },
      [&](int row, float sum) { own[row * groups.largest] = sum + own_bias; });
}

// A warp a token: turns its logits into residuals.
__global__ void __launch_bounds__(kThreads)
    normalize(const Groups groups, float* residuals, float* log_probs, float* directions) {
  const Index token = warp_in_grid();
  if (token >= groups.tokens) return;
  const int cluster = groups.cluster_of[token];
  if (cluster < 0) {
    if (lane() == 0) log_probs[token] = 0;
    if (!directions) return;
    for (int d = lane(); d < groups.dim; d += kLanes) directions[token * groups.dim + d] = 0;
    return;
  }

  float* line = residuals + groups.place_of[token] * groups.largest;
  const int words = groups.words(cluster), target = groups.targets[token] - groups.offsets[cluster];
  float peak = -INFINITY, sum = 0;
  for (int i = lane(); i < words; i += kLanes) peak = fmaxf(peak, line[i]);
  peak = warp_max(peak);
  for (int i = lane(); i < words; i += kLanes) sum += expf(line[i] - peak);
  sum = warp_sum(sum);
  for (int i = lane(); i < words; i += kLanes) {
    const float shifted = line[i] - peak;
    if (i == target) log_probs[token] = shifted - logf(sum);
    line[i] = (i == target) - expf(shifted) / sum;
  }
}

// Tokens by dimensions, over the words.
template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    find_directions(const Groups groups, const float* residuals, const T* weight,
                    float* directions) {
  const int dim = groups.dim;
  const Tile tile(groups, kTokenTiles, dim);
  if (!tile.exists) return;
  const Index place = groups.starts(kTokens)[tile.cluster] + tile.first_row;
  const T* words = weight + groups.offsets[tile.cluster] * dim + tile.first_column;
  float* own = directions + tile.first_column + threadIdx.x;
  multiply<Adjacent::columns, tile_rows(kTokenTiles), kLanes>(
      groups.counts[tile.cluster] - tile.first_row, dim - tile.first_column,
      groups.words(tile.cluster),
      [&](int row, int k) { return residuals[(place + row) * groups.largest + k]; },
      [&](int column, int k) { return float(words[Index{k} * dim + column]); },
      [&](int row, float sum) { own[Index{groups.order[place + row]} * dim] = sum; });
}

// Words by dimensions, over the tokens. The bias is one more dimension, in which every token is 1.
template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    find_gradients(const Groups groups, const float* residuals, const float* grad_log_probs,
                   const T* hidden, T* grad_weight, T* grad_bias) {
  const int dim = groups.dim;
  const Tile tile(groups, kGradientTiles, dim + 1);
  if (!tile.exists) return;
  const Index place = groups.starts(kTokens)[tile.cluster];
  const Index word = groups.starts(kGradientRows)[tile.cluster] + tile.first_row;
  const int* tokens = groups.order + place;
  const int d = tile.first_column + threadIdx.x, stride = d < dim ? dim : 1;
  const T* inputs = hidden + min(d, dim - 1);
  const float* lines = residuals + place * groups.largest + tile.first_row;
  T* own = d < dim ? grad_weight + word * dim + d : grad_bias + word;
  multiply<Adjacent::columns, tile_rows(kGradientTiles), 16>(
      groups.words(tile.cluster) - tile.first_row, dim + 1 - tile.first_column,
      groups.counts[tile.cluster],
      [&](int row, int k) { return lines[k * groups.largest + row] * grad_log_probs[tokens[k]]; },
      [&](int, int k) {
        const float value = inputs[Index{tokens[k]} * dim];
        return d < dim ? value : 1.0f;
      },
      [&](int row, float sum) { own[row * stride] = sum; });
}

}  // namespace

void cluster_softmax_forward(const Context& context, const ClusterSoftmaxForward& op) {
  const ClusterSoftmax& softmax = op.softmax;
  const bool saved = softmax.residuals.present;
  const Index tokens = softmax.tokens(), largest = saved ? softmax.residuals.shape[1] : op.largest;
  const Groups groups = group(context, softmax, largest, op.weight.shape[0], false);
  float* residuals =
      saved ? softmax.residuals.as<float>() : scratch<float>(context, tokens * largest);
  float* directions = op.directions.as<float>();
  const Index tiles = std::min(tokens, tokens / tile_rows(kTokenTiles) + groups.clusters);
  with_element_type(op.weight, [&](auto element) {
    using T = decltype(element);
    launch(context, find_logits<T>, tiles * ceil_div(largest, kColumns), groups,
           softmax.hidden.as<T>(), op.weight.as<T>(), op.bias.as<T>(), residuals);
    launch(context, normalize, ceil_div(tokens, kWarps), groups, residuals,
           op.log_probs.as<float>(), directions);
    if (!directions) return;
    launch(context, find_directions<T>, tiles * ceil_div(groups.dim, kColumns), groups, residuals,
           op.weight.as<T>(), directions);
  });
}

void cluster_softmax_backward(const Context& context, const ClusterSoftmaxBackward& op) {
  const ClusterSoftmax& softmax = op.softmax;
  require(softmax.dim() > 0, "hidden: expected at least one dimension");
  const Groups groups =
      group(context, softmax, softmax.residuals.shape[1], op.grad_weight.shape[0], op.compact);
  const Index tiles = groups.rows / tile_rows(kGradientTiles) + groups.clusters;
  with_element_type(op.grad_weight, [&](auto element) {
    using T = decltype(element);
    launch(context, find_gradients<T>, tiles * ceil_div(groups.dim + 1, kColumns), groups,
           softmax.residuals.as<float>(), op.grad_log_probs.as<float>(), softmax.hidden.as<T>(),
           op.grad_weight.as<T>(), op.grad_bias.as<T>());
  });
}

}  // namespace charcnn
