// What the CUDA kernels have in common. Every grid is one-dimensional, every block has kThreads
// threads, and every offset into a tensor is an Index.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <climits>
#include <cmath>

#include "array.h"

// Stops the thread and, as in torch's kernels, all later work on the device.
#ifndef CHARCNN_ASSERT
#undef NDEBUG
#include <cassert>
#define CHARCNN_ASSERT(condition, message) assert((condition) && message)
#endif

namespace charcnn {
__device__ __forceinline__ float exp_of(float x) { return expf(x); }
__device__ __forceinline__ float tanh_of(float x) { return tanhf(x); }
}  // namespace charcnn

#include "arithmetic.h"

namespace charcnn {

constexpr int kLanes = 32, kWarps = 4, kThreads = kWarps * kLanes;
constexpr unsigned kAllLanes = 0xffffffff;

__host__ __device__ constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

CHARCNN_INLINE int lane() { return threadIdx.x % kLanes; }
CHARCNN_INLINE int warp() { return threadIdx.x / kLanes; }
CHARCNN_INLINE Index thread_in_grid() { return Index{blockIdx.x} * kThreads + threadIdx.x; }
CHARCNN_INLINE Index warp_in_grid() { return Index{blockIdx.x} * kWarps + warp(); }

// Every lane gets the result.
template <class T, class Combine>
CHARCNN_INLINE T warp_reduce(T value, Combine combine) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <class T>
CHARCNN_INLINE T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

template <class T>
CHARCNN_INLINE T warp_max(T value) {
  return warp_reduce(value, [](T a, T b) { return a < b ? b : a; });
}

// A whole block calls write(i, amount(0) + ... + amount(i - 1)) for each i below `count`, in the
// thread that evaluated amount(i). Every thread gets the total.
template <class Amount, class Write>
CHARCNN_INLINE Index running_sum(Index count, Amount amount, Write write) {
  __shared__ Index warp_totals[kWarps];
  Index total = 0;
  for (Index first = 0; first < count; first += kThreads) {
    const Index i = first + threadIdx.x, own = i < count ? amount(i) : 0;
    Index sum = own;
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const Index earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane() >= distance) sum += earlier;
    }
    if (lane() == kLanes - 1) warp_totals[warp()] = sum;
    __syncthreads();
    for (int w = 0; w < kWarps; ++w) {
      if (w == warp() && i < count) write(i, total + sum - own);
      total += warp_totals[w];
    }
    __syncthreads();
  }
  return total;
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

inline cudaStream_t stream_of(const Context& context) {
  return reinterpret_cast<cudaStream_t>(context.stream);
}

template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Index blocks,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  require(blocks <= INT_MAX, "the input is too large for one CUDA grid");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kThreads);
  config.stream = stream_of(context);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class T>
T* scratch(const Context& context, Index count) {
  const Workspace& workspace = context.workspace;
  return static_cast<T*>(workspace.take(workspace.allocator, count * sizeof(T)));
}

template <class T>
T* zero(const Context& context, T* data, Index count) {
  if (count > 0) check(cudaMemsetAsync(data, 0, count * sizeof(T), stream_of(context)));
  return data;
}

// Calls body(T{}) with the array's element type.
template <class Body>
void with_element_type(const Array& array, Body body) {
  if (array.dtype == DType::float32) return body(float{});
  if (array.dtype == DType::bfloat16) return body(__nv_bfloat16{});
  require(array.dtype == DType::float16, "the CUDA kernels take float32, bfloat16 or float16");
  body(__half{});
}

}  // namespace charcnn
