#pragma once

#include <cmath>
#include <cstdint>

// Rounds to the nearest, and ties to even. Older compilers have no _Float16.
struct __half {
  std::uint16_t bits;

  __half() = default;
  __half(float value) {
    const float size = std::fabs(value);
    const int exponent = std::ilogb(std::fmin(std::fmax(size, 0x1p-14f), 0x1p15f));
    const int steps = std::rint(std::ldexp(std::fmin(size, 0x1p16f), 10 - exponent));
    bits = value != value ? 0x7fff : std::signbit(value) << 15 | (((exponent + 14) << 10) + steps);
  }
  operator float() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size =
        std::ldexp(float(fraction + (exponent ? 1024 : 0)), (exponent ? exponent : 1) - 25);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
  }
};
