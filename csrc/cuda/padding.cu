// A warp copies 256 columns of one row, with all its loads in flight together.
#include "padding.h"

#include "cuda/device.cuh"

namespace charcnn {
namespace {

constexpr int kPerThread = 8, kSegment = kPerThread * kLanes;

template <class T>
struct Factor {
  void *matrix, *column;
  T* padded;
  Index rows, columns, pitch;
  unsigned segments, warps;
  bool wide, ones;

  Factor(const Padded& given, bool backward)
      : matrix(given.matrix.data),
        column(given.column.data),
        padded(given.padded.as<T>()),
        rows(given.matrix.shape[0]),
        columns(given.matrix.shape[1]),
        pitch(given.padded.shape[1]),
        segments(ceil_div(pitch, kSegment)),
        wide(given.matrix.dtype == DType::float32),
        ones(given.ones) {
    const Index count = (backward ? rows : given.padded.shape[0]) * ceil_div(pitch, kSegment);
    require(count <= INT_MAX, "the input is too large for one CUDA grid");
    warps = count;
  }
};

template <bool Backward, class Plain, class T>
CHARCNN_INLINE void copy(const Factor<T>& factor, unsigned number) {
  const Index row = number / factor.segments;
  const Index first = Index{number % factor.segments} * kSegment + lane();
  const int plain_left = row < factor.rows ? min(factor.columns - first, Index{kSegment}) : -1;
  const int padded_left = min(factor.pitch - first, Index{kSegment});
  Plain* plain = static_cast<Plain*>(factor.matrix) + row * factor.columns + first;
  Plain* extra = static_cast<Plain*>(factor.column);
  T* padded = factor.padded + row * factor.pitch + first;

  std::conditional_t<Backward, T, Plain> values[kPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if constexpr (Backward) {
      if (i * kLanes < padded_left) values[i] = padded[i * kLanes];
    } else {
      if (i * kLanes < plain_left) values[i] = plain[i * kLanes];
    }
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const bool is_extra = i * kLanes == plain_left;
    if constexpr (Backward) {
      if (i * kLanes < plain_left) plain[i * kLanes] = values[i];
      if (is_extra && extra) extra[row] = values[i];
    } else {
      if (is_extra) values[i] = extra ? extra[row] : Plain(float(factor.ones));
      if (i * kLanes < padded_left) padded[i * kLanes] = values[i];
    }
  }
}

template <bool Backward, class T>
__global__ void __launch_bounds__(kThreads) copy_factors(const __grid_constant__ Factor<T> input,
                                                         const __grid_constant__ Factor<T> weight) {
  const bool is_input = warp_in_grid() < input.warps;
  const Factor<T>& factor = is_input ? input : weight;
  const unsigned number = warp_in_grid() - (is_input ? 0 : input.warps);
  if (number >= factor.warps) return;
  factor.wide ? copy<Backward, float>(factor, number) : copy<Backward, T>(factor, number);
}

template <bool Backward>
void run(const Context& context, const Factors& op) {
  with_half_type(op.either(), [&](auto element) {
    using T = decltype(element);
    const Factor<T> input(op.input, Backward), weight(op.weight, Backward);
    launch(context, copy_factors<Backward, T>, ceil_div(Index{input.warps} + weight.warps, kWarps),
           input, weight);
  });
}

}  // namespace

void padding_forward(const Context& context, const Factors& op) { run<false>(context, op); }
void padding_backward(const Context& context, const Factors& op) { run<true>(context, op); }

}  // namespace charcnn
