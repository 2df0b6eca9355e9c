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

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
enum cudaDeviceAttr { cudaDevAttrCooperativeLaunch, cudaDevAttrMultiProcessorCount };
struct cudaLaunchAttribute {
  int id;
  struct {
    int cooperative;
  } val;
};
constexpr int cudaLaunchAttributeCooperative = 2;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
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

inline void __syncwarp(int line = __builtin_LINE()) { shim::ballot(~0u, true, line); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int line = __builtin_LINE()) {
  return shim::shuffle(mask, value, source, line);
}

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

inline int atomicCAS(int* address, int expected, int value) {
  const int before = *address;
  if (before == expected) *address = value;
  return before;
}

template <class T>
T __ldg(const T* address) {
  if (reinterpret_cast<std::uintptr_t>(address) % sizeof(T)) shim::fail("misaligned address");
  return *address;
}

// Nothing runs beside this thread, so what has not been written by now never will be.
inline uint4 wait_for_other_threads(const unsigned* address, unsigned unwritten) {
  if (std::count(address, address + 4, unwritten)) shim::fail("race in global memory");
  return __ldg(reinterpret_cast<const uint4*>(address));
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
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

// Blocks run one after another, like on a device that cannot launch them together.
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = 0, cudaSuccess;
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, std::size_t) {
  return *blocks = 1, cudaSuccess;
}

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
