// Each layer reads the output of the one below, and then writes its own in the same place.
#include "lstm_stack.h"

#include <functional>
#include <numeric>

#include "cpu/parallel.h"
#include "linear.h"
#include "lstm.h"

namespace charcnn {
namespace {

template <class T>
void run(const Context& context, const LstmStack& op) {
  const Index units = op.units(), tokens = op.steps() * op.batch(), size = op.batch() * units;
  const DType dtype = op.output.dtype;
  std::vector<Index> rows(tokens);
  std::iota(rows.begin(), rows.end(), 0);
  const Array in_order = array_at(rows.data(), DType::int64, {op.steps(), op.batch()});

  const auto recur = [&](Index layer, const Array& gates, const Array& index, const Array& weight) {
    const auto own = [&](const Array& state) {
      return array_at(state.as<T>() + layer * size, dtype, {op.batch(), units});
    };
    checked(lstm_forward, context,
            {{weight, {}},
             gates,
             index,
             own(op.first_hidden),
             own(op.first_cell),
             op.output,
             own(op.last_cell)});
    std::copy_n(op.output.as<T>() + tokens * units - size, size,
                own(op.last_hidden).template as<T>());
  };
  recur(0, op.input_gates, op.index.present ? op.index : in_order, op.weights[0]);
  if (op.layers() == 1) return;

  const Scratch<T> sums(4 * units), products(tokens * 4 * units);
  const Array below = array_at(op.output.data, dtype, {tokens, units});
  const Array bias = array_at(sums.part(), dtype, {4 * units});
  const Array gates = array_at(products.part(), dtype, {tokens, 4 * units});
  for (Index layer = 1; layer < op.layers(); ++layer) {
    const Array* weights = &op.weights[4 * layer - 3];
    const T *input_bias = weights[2].as<T>(), *recurrent_bias = weights[3].as<T>();
    std::transform(input_bias, input_bias + 4 * units, recurrent_bias, sums.part(), std::plus<>());
    checked(matmul, context, {below, false, weights[0], true, bias, gates});
    recur(layer, gates, in_order, weights[1]);
  }
}

}  // namespace

void lstm_stack(const Context& context, const LstmStack& op) {
  with_element_type(op.output, [&](auto zero) { run<decltype(zero)>(context, op); });
}

}  // namespace charcnn
