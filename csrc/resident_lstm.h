// The recurrence of lstm.h in mixed precision, with the weight kept in registers for all the steps.
// CUDA only. The product takes bfloat16 operands; its sums, the cells and the output are float32.
#pragma once

#include "array.h"

namespace charcnn {

struct ResidentLstm {
  static constexpr Index kUnitsInTile = 16, kMaxUnits = 1024;

  Array weight;  // (4 * units, units)
  Array trace;   // (steps, batch, 5 * units); optional going forward

  Index units() const { return weight.shape[1]; }
  Index tiles() const { return (units() + kUnitsInTile - 1) / kUnitsInTile; }

  void check(Index steps, Index batch) const {
    expect(weight, "weight_hh", DType::float32, {4 * units(), units()});
    expect_in_range(units(), "units", kMaxUnits + 1);
    expect_optional(trace, "trace", DType::float32, {steps, batch, 5 * units()});
  }
};

struct ResidentLstmForward {
  ResidentLstm layer;
  Array input_gates;   // bfloat16 (steps, batch, 4 * units), biases included
  Array first_hidden;  // (batch, units)
  Array first_cell;    // (batch, units)
  Array output;        // (steps, batch, units)
  Array last_cell;     // (batch, units)
  // bfloat16 (steps + 1, batch, the units in whole tiles): the first hidden state, then the output.
  Array hiddens;

  Index steps() const { return output.shape[0]; }
  Index batch() const { return output.shape[1]; }

  void check() const {
    layer.check(steps(), batch());
    const Index units = layer.units();
    expect(input_gates, "input_gates", DType::bfloat16, {steps(), batch(), 4 * units});
    expect(first_hidden, "hidden state", DType::float32, {batch(), units});
    expect(first_cell, "cell state", DType::float32, {batch(), units});
    expect(output, "output", DType::float32, {steps(), batch(), units});
    expect(last_cell, "last_cell", DType::float32, {batch(), units});
    expect(hiddens, "hiddens", DType::bfloat16,
           {steps() + 1, batch(), layer.tiles() * layer.kUnitsInTile});
  }
};

struct ResidentLstmBackward {
  ResidentLstm layer;
  Array grad_output;      // (steps, batch, units)
  Array grad_last_cell;   // optional (batch, units)
  Array grad_gates;       // bfloat16 (steps, batch, 4 * units), before the activations
  Array grad_first_cell;  // (batch, units)

  Index steps() const { return grad_output.shape[0]; }
  Index batch() const { return grad_output.shape[1]; }

  void check() const {
    layer.check(steps(), batch());
    require(layer.trace.present && steps() > 0, "the backward pass needs the trace of a step");
    const Index units = layer.units();
    expect(grad_output, "grad_output", DType::float32, {steps(), batch(), units});
    expect_optional(grad_last_cell, "grad_last_cell", DType::float32, {batch(), units});
    expect(grad_gates, "grad_gates", DType::bfloat16, {steps(), batch(), 4 * units});
    expect(grad_first_cell, "grad_first_cell", DType::float32, {batch(), units});
  }
};

void resident_lstm_forward(const Context&, const ResidentLstmForward&);
void resident_lstm_backward(const Context&, const ResidentLstmBackward&);

}  // namespace charcnn
