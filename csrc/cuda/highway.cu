// A warp takes 128 columns of one row. Each thread issues all its loads before any arithmetic,
// which keeps memory busy without asking rows of 525 to be aligned.
#include "highway.h"

#include "cuda/device.cuh"
#include "cuda/machine.h"

namespace charcnn {
namespace {

constexpr int kPerThread = 4, kSegment = kPerThread * kLanes;

// The forward pass leaves the gradients null, and the backward pass the output.
template <class T>
struct Layer {
  Index rows, dim;
  Activation activation;
  bool carry;
  const T *input, *logits, *grad_output;
  T *output, *grad_input, *grad_logits;
};

template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads) gate(const Layer<T> layer) {
  const Index dim = layer.dim, segments = ceil_div(dim, kSegment), row = warp_in_grid() / segments;
  if (row >= layer.rows) return;
  const Index first = (warp_in_grid() - row * segments) * kSegment + lane();
  const Index at = row * dim + first, hidden_at = at + row * dim, gate_at = hidden_at + dim;

  T inputs[kPerThread] = {}, hiddens[kPerThread] = {}, gates[kPerThread] = {};
  [[maybe_unused]] T grads[kPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (first + i * kLanes >= dim) continue;
    inputs[i] = layer.input[at + i * kLanes];
    hiddens[i] = layer.logits[hidden_at + i * kLanes];
    gates[i] = layer.logits[gate_at + i * kLanes];
    if constexpr (Backward) grads[i] = layer.grad_output[at + i * kLanes];
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (first + i * kLanes >= dim) continue;
    const HighwayUnit<float> unit(layer.activation, layer.carry, hiddens[i], gates[i]);
    if constexpr (Backward) {
      layer.grad_input[at + i * kLanes] = unit.grad_input(grads[i]);
      layer.grad_logits[hidden_at + i * kLanes] = unit.grad_hidden_logit(grads[i]);
      layer.grad_logits[gate_at + i * kLanes] = unit.grad_gate_logit(inputs[i], grads[i]);
    } else {
      layer.output[at + i * kLanes] = unit.output(inputs[i]);
    }
  }
}

template <bool Backward>
void run(const Context& context, const HighwayBackward& op, const Array& output) {
  const Highway& layer = op.layer;
  with_element_type(layer.input, [&](auto element) {
    using T = decltype(element);
    launch(context, gate<T, Backward>,
           ceil_div(layer.rows() * ceil_div(layer.dim(), kSegment), kWarps),
           Layer<T>{layer.rows(), layer.dim(), layer.activation, layer.carry, layer.input.as<T>(),
                    layer.logits.as<T>(), op.grad_output.as<T>(), output.as<T>(),
                    op.grad_input.as<T>(), op.grad_logits.as<T>()});
  });
}

}  // namespace

void highway_forward(const Context& context, const HighwayForward& op) {
  run<false>(context, {op.layer}, op.output);
}

void highway_backward(const Context& context, const HighwayBackward& op) {
  run<true>(context, op, {});
}

// All the kernels are built for the same cards, so any one of them can answer.
std::string obstacle() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, gate<float, false>);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace charcnn
