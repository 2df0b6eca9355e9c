// What follows the matrix product in a highway layer: activation, gate and mixing, in one pass.
#pragma once

#include "array.h"

namespace charcnn {

struct Highway {
  Array input;   // (rows, dim)
  Array logits;  // (rows, 2 * dim): the layer's affine map of the input, hidden half first
  Activation activation;
  bool carry;  // the gate weighs the input, not the hidden half

  Index rows() const { return input.shape[0]; }
  Index dim() const { return input.shape[1]; }

  void check() const {
    expect(input, "input", input.dtype, {rows(), dim()});
    expect(logits, "logits", input.dtype, {rows(), 2 * dim()});
  }
};

struct HighwayForward {
  Highway layer;
  Array output;

  void check() const {
    layer.check();
    expect(output, "output", layer.input.dtype, {layer.rows(), layer.dim()});
  }
};

struct HighwayBackward {
  Highway layer;
  Array grad_output;
  Array grad_input;  // only the part that bypasses the product
  Array grad_logits;

  void check() const {
    layer.check();
    expect(grad_output, "grad_output", layer.input.dtype, {layer.rows(), layer.dim()});
    expect(grad_input, "grad_input", layer.input.dtype, {layer.rows(), layer.dim()});
    expect(grad_logits, "grad_logits", layer.input.dtype, {layer.rows(), 2 * layer.dim()});
  }
};

void highway_forward(const Context&, const HighwayForward&);
void highway_backward(const Context&, const HighwayBackward&);

}  // namespace charcnn
