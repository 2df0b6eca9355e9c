// As much of CUDA as the kernels use, for a host compiler. See machine.cpp.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <type_traits>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx;

struct alignas(16) float4 {
  float x, y, z, w;
};

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace shim {

cudaError_t run(const cudaLaunchConfig_t&, void (*thread)(void*), void* closure,
                std::size_t parameter_bytes);
void barrier(const char* file, int line);
// These two wait for the whole warp.
std::uint64_t exchange(unsigned mask, std::uint64_t value, int source_lane, int line);
unsigned ballot(unsigned mask, bool vote, int line);
[[noreturn]] void fail(const char* message);

template <class T>
T shuffle(unsigned mask, T value, int source, int line) {
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  return __builtin_bit_cast(T, Bits(exchange(mask, __builtin_bit_cast(Bits, value), source, line)));
}

}  // namespace shim

#define CHARCNN_ASSERT(condition, message) \
  ((condition) ? void() : shim::fail("device-side assert triggered: " message))
#define __syncthreads() shim::barrier(__FILE__, __LINE__)

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return shim::shuffle(mask, value, (threadIdx.x % 32) ^ distance, line);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  const int lane = threadIdx.x % 32;
  return shim::shuffle(mask, value, lane < distance ? lane : lane - distance, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return shim::ballot(mask, vote, line);
}

// Threads take turns only at barriers and shuffles, so every update is atomic.
template <class T>
T atomicAdd(T* address, T value) {
  const T before = *address;
  *address = before + value;
  return before;
}

template <class T>
T __ldg(const T* address) {
  if (reinterpret_cast<std::uintptr_t>(address) % sizeof(T)) shim::fail("misaligned address");
  return *address;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

// By value, so that the operands stay in registers.
template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaMemsetAsync(void* data, int byte, std::size_t bytes, cudaStream_t);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  auto call = [kernel, parameters = std::tuple<Parameters...>(arguments...)] {
    std::apply(kernel, parameters);
  };
  return shim::run(
      *config, [](void* closure) { (*static_cast<decltype(call)*>(closure))(); }, &call,
      sizeof call);
}
