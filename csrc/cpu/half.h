// Half-precision weights are read where they lie, and widened to float32 in registers.
#pragma once

#include "cpu/vec.h"

namespace charcnn {

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

using Halves = VectorOf<std::uint16_t, kLanes<float>>::type;

inline Vec<std::uint32_t> extend(Halves bits) {
#if defined(__AVX512F__)  // GCC would take each half of the vector separately
  return Vec<std::uint32_t>(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits)));
#elif defined(__AVX2__)
  return Vec<std::uint32_t>(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, Vec<std::uint32_t>);
#endif
}

inline Vec<float> widen(BFloat16, Halves bits) { return Vec<float>(extend(bits) << 16); }

inline Vec<float> widen(Float16, Halves bits) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(bits));
#else
  using Words = Vec<std::uint32_t>;
  constexpr std::uint32_t kBias = (127 - 15) << 23;
  const Words half = extend(bits);
  const auto size = Vec<std::int32_t>(half & 0x7fff);
  const Words is_tiny = Words(size < 0x400), is_infinite_or_nan = Words(size >= 0x7c00);
  const Words normal = Words(size << 13) + kBias + (kBias & is_infinite_or_nan);
  const Words tiny = Words(__builtin_convertvector(size, Vec<float>) * 0x1p-24f);
  return Vec<float>((half & 0x8000) << 16 | (tiny & is_tiny) | (normal & ~is_tiny));
#endif
}

// As `load`, from elements that are T or of half precision.
template <class T, class Stored>
inline Vec<T> load_as(const Stored* from, Index count) {
  if constexpr (std::is_same_v<Stored, T>) {
    return load(from, count);
  } else {
    Halves bits{};
    if (count >= kLanes<T>) {
      std::memcpy(&bits, from, sizeof bits);
    } else {
#ifdef __AVX512F__
      bits = Halves(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
#else
      std::memcpy(&bits, from, count * sizeof(Stored));
#endif
    }
    return widen(Stored{}, bits);
  }
}

}  // namespace charcnn
