// All the layers of an LSTM in one call, without gradients. For a word or two, the separate calls
// around each layer cost as much as its arithmetic. CPU only.
#pragma once

#include "array.h"

namespace charcnn {

struct LstmStack {
  Array input_gates;   // (rows, 4 * units): the first layer's, as in lstm.h
  Array index;         // int64 (steps, batch), or absent if each token has its own row
  Array first_hidden;  // (layers, batch, units)
  Array first_cell;    // (layers, batch, units)
  // The first layer's weight_hh, then each other layer's weight_ih, weight_hh, bias_ih and bias_hh.
  std::vector<Array> weights;
  Array output;       // (steps, batch, units)
  Array last_hidden;  // (layers, batch, units)
  Array last_cell;    // (layers, batch, units)

  Index steps() const { return output.shape[0]; }
  Index batch() const { return output.shape[1]; }
  Index units() const { return output.shape[2]; }
  Index layers() const { return weights.size() / 4 + 1; }

  // Each layer's product and recurrence check their own arguments.
  void check() const {
    require(weights.size() % 4 == 1, "weights: expected one, and four for each further layer");
    expect(output, "output", output.dtype, {std::max<Index>(steps(), 1), batch(), units()});
    expect(first_hidden, "hidden state", output.dtype, {layers(), batch(), units()});
    expect(first_cell, "cell state", output.dtype, {layers(), batch(), units()});
    expect(last_hidden, "last_hidden", output.dtype, {layers(), batch(), units()});
    expect(last_cell, "last_cell", output.dtype, {layers(), batch(), units()});
    for (Index layer = 1; layer < layers(); ++layer) {
      expect(weights[4 * layer - 1], "bias_ih", output.dtype, {4 * units()});
      expect(weights[4 * layer], "bias_hh", output.dtype, {4 * units()});
    }
  }
};

void lstm_stack(const Context&, const LstmStack&);

}  // namespace charcnn
