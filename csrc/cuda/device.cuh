// What the CUDA kernels have in common. Every grid is one-dimensional, a block has kThreads threads
// unless its launch says otherwise, and every offset into a tensor is an Index.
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

// Every thread of the block gets the result.
template <class Combine>
CHARCNN_INLINE float block_reduce(float value, Combine combine) {
  __shared__ float of_warps[kWarps];  // one for each type of `combine`: do not call this twice
  value = warp_reduce(value, combine);
  if (lane() == 0) of_warps[warp()] = value;
  __syncthreads();
  value = of_warps[0];
  for (int w = 1; w < kWarps; ++w) value = combine(value, of_warps[w]);
  return value;
}

CHARCNN_INLINE float block_sum(float value) {
  return block_reduce(value, [](float a, float b) { return a + b; });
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

struct Grid {
  Index blocks;
  int threads;
  bool together;  // all the blocks must be on the chip at once

  Grid(Index blocks, int threads = kThreads, bool together = false)
      : blocks(blocks), threads(threads), together(together) {}
};

// How many blocks of a kernel can be launched together.
template <class Kernel>
Index resident_blocks(Kernel kernel, int threads) {
  int device, can, multiprocessors, each;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&can, cudaDevAttrCooperativeLaunch, device));
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, 0));
  return can ? multiprocessors * each : 0;
}

template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT_MAX, "the input is too large for one CUDA grid");
  cudaLaunchAttribute together{};
  together.id = cudaLaunchAttributeCooperative;
  together.val.cooperative = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.threads);
  config.stream = stream_of(context);
  config.attrs = &together;
  config.numAttrs = grid.together;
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

// These call body(T{}) with the array's element type.
template <class Body>
void with_half_type(const Array& array, Body body) {
  if (array.dtype == DType::bfloat16) return body(__nv_bfloat16{});
  require(array.dtype == DType::float16, "no CUDA kernel takes this dtype");
  body(__half{});
}

template <class Body>
void with_element_type(const Array& array, Body body) {
  array.dtype == DType::float32 ? body(float{}) : with_half_type(array, body);
}

}  // namespace charcnn
