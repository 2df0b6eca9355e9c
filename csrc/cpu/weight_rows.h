// Runs of a weight's rows as T. Half-precision rows are widened as they are asked for, so an op
// that reads a few clusters does not pay for all of them.
#pragma once

#include "cpu/parallel.h"

namespace charcnn {

template <class T>
class WeightRows {
 public:
  WeightRows(const Array& weight, Index most_rows, int threads)
      : weight_(weight), widened_(weight.is_half() ? most_rows * weight.shape[1] : 0, threads) {}

  // Valid until this thread's next call.
  const T* read(Range rows, int thread) const {
    const Index start = rows.begin * weight_.shape[1], count = rows.size() * weight_.shape[1];
    if (!weight_.is_half()) return weight_.as<T>() + start;
    const std::uint16_t* from = weight_.as<std::uint16_t>() + start;
    T* to = widened_.part(thread);
    if (weight_.dtype == DType::bfloat16) {
      for (Index i = 0; i < count; ++i) to[i] = as<float>(std::uint32_t(from[i]) << 16);
    } else {
      for (Index i = 0; i < count; ++i) to[i] = from_float16(from[i]);
    }
    return to;
  }

 private:
  template <class To, class From>
  static To as(From bits) {
    To value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  // With masks, which vectorise; not every compiler has a type for it.
  static float from_float16(std::uint32_t half) {
    constexpr std::uint32_t kBias = (127 - 15) << 23;
    const std::int32_t size = half & 0x7fff;
    const std::uint32_t is_tiny = -(size < 0x400), is_infinite_or_nan = -(size >= 0x7c00);
    const std::uint32_t normal = (size << 13) + kBias + (kBias & is_infinite_or_nan);
    const auto tiny = as<std::uint32_t>(size * 0x1p-24f);
    return as<float>((half & 0x8000) << 16 | (tiny & is_tiny) | (normal & ~is_tiny));
  }

  const Array& weight_;
  const Scratch<T> widened_;
};

}  // namespace charcnn
