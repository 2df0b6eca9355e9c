// The arithmetic that the CPU and CUDA kernels share. V is a scalar or a CPU vector; the including
// file declares exp_of(V) and tanh_of(V) first. Comparisons are written so that NaN passes through.
#pragma once

#include "array.h"

#ifdef __CUDACC__
#define CHARCNN_INLINE __device__ __forceinline__
#else
#define CHARCNN_INLINE inline __attribute__((always_inline))
#endif

namespace charcnn {

template <class V>
CHARCNN_INLINE V sigmoid(V x) {
  return 1 / (1 + exp_of(-x));
}

template <class V>
CHARCNN_INLINE V activate(Activation activation, V x) {
  if (activation == Activation::tanh) return tanh_of(x);
  if (activation == Activation::relu) return x < 0 ? V{} : x;
  return x;
}

// The gradient before the activation, from its output y.
template <class V>
CHARCNN_INLINE V activation_backward(Activation activation, V y, V grad) {
  if (activation == Activation::tanh) return grad * (1 - y * y);
  if (activation == Activation::relu) return y <= 0 ? V{} : grad;
  return grad;
}

// Whether a later window replaces the best so far. As in torch.max, the first of a tie or the
// first NaN stays.
template <class V>
CHARCNN_INLINE auto beats(V later, V best) {
  return (best == best) & !(later <= best);
}

// A highway unit. A carry gate is a transform gate with its logit negated.
template <class V>
struct HighwayUnit {
  Activation activation;
  bool carry;
  V hidden, transform;

  CHARCNN_INLINE HighwayUnit(Activation activation, bool carry, V hidden_logit, V gate_logit)
      : activation(activation),
        carry(carry),
        hidden(activate(activation, hidden_logit)),
        transform(sigmoid(carry ? -gate_logit : gate_logit)) {}

  CHARCNN_INLINE V output(V input) const { return transform * hidden + (1 - transform) * input; }
  CHARCNN_INLINE V grad_input(V grad) const { return grad * (1 - transform); }
  CHARCNN_INLINE V grad_hidden_logit(V grad) const {
    return activation_backward(activation, hidden, grad * transform);
  }
  CHARCNN_INLINE V grad_gate_logit(V input, V grad) const {
    return grad * (carry ? input - hidden : hidden - input) * transform * (1 - transform);
  }
};

// An LSTM cell after its gates' activations. Gates and fields are numbered in this order.
template <class V>
struct LstmCell {
  V in, forget, candidate, out, previous;

  template <class Logit>
  CHARCNN_INLINE static LstmCell from(Logit logit, V previous) {
    return {sigmoid(logit(0)), sigmoid(logit(1)), tanh_of(logit(2)), sigmoid(logit(3)), previous};
  }

  template <class Field>
  CHARCNN_INLINE static LstmCell read(Field field) {
    return {field(0), field(1), field(2), field(3), field(4)};
  }

  template <class Write>
  CHARCNN_INLINE void write(Write field) const {
    field(0, in), field(1, forget), field(2, candidate), field(3, out), field(4, previous);
  }

  CHARCNN_INLINE V value() const { return forget * previous + in * candidate; }
  CHARCNN_INLINE V hidden() const { return out * tanh_of(value()); }

  // Calls write(gate, its logit's gradient), and returns the previous value's gradient.
  template <class Write>
  CHARCNN_INLINE V backward(V grad_hidden, V grad_value, Write write) const {
    const V squashed = tanh_of(value());
    const V grad = grad_value + grad_hidden * out * (1 - squashed * squashed);
    write(0, grad * candidate * in * (1 - in));
    write(1, grad * previous * forget * (1 - forget));
    write(2, grad * in * (1 - candidate * candidate));
    write(3, grad_hidden * squashed * out * (1 - out));
    return grad * forget;
  }
};

}  // namespace charcnn
