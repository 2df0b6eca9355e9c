// A block takes one token's logits, 16 bytes to a thread at a time.
#include "cross_entropy.h"

#include <cfloat>

#include "cuda/device.cuh"

namespace charcnn {
namespace {

constexpr int kPack = CrossEntropy::kAlignment, kInFlight = 4;

template <class T>
struct alignas(16) Pack {
  T values[kPack];
};

template <class T>
struct Rows {
  const Pack<T>* logits;
  const Index* targets;
  float* log_sums;
  int packs, classes;

  explicit Rows(const CrossEntropy& loss)
      : logits(loss.logits.as<Pack<T>>()),
        targets(loss.targets.as<Index>()),
        log_sums(loss.log_sums.as<float>()),
        packs(loss.pitch() / kPack),
        classes(loss.classes) {
    require(loss.pitch() < INT_MAX / 2, "too many classes");
  }

  CHARCNN_INLINE Index start() const { return Index{blockIdx.x} * packs; }

  // Calls body(pack, its logits) for this thread's packs. Padding reads as minus infinity.
  template <class Body>
  CHARCNN_INLINE void for_each(Body body) const {
    for (int first = threadIdx.x; first < packs; first += kInFlight * kThreads) {
      Pack<T> loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        loaded[i] = logits[start() + min(first + i * kThreads, packs - 1)];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int pack = first + i * kThreads;
        float wide[kPack];
#pragma unroll
        for (int j = 0; j < kPack; ++j) {
          wide[j] = pack * kPack + j < classes ? float(loaded[i].values[j]) : -INFINITY;
        }
        if (pack < packs) body(pack, wide);
      }
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) find_log_probs(const Rows<T> rows, float* log_probs) {
  float peak = -FLT_MAX, sum = 0;
  rows.for_each([&](int, const float (&logits)[kPack]) {
    const float before = peak;
#pragma unroll
    for (int j = 0; j < kPack; ++j) peak = fmaxf(peak, logits[j]);
    sum *= expf(before - peak);
#pragma unroll
    for (int j = 0; j < kPack; ++j) sum += expf(logits[j] - peak);
  });
  const float highest = block_reduce(peak, [](float a, float b) { return fmaxf(a, b); });
  const float log_sum = highest + logf(block_sum(sum * expf(peak - highest)));
  if (threadIdx.x > 0) return;
  const Index target = rows.targets[blockIdx.x];
  CHARCNN_ASSERT(target >= -1 && target < rows.classes, "target out of range");
  const T* logits = reinterpret_cast<const T*>(rows.logits + rows.start());
  rows.log_sums[blockIdx.x] = log_sum;
  log_probs[blockIdx.x] = target < 0 ? 0 : float(logits[target]) - log_sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    find_gradients(const Rows<T> rows, const float* grad_log_probs, Pack<T>* grad_logits) {
  const int target = rows.targets[blockIdx.x];
  const float grad = target < 0 ? 0 : grad_log_probs[blockIdx.x];
  const float log_sum = rows.log_sums[blockIdx.x];
  rows.for_each([&](int pack, const float (&logits)[kPack]) {
    Pack<T> grads;
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      grads.values[j] = grad * ((pack * kPack + j == target) - expf(logits[j] - log_sum));
    }
    grad_logits[rows.start() + pack] = grads;
  });
}

}  // namespace

void cross_entropy_forward(const Context& context, const CrossEntropyForward& op) {
  with_half_type(op.loss.logits, [&](auto element) {
    using T = decltype(element);
    launch(context, find_log_probs<T>, op.loss.tokens(), Rows<T>(op.loss),
           op.log_probs.as<float>());
  });
}

void cross_entropy_backward(const Context& context, const CrossEntropyBackward& op) {
  with_half_type(op.loss.logits, [&](auto element) {
    using T = decltype(element);
    launch(context, find_gradients<T>, op.loss.tokens(), Rows<T>(op.loss),
           op.grad_log_probs.as<float>(), op.grad_logits.as<Pack<T>>());
  });
}

}  // namespace charcnn
