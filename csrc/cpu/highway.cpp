#include "highway.h"

#include "cpu/parallel.h"

namespace charcnn {
namespace {

// Calls body(unit, input, at, logits_at, count) for each vector of the layer; threads share rows.
template <class T, class Body>
void for_each_unit(const Context& context, const Highway& layer, Body body) {
  const Index dim = layer.dim();
  parallel(threads_for(context, layer.input.size()), [&](const Team& team) {
    const T *input = layer.input.as<T>(), *logits = layer.logits.as<T>();
    const Range rows = team.share(layer.rows());
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index i = 0; i < dim; i += kLanes<T>) {
        const Index at = row * dim + i, logits_at = at + row * dim, count = dim - i;
        const HighwayUnit<Vec<T>> unit(layer.activation, layer.carry,
                                       load(logits + logits_at, count),
                                       load(logits + logits_at + dim, count));
        body(unit, load(input + at, count), at, logits_at, count);
      }
    }
  });
}

}  // namespace

void highway_forward(const Context& context, const HighwayForward& op) {
  with_element_type(op.output, [&](auto zero) {
    using T = decltype(zero);
    T* output = op.output.as<T>();
    for_each_unit<T>(context, op.layer,
                     [=](const auto& unit, Vec<T> input, Index at, Index, Index count) {
                       store(output + at, unit.output(input), count);
                     });
  });
}

void highway_backward(const Context& context, const HighwayBackward& op) {
  with_element_type(op.grad_output, [&](auto zero) {
    using T = decltype(zero);
    const T* grad_output = op.grad_output.as<T>();
    T *grad_input = op.grad_input.as<T>(), *grad_hidden = op.grad_logits.as<T>();
    T* grad_gate = grad_hidden + op.layer.dim();
    for_each_unit<T>(context, op.layer,
                     [=](const auto& unit, Vec<T> input, Index at, Index logits_at, Index count) {
                       const Vec<T> grad = load(grad_output + at, count);
                       store(grad_input + at, unit.grad_input(grad), count);
                       store(grad_hidden + logits_at, unit.grad_hidden_logit(grad), count);
                       store(grad_gate + logits_at, unit.grad_gate_logit(input, grad), count);
                     });
  });
}

}  // namespace charcnn
