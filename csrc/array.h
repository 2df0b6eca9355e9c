// What every kernel receives: views of the caller's tensors, and where and how to run.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

namespace charcnn {

using Index = std::int64_t;

enum class DType { float32, float64, bfloat16, float16, int64, int32, int16 };
inline constexpr const char* kDTypeNames[] = {"float32", "float64", "bfloat16", "float16",
                                              "int64",   "int32",   "int16"};

constexpr bool is_half(DType dtype) { return dtype == DType::bfloat16 || dtype == DType::float16; }

enum class Activation { none, tanh, relu };

// A contiguous array that the caller owns and keeps alive. Arguments never overlap.
struct Array {
  static constexpr int kMaxRank = 3;

  void* data = nullptr;
  bool present = false;  // false for an optional argument that was left out
  DType dtype = DType::float32;
  int rank = 0;
  Index shape[kMaxRank] = {};

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  Index size() const {
    Index elements = 1;
    for (int axis = 0; axis < rank; ++axis) elements *= shape[axis];
    return elements;
  }
};

inline Array array_at(void* data, DType dtype, std::initializer_list<Index> shape) {
  Array array{data, true, dtype};
  for (const Index extent : shape) array.shape[array.rank++] = extent;
  return array;
}

// Scratch memory on the device, from the caller's allocator. It is aligned to 16 bytes, and stays
// valid for the work that this call puts on the stream.
struct Workspace {
  void* (*take)(void* allocator, Index bytes);
  void* allocator;
};

struct Context {
  int threads;            // CPU: torch's thread count
  bool bf16;              // CPU: float32 products may round their operands to bfloat16
  std::uintptr_t stream;  // CUDA: torch's current stream
  bool deterministic;     // CUDA: the bits must repeat (on the CPU they always do)
#ifdef CHARCNN_CUDA
  Workspace workspace;
#endif
};

// How one kernel calls another.
template <class Arguments>
void checked(void (*kernel)(const Context&, const Arguments&), const Context& context,
             const Arguments& arguments) {
  arguments.check();
  kernel(context, arguments);
}

inline std::string describe(DType dtype, const Index* shape, int rank) {
  std::string text = std::string(kDTypeNames[static_cast<int>(dtype)]) + " of shape (";
  for (int axis = 0; axis < rank; ++axis) text += (axis ? ", " : "") + std::to_string(shape[axis]);
  return text + ")";
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void expect(const Array& array, const char* name, DType dtype,
                   std::initializer_list<Index> shape) {
  const int rank = static_cast<int>(shape.size());
  if (array.present && array.dtype == dtype && array.rank == rank &&
      std::equal(shape.begin(), shape.end(), array.shape)) {
    return;
  }
  throw std::invalid_argument(
      std::string(name) + ": expected " + describe(dtype, shape.begin(), rank) + ", received " +
      (array.present ? describe(array.dtype, array.shape, array.rank) : "None"));
}

inline void expect_optional(const Array& array, const char* name, DType dtype,
                            std::initializer_list<Index> shape) {
  if (array.present) expect(array, name, dtype, shape);
}

// Beside float32 data, the CPU also reads weights, and the clusters' biases, in half precision.
inline void expect_weight(const Array& weight, const char* name, DType dtype,
                          std::initializer_list<Index> shape) {
#ifndef CHARCNN_CUDA
  if (dtype == DType::float32 && is_half(weight.dtype)) dtype = weight.dtype;
#endif
  expect(weight, name, dtype, shape);
}

inline void expect_in_range(Index value, const char* name, Index limit) {
  if (value >= 0 && value < limit) return;
  throw std::out_of_range(std::string(name) + " out of range: expected 0 to " +
                          std::to_string(limit - 1) + ", received " + std::to_string(value));
}

}  // namespace charcnn
