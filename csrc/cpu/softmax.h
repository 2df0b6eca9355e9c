// The row operations that both softmaxes share.
#pragma once

#include <limits>

#include "cpu/vec.h"

namespace charcnn {

// log(sum(exp(logits))) = peak + log(sum). A NaN logit makes the sum NaN.
template <class T>
struct Normaliser {
  T peak, sum;
};

// Writes exp(logit - peak) to `to`, which may be `logits`.
template <class T>
Normaliser<T> exponentiate(T* to, const T* logits, Index count) {
  constexpr T lowest = std::numeric_limits<T>::lowest();
  const Index whole = count / kLanes<T> * kLanes<T>;
  Vec<T> rest = splat(-std::numeric_limits<T>::infinity());
  for (Index i = whole; i < count; ++i) rest[i - whole] = logits[i];

  // A finite start, so that a run of logits that are all -inf sums to 0.
  Vec<T> peaks = larger(rest, splat(lowest));
  for (Index i = 0; i < whole; i += kLanes<T>) peaks = larger(load(logits + i), peaks);
  const T peak = reduce<T>(peaks, larger<Vec<T>>);

  Vec<T> sums{};
  if (whole < count) store(to + whole, sums = exp_of(rest - peak), count - whole);
  for (Index i = 0; i < whole; i += kLanes<T>) {
    const Vec<T> value = exp_of(load(logits + i) - peak);
    store(to + i, value);
    sums += value;
  }
  return {peak, sum_lanes<T>(sums)};
}

template <class T>
void scale_row(T* to, const T* from, Index count, T scale) {
  for (Index i = 0; i < count; i += kLanes<T>) {
    store(to + i, load(from + i, count - i) * scale, count - i);
  }
}

}  // namespace charcnn
