#include "cpu/projection.h"

namespace charcnn {
namespace {

// Sets `to`, (rows, columns), to the transpose of `from`, or adds that to it.
template <bool Accumulate>
void store_transposed(float* to, Index to_stride, const float* from, Index from_stride, Index rows,
                      Index columns) {
  constexpr Index lanes = kLanes<float>;
  const auto copy = [=](Index row, Index column, Index height,
                        Index width) __attribute__((always_inline)) {
    Vec<float> square[lanes];
#pragma GCC unroll 16
    for (Index i = 0; i < lanes; ++i) {
      square[i] = i < width ? load(from + (column + i) * from_stride + row, height) : Vec<float>{};
    }
    transpose<float>(square);
#pragma GCC unroll 16
    for (Index i = 0; i < lanes; ++i) {
      if (i >= height) break;
      float* at = to + (row + i) * to_stride + column;
      store(at, Accumulate ? square[i] + load(at, width) : square[i], width);
    }
  };
  for (Index row = 0; row < rows; row += lanes) {
    for (Index column = 0; column < columns; column += lanes) {
      if (row + lanes <= rows && column + lanes <= columns) {
        copy(row, column, lanes, lanes);
      } else {
        copy(row, column, rows - row, columns - column);
      }
    }
  }
}

}  // namespace

template <class T>
DenseProjection<T>::DenseProjection(const Context& context, const Projection<T>& map)
    : map_(map),
      gemm_(context),
      blocks_(std::min(round_up(ceil_div(map.outputs, kBlockOutputs), map.threads),
                       ceil_div(map.outputs, kLanes<T>))),
      grad_input_(map.grad_input ? map.chunk_rows * map.dim : 0, map.threads),
      packed_input_(map.grad_weight ? gemm_.packed_size(map.dim, map.chunk_rows) : 0) {}

template <class T>
void DenseProjection<T>::prepare(const Team& team, Range rows) const {
  if (map_.grad_input) std::fill_n(grad_input_.part(team.thread), rows.size() * map_.dim, T{0});
  if (!map_.grad_weight) return;
  const Range mine = team.share(map_.dim, kLanes<T>);
  gemm_.pack(packed_input_.part(), mine.begin,
             across_depth(map_.input + rows.begin * map_.dim + mine.begin, map_.dim), mine.size(),
             rows.size());
}

template <class T>
void DenseProjection<T>::forward(const Team&, Range rows, Index block, T* output) const {
  const Range outputs = outputs_of(block);
  const Index dim = map_.dim;
  gemm_.multiply({output, kStride, map_.bias + outputs.begin},
                 along_depth(map_.input + rows.begin * dim, dim),
                 along_depth(map_.weight, outputs.begin), {rows.size(), outputs.size(), dim});
}

template <class T>
void DenseProjection<T>::backward(const Team& team, Range rows, Index block, T* grad) const {
  const Range outputs = outputs_of(block);
  const Index dim = map_.dim;
  if (map_.grad_input) {
    gemm_.multiply(Output<T>{grad_input_.part(team.thread), dim}.accumulating(),
                   along_depth(grad, kStride), across_depth(map_.weight, outputs.begin),
                   {rows.size(), dim, outputs.size()});
  }
  if (map_.grad_weight) {
    const Output<T> grad_weight{map_.grad_weight + outputs.begin * dim, dim};
    gemm_.multiply_packed(grad_weight.accumulating(rows.begin > 0), across_depth(grad, kStride),
                          packed_input_.part(), {outputs.size(), dim, rows.size()});
  }
}

template <class T>
void DenseProjection<T>::finish(const Team& team, Range rows) const {
  if (!map_.grad_input) return;
  const Range mine = team.share(rows.size() * map_.dim, kLanes<T>);
  T* total = map_.grad_input + rows.begin * map_.dim + mine.begin;
  std::copy_n(grad_input_.part(0) + mine.begin, mine.size(), total);
  for (int t = 1; t < team.size; ++t) {
    add_scaled_to(total, grad_input_.part(t) + mine.begin, mine.size());
  }
}

template class DenseProjection<float>;
template class DenseProjection<double>;

SparseProjection::SparseProjection(const Context&, const Projection<float>& map)
    : map_(map),
      input_(map.chunk_rows, map.dim),
      transposed_input_(map.grad_weight ? map.dim : 0, map.chunk_rows),
      weight_tile_(input_.tile_depth() * kStride, map.threads),
      dots_(map.grad_input ? input_.tiles(map.dim) * input_.tile_capacity() : 0, map.threads),
      grad_weight_(map.grad_weight ? map.dim * kStride : 0, map.threads) {}

void SparseProjection::prepare(const Team& team, Range rows) const {
  const Index dim = map_.dim, tiles = input_.tiles(dim);
  const float *input = map_.input + rows.begin * dim, *mask = map_.mask + rows.begin * dim;
  const Index tasks = tiles + (map_.grad_weight ? transposed_input_.tiles(rows.size()) : 0);
  for (Index task = team.thread; task < tasks; task += team.size) {
    if (task < tiles) {
      input_.fill(task, along_depth(input, dim), mask, rows.size(), dim);
    } else {
      transposed_input_.fill(task - tiles, across_depth(input, dim), mask, dim, rows.size());
    }
  }
  if (map_.grad_input) std::fill_n(dots(team.thread, 0), tiles * input_.tile_capacity(), 0.0f);
}

const float* SparseProjection::packed_weights(const Team& team, Index block, Index tile) const {
  const Range outputs = outputs_of(block), ks = input_.span(tile, map_.dim);
  float* packed = weight_tile_.part(team.thread);
  if (outputs.size() < kStride) std::fill_n(packed, ks.size() * kStride, 0.0f);
  store_transposed<false>(packed, kStride, weight() + outputs.begin * map_.dim + ks.begin, map_.dim,
                          ks.size(), outputs.size());
  return packed;
}

Fetch SparseProjection::fetch_rows(const float* matrix, Index block, Index rows) const {
  if (block < 0 || block >= blocks()) return {};
  const Range outputs = outputs_of(block);
  return Fetch(matrix + outputs.begin * map_.dim, outputs.size() * map_.dim, rows);
}

void SparseProjection::forward(const Team& team, Range rows, Index block, float* output) const {
  const Range outputs = outputs_of(block);
  const Index tiles = input_.tiles(map_.dim);
  float bias[kStride] = {};
  std::copy_n(map_.bias + outputs.begin, outputs.size(), bias);
  Fetch ahead = fetch_rows(weight(), block + 1, tiles * rows.size());
  for (Index tile = 0; tile < tiles; ++tile) {
    input_.multiply(tile, Output<float>{output, kStride, bias}.accumulating(tile > 0),
                    packed_weights(team, block, tile), rows.size(), ahead);
  }
}

void SparseProjection::backward(const Team& team, Range rows, Index block, float* grad) const {
  const Range outputs = outputs_of(block);
  const Index dim = map_.dim;
  for (Index row = 0; row < rows.size(); ++row) {
    std::fill_n(grad + row * kStride + outputs.size(), kStride - outputs.size(), 0.0f);
  }
  float* transposed = grad_weight_.part(team.thread);
  if (map_.grad_weight) {
    const float zeros[kStride] = {};
    const Index tiles = transposed_input_.tiles(rows.size());
    Fetch ahead = fetch_rows(map_.grad_weight, block - 1, tiles * dim);
    for (Index tile = 0; tile < tiles; ++tile) {
      const float* right = grad + transposed_input_.span(tile, rows.size()).begin * kStride;
      transposed_input_.multiply(tile,
                                 Output<float>{transposed, kStride, zeros}.accumulating(tile > 0),
                                 right, dim, ahead);
    }
    const auto deliver = rows.begin > 0 ? store_transposed<true> : store_transposed<false>;
    deliver(map_.grad_weight + outputs.begin * dim, dim, transposed, kStride, outputs.size(), dim);
  }
  if (map_.grad_input) {
    const Index tiles = input_.tiles(dim);
    Fetch ahead = fetch_rows(weight(), block - 1, tiles * rows.size());
    for (Index tile = 0; tile < tiles; ++tile) {
      input_.add_dots(tile, dots(team.thread, tile), grad, packed_weights(team, block, tile),
                      rows.size(), ahead);
    }
  }
}

void SparseProjection::finish(const Team& team, Range rows) const {
  for (Index tile = team.thread; map_.grad_input && tile < input_.tiles(map_.dim);
       tile += team.size) {
    const Index entries = input_.entries(tile);
    for (int t = 1; t < team.size; ++t) add_scaled_to(dots(0, tile), dots(t, tile), entries);
    input_.spread(tile, map_.grad_input + rows.begin * map_.dim, dots(0, tile), rows.size(),
                  map_.dim);
  }
}

}  // namespace charcnn
