#include "dropout.h"

#include "cpu/parallel.h"

namespace charcnn {
namespace {

// MurmurHash3's finaliser.
inline std::uint32_t mix(std::uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

}  // namespace

void dropout_mask(const Context& context, const DropoutMask& op) {
  const std::uint64_t seed = *op.seed.as<Index>();
  const std::uint32_t threshold = op.rate * 0x1p32;
  with_element_type(op.mask, [&](auto zero) {
    using T = decltype(zero);
    parallel(threads_for(context, op.mask.size() / 4), [&](const Team& team) {
      const Range mine = team.share(op.mask.size(), kLanes<T>);
      const T kept = 1 / (1 - op.rate);
      const std::uint32_t low = seed, high = seed >> 32, limit = threshold;
      T* mask = op.mask.as<T>();
      for (Index i = mine.begin; i < mine.end; ++i) {
        mask[i] = mix(mix(std::uint32_t(i) + low) ^ high) >= limit ? kept : 0;
      }
    });
  });
}

}  // namespace charcnn
