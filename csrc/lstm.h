// The recurrence of one LSTM layer, given its input's share of the gates. CPU only.
// Gates are in torch's order: input, forget, candidate, output.
#pragma once

#include "array.h"

namespace charcnn {

struct Lstm {
  Array weight;      // (4 * units, units)
  Array first_cell;  // (batch, units)
  Array cells;       // (steps, batch, units), written by the forward pass and read by the backward
  Array gates;       // (steps, batch, 4 * units), activated; likewise, but optional going forward

  Index steps() const { return cells.shape[0]; }
  Index batch() const { return cells.shape[1]; }
  Index units() const { return weight.shape[1]; }

  void check() const {
    expect(weight, "weight_hh", weight.dtype, {4 * units(), units()});
    expect(first_cell, "cell state", weight.dtype, {batch(), units()});
    expect(cells, "cells", weight.dtype, {steps(), batch(), units()});
    expect_optional(gates, "gates", weight.dtype, {steps(), batch(), 4 * units()});
  }
};

struct LstmForward {
  Lstm layer;
  Array input_gates;   // (rows, 4 * units), biases included
  Array index;         // int64 (steps, batch): each token's row of input_gates
  Array first_hidden;  // (batch, units)
  Array output;        // (steps, batch, units)

  void check() const {
    layer.check();
    const DType dtype = layer.weight.dtype;
    expect(input_gates, "input_gates", dtype, {input_gates.shape[0], 4 * layer.units()});
    expect(index, "index", DType::int64, {layer.steps(), layer.batch()});
    expect(first_hidden, "hidden state", dtype, {layer.batch(), layer.units()});
    expect(output, "output", dtype, {layer.steps(), layer.batch(), layer.units()});
  }
};

struct LstmBackward {
  Lstm layer;
  Array grad_output;  // (steps, batch, units)
  Array grad_cell;    // (batch, units): comes in for the last cell, goes out for the first
  Array grad_gates;   // (steps, batch, 4 * units), before the activations

  void check() const {
    layer.check();
    require(layer.gates.present, "the backward pass needs the gates");
    const DType dtype = layer.weight.dtype;
    expect(grad_output, "grad_output", dtype, {layer.steps(), layer.batch(), layer.units()});
    expect(grad_cell, "grad_cell", dtype, {layer.batch(), layer.units()});
    expect(grad_gates, "grad_gates", dtype, {layer.steps(), layer.batch(), 4 * layer.units()});
  }
};

void lstm_forward(const Context&, const LstmForward&);
void lstm_backward(const Context&, const LstmBackward&);

}  // namespace charcnn
