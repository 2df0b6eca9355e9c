// The vector type that every CPU kernel is written over. The compiler flags choose its width.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "array.h"

namespace charcnn {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorRegisters = 16;
#endif

// Without them, a part of a vector goes through memory, which takes as long as dozens of loads.
inline constexpr bool kHasMaskedLoads = kVectorBytes == 64;

template <class T>
inline constexpr Index kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;

// The integer type as wide as T: comparisons of Vec<T> give vectors of it.
template <class T>
using IntLike = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class T>
inline Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
inline Vec<T> load(const T* from) {
  Vec<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T>
inline void store(T* to, Vec<T> vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// The first `count` lanes, with zeros after. A count above the vector's width means all of them.
template <class T>
inline Vec<T> load(const T* from, Index count) {
  if (count >= kLanes<T>) return load(from);
#ifdef __AVX512F__
  return Vec<T>(_mm512_maskz_loadu_epi32((1u << count * sizeof(T) / 4) - 1, from));
#else
  T lanes[kLanes<T>] = {};
  std::memcpy(lanes, from, count * sizeof(T));
  return load(lanes);
#endif
}

template <class T>
inline void store(T* to, Vec<T> vector, Index count) {
  if (count >= kLanes<T>) return store(to, vector);
#ifdef __AVX512F__
  _mm512_mask_storeu_epi32(to, (1u << count * sizeof(T) / 4) - 1, __m512i(vector));
#else
  std::memcpy(to, &vector, count * sizeof(T));
#endif
}

// Alternates the lanes of the lower (Half = 0) or upper halves of two vectors, or of each group of
// lanes in them.
template <int Half, class T, int Group, std::size_t... I>
inline Vec<T> zip(Vec<T> a, Vec<T> b, std::index_sequence<I...>) {
  constexpr auto source = [](int i) {
    return i / Group * Group + Half * Group / 2 + i % Group / 2 + i % 2 * int(kLanes<T>);
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(I)...);
#else
  return __builtin_shuffle(a, b, Vec<IntLike<T>>{source(I)...});
#endif
}

template <int Half, class T, int Group = kLanes<T>>
inline Vec<T> zip(Vec<T> a, Vec<T> b) {
  return zip<Half, T, Group>(a, b, std::make_index_sequence<kLanes<T>>{});
}

template <class T, class Combine>
inline T reduce(Vec<T> vector, Combine combine) {
#pragma GCC unroll 4
  for (int width = kLanes<T>; width > 1; width /= 2) {
    vector = combine(zip<0, T>(vector, vector), zip<1, T>(vector, vector));
  }
  return vector[0];
}

template <class T>
inline T sum_lanes(Vec<T> vector) {
  return reduce<T>(vector, [](Vec<T> a, Vec<T> b) { return a + b; });
}

template <class T>
inline __attribute__((always_inline)) void transpose(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int half = kLanes<T> / 2;
#pragma GCC unroll 4
  for (int width = kLanes<T>; width > 1; width /= 2) {
    Vec<T> zipped[kLanes<T>];
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      zipped[2 * i] = zip<0, T>(rows[i], rows[i + half]);
      zipped[2 * i + 1] = zip<1, T>(rows[i], rows[i + half]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * half; ++i) rows[i] = zipped[i];
  }
}

// to[i] += scale * from[i]
template <class T>
inline void add_scaled_to(T* to, const T* from, Index count, T scale = 1) {
  for (Index i = 0; i < count; ++i) to[i] += scale * from[i];
}

// Lane by lane; b where either is NaN.
template <class V>
inline V larger(V a, V b) {
#ifdef __AVX2__
  asm("" : "+v"(a));  // or GCC turns the one instruction into two, when a is a constant
#endif
  return a > b ? a : b;
}

template <class V>
inline V smaller(V a, V b) {
#ifdef __AVX2__
  asm("" : "+v"(a));
#endif
  return a < b ? a : b;
}

// exp(x) = power * (1 + fraction), where power is 2^n and fraction is a Taylor series on
// |x - n ln 2| <= ln 2 / 2. Below -87.7 the power is 0, and above 88.4 it is infinite.
struct SplitExp {
  Vec<float> power, fraction;

  explicit SplitExp(Vec<float> x) {
    x = smaller(splat(89.0f), larger(splat(-88.0f), x));
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it with its bias in the low bits.
    constexpr float kRounder = 12582912.0f + 127;
    const Vec<float> rounded = x * 1.44269504f + kRounder;
    const Vec<float> n = rounded - kRounder;
    const Vec<float> r = x - n * 0.693359375f + n * 2.12194440e-4f;
    // In pairs of terms, since a long chain of dependent steps would leave the processor waiting.
    const Vec<float> r2 = r * r, low = r * (1.0f / 6) + 0.5f;
    const Vec<float> middle = r * (1.0f / 120) + 1.0f / 24, high = r * (1.0f / 5040) + 1.0f / 720;
    fraction = ((high * r2 + middle) * r2 + low) * r2 + r;
    power = Vec<float>(Vec<std::uint32_t>(rounded) << 23);
  }
};

inline Vec<float> exp_of(Vec<float> x) {
  const SplitExp e(x);
  return e.power * (1 + e.fraction);
}

// Through exp(2x) - 1, which keeps its relative precision near 0.
inline Vec<float> tanh_of(Vec<float> x) {
  const SplitExp e(smaller(splat(20.0f), 2 * x));
  const Vec<float> minus_one = e.power * e.fraction + (e.power - 1);
  return minus_one / (minus_one + 2);
}

// float64 is for checking, so it takes the C library's functions.
inline Vec<double> exp_of(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::exp(x[i]);
  return x;
}

inline Vec<double> tanh_of(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::tanh(x[i]);
  return x;
}

// Calls body(T{}) with the element type of a floating-point array.
template <class Body>
inline auto with_element_type(const Array& array, Body body) {
  if (array.dtype == DType::float64) return body(double{});
  require(array.dtype == DType::float32, "the CPU kernels take float32 or float64");
  return body(float{});
}

}  // namespace charcnn

#include "arithmetic.h"
