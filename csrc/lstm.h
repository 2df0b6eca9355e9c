// The recurrence of one LSTM layer, given its input's share of the gates. CPU only.
// Gates are in torch's order: input, forget, candidate, output.
#pragma once

#include "array.h"

namespace charcnn {

struct Lstm {
  Array weight;  // (4 * units, units)
  // (steps, batch, 5 * units): the gates and cells, in an order of the kernels' own. The forward
  // pass writes it if it is given, and the backward pass reads it.
  Array trace;

  Index units() const { return weight.shape[1]; }

  void check(DType dtype, Index steps, Index batch) const {
    expect_weight(weight, "weight_hh", dtype, {4 * units(), units()});
    expect_optional(trace, "trace", dtype, {steps, batch, 5 * units()});
  }
};

struct LstmForward {
  Lstm layer;
  Array input_gates;   // (rows, 4 * units), biases included
  Array index;         // int64 (steps, batch): each token's row of input_gates
  Array first_hidden;  // (batch, units)
  Array first_cell;    // (batch, units)
  Array output;        // (steps, batch, units)
  Array last_cell;     // (batch, units)

  Index steps() const { return output.shape[0]; }
  Index batch() const { return output.shape[1]; }

  void check() const {
    const DType dtype = output.dtype;
    layer.check(dtype, steps(), batch());
    expect(input_gates, "input_gates", dtype, {input_gates.shape[0], 4 * layer.units()});
    expect(index, "index", DType::int64, {steps(), batch()});
    expect(first_hidden, "hidden state", dtype, {batch(), layer.units()});
    expect(first_cell, "cell state", dtype, {batch(), layer.units()});
    expect(output, "output", dtype, {steps(), batch(), layer.units()});
    expect(last_cell, "last_cell", dtype, {batch(), layer.units()});
  }
};

struct LstmBackward {
  Lstm layer;
  Array grad_output;      // (steps, batch, units)
  Array grad_last_cell;   // optional (batch, units)
  Array grad_gates;       // (steps, batch, 4 * units), before the activations
  Array grad_first_cell;  // (batch, units)

  Index steps() const { return grad_output.shape[0]; }
  Index batch() const { return grad_output.shape[1]; }

  void check() const {
    const DType dtype = grad_output.dtype;
    layer.check(dtype, steps(), batch());
    require(layer.trace.present, "the backward pass needs the trace");
    expect(grad_output, "grad_output", dtype, {steps(), batch(), layer.units()});
    expect_optional(grad_last_cell, "grad_last_cell", dtype, {batch(), layer.units()});
    expect(grad_gates, "grad_gates", dtype, {steps(), batch(), 4 * layer.units()});
    expect(grad_first_cell, "grad_first_cell", dtype, {batch(), layer.units()});
  }
};

void lstm_forward(const Context&, const LstmForward&);
void lstm_backward(const Context&, const LstmBackward&);

}  // namespace charcnn
