// A block takes one chunk of one tensor. The chunks' sums are added in order, so the bits repeat.
#include "sgd.h"

#include "cuda/device.cuh"

namespace charcnn {
namespace {

constexpr int kInFlight = 16, kChunk = 2 * kInFlight * kThreads;

// As many tensors as can travel as kernel parameters.
struct Tensors {
  static constexpr int kMost = 64;

  struct Entry {
    float *gradient, *parameter;
    Index size, first_chunk;
  };
  Entry entries[kMost];
  int count;
  Index chunks;

  // For each of this thread's elements, calls use(entry, i, load(entry, i)).
  template <class Load, class Use>
  CHARCNN_INLINE void for_each(Index chunk, Load load, Use use) const {
    int number = count - 1;
    while (entries[number].first_chunk > chunk) --number;
    const Entry entry = entries[number];
    const Index begin = (chunk - entry.first_chunk) * kChunk, end = min(begin + kChunk, entry.size);
    for (Index first = begin + threadIdx.x; first < end; first += kInFlight * kThreads) {
      float values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        values[i] = first + i * kThreads < end ? load(entry, first + i * kThreads) : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kThreads < end) use(entry, first + i * kThreads, values[i]);
      }
    }
  }
};

__global__ void __launch_bounds__(kThreads)
    sum_squares(const __grid_constant__ Tensors tensors, float* sums) {
  float sum = 0;
  tensors.for_each(
      blockIdx.x, [](const auto& entry, Index i) { return entry.gradient[i]; },
      [&](const auto&, Index, float value) { sum += value * value; });
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// One block.
__global__ void __launch_bounds__(kThreads) find_norm(const float* sums, Index count, float* norm) {
  float sum = 0;
#pragma unroll 16
  for (Index i = threadIdx.x; i < count; i += kThreads) sum += sums[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *norm = sqrtf(sum);
}

// From the last chunk to the first, since the last are still in the cache.
template <bool Steps>
__global__ void __launch_bounds__(kThreads)
    apply(const __grid_constant__ Tensors tensors, const float* norm, float max_norm, float epsilon,
          const float* rate) {
  const float ratio = max_norm / (*norm + epsilon), factor = ratio > 1 ? 1 : ratio;
  if (Steps ? !(*norm < INFINITY) : factor == 1) return;
  const float scale = Steps ? -*rate * factor : factor;
  tensors.for_each(
      tensors.chunks - 1 - blockIdx.x,
      [&](const auto& entry, Index i) {
        return (Steps ? entry.parameter[i] : 0) + scale * entry.gradient[i];
      },
      [](const auto& entry, Index i, float value) {
        (Steps ? entry.parameter : entry.gradient)[i] = value;
      });
}

}  // namespace

void clipped_step(const Context& context, const ClippedStep& op) {
  const bool steps = op.rate.present;
  std::vector<Tensors> groups;
  Index chunks = 0;
  for (std::size_t i = 0; i < op.gradients.size(); ++i) {
    if (i % Tensors::kMost == 0) groups.emplace_back();
    Tensors& group = groups.back();
    const Index size = op.gradients[i].size();
    group.entries[group.count++] = {op.gradients[i].as<float>(),
                                    steps ? op.parameters[i].as<float>() : nullptr, size,
                                    group.chunks};
    group.chunks += ceil_div(size, kChunk);
    chunks += ceil_div(size, kChunk);
  }
  float *sums = scratch<float>(context, chunks), *next = sums, *norm = op.norm.as<float>();
  for (const Tensors& group : groups) {
    launch(context, sum_squares, group.chunks, group, next);
    next += group.chunks;
  }
  launch(context, find_norm, 1, sums, chunks, norm);
  for (const Tensors& group : groups) {
    launch(context, steps ? apply<true> : apply<false>, group.chunks, group, norm,
           float(op.max_norm), float(op.epsilon), op.rate.as<float>());
  }
}

}  // namespace charcnn
