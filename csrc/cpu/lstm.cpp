// Threads divide a step by units and, when there are many threads, by rows of the batch too. Each
// packs its own slice of the weight once for the sequence and applies the cell to its own block of
// the product, so a step has one barrier and moves only the hidden state between caches.
#include "lstm.h"

#include "cpu/gemm.h"

namespace charcnn {
namespace {

constexpr Index kRowsAtOnce = 48;
constexpr Index kStepsToRepayPacking = 3;

// Calls body(team, block, packed, product) on each thread, with scratch memory for its packed
// weights and for kRowsAtOnce rows of a product `gates` times as wide as its block.
template <class T, class Body>
void for_each_block(const Context& context, const Lstm& layer, const Gemm<T>& gemm, Index gates,
                    bool packs, Body body) {
  const int threads = threads_for(context, (layer.batch() + 4) * layer.weight.size() / kLanes<T>);
  // OpenMP may grant fewer threads than asked, so sizes are settled inside the region. Running out
  // of memory there is reported afterwards.
  bool out_of_memory = false;
  parallel(threads, [&](const Team& team) {
    const Block block = share_grid(team, layer.batch(), layer.units(), kLanes<T>);
    const Index columns = gates * round_up(block.columns.size(), kLanes<T>);
    const Index packed = packs ? gemm.packed_size(columns, 4 / gates * layer.units()) : 0;
    std::unique_ptr<Scratch<T>> memory;
    try {
      memory = std::make_unique<Scratch<T>>(packed + kRowsAtOnce * columns);
    } catch (const std::bad_alloc&) {
#pragma omp atomic write
      out_of_memory = true;
    }
    team.barrier();
    if (!out_of_memory) body(team, block, memory->part(), memory->part() + packed);
  });
  if (out_of_memory) throw std::bad_alloc();
}

template <class T>
void forward(const Context& context, const LstmForward& op) {
  using V = Vec<T>;
  const Lstm& layer = op.layer;
  const Index units = layer.units(), batch = layer.batch();
  const Gemm<T> gemm(context);
  const bool packs = layer.steps() >= kStepsToRepayPacking;

  for_each_block(
      context, layer, gemm, 4, packs, [&](const Team& team, Block block, T* packed, T* product) {
        const Index first = block.columns.begin, count = block.columns.size();
        const Index width = round_up(count, kLanes<T>);
        const auto weight = [&](Index gate) {
          return along_depth(layer.weight.as<T>() + (gate * units + first) * units, units);
        };
        for (Index gate = 0; packs && gate < 4; ++gate) {
          gemm.pack(packed, gate * width, weight(gate), count, units);
        }

        const T *hidden = op.first_hidden.as<T>(), *cell = layer.first_cell.as<T>();
        for (Index step = 0; step < layer.steps(); ++step) {
          T* next_hidden = op.output.as<T>() + step * batch * units;
          T* next_cell = layer.cells.as<T>() + step * batch * units;
          for (Index top = block.rows.begin; top < block.rows.end; top += kRowsAtOnce) {
            const Index rows = std::min(kRowsAtOnce, block.rows.end - top);
            const Factor<T> state = along_depth(hidden + top * units, units);
            if (packs) {
              gemm.multiply_packed({product, 4 * width}, state, packed, {rows, 4 * width, units});
            }
            for (Index gate = 0; !packs && gate < 4; ++gate) {
              gemm.multiply({product + gate * width, 4 * width}, state, weight(gate),
                            {rows, count, units});
            }

            for (Index row = top; row < top + rows; ++row) {
              const Index token = step * batch + row;
              const T* from_input =
                  op.input_gates.as<T>() + op.index.as<Index>()[token] * 4 * units;
              const T* from_state = product + (row - top) * 4 * width;
              for (Index i = 0; i < count; i += kLanes<T>) {
                const Index unit = first + i, at = row * units + unit, lanes = count - i;
                const auto logit = [&](Index gate) {
                  return load(from_input + gate * units + unit, lanes) +
                         load(from_state + gate * width + i, lanes);
                };
                const V in = sigmoid(logit(0)), forget = sigmoid(logit(1));
                const V candidate = tanh_of(logit(2)), out = sigmoid(logit(3));
                const V value = forget * load(cell + at, lanes) + in * candidate;
                store(next_cell + at, value, lanes);
                store(next_hidden + at, out * tanh_of(value), lanes);
                if (!layer.gates.present) continue;
                T* saved = layer.gates.as<T>() + token * 4 * units + unit;
                store(saved, in, lanes);
                store(saved + units, forget, lanes);
                store(saved + 2 * units, candidate, lanes);
                store(saved + 3 * units, out, lanes);
              }
            }
          }
          hidden = next_hidden, cell = next_cell;
          team.barrier();
        }
      });
}

template <class T>
void backward(const Context& context, const LstmBackward& op) {
  using V = Vec<T>;
  const Lstm& layer = op.layer;
  const Index units = layer.units(), batch = layer.batch();
  const Gemm<T> gemm(context);

  for_each_block(
      context, layer, gemm, 1, true, [&](const Team& team, Block block, T* packed, T* product) {
        const Index first = block.columns.begin, count = block.columns.size();
        const Index width = round_up(count, kLanes<T>);
        gemm.pack(packed, 0, across_depth(layer.weight.as<T>() + first, units), count, 4 * units);

        for (Index step = layer.steps(); step-- > 0;) {
          const bool last = step + 1 == layer.steps();
          const T* cell = layer.cells.as<T>() + step * batch * units;
          const T* previous_cell = step > 0 ? cell - batch * units : layer.first_cell.as<T>();
          const T* grad_output = op.grad_output.as<T>() + step * batch * units;
          T* grad_gates = op.grad_gates.as<T>() + step * batch * 4 * units;
          for (Index top = block.rows.begin; top < block.rows.end; top += kRowsAtOnce) {
            const Index rows = std::min(kRowsAtOnce, block.rows.end - top);
            if (!last) {
              const auto later = along_depth(grad_gates + (batch + top) * 4 * units, 4 * units);
              gemm.multiply_packed({product, width}, later, packed, {rows, width, 4 * units});
            }

            for (Index row = top; row < top + rows; ++row) {
              for (Index i = 0; i < count; i += kLanes<T>) {
                const Index unit = first + i, at = row * units + unit, lanes = count - i;
                const T* saved = layer.gates.as<T>() + (step * batch + row) * 4 * units + unit;
                const V in = load(saved, lanes), forget = load(saved + units, lanes);
                const V candidate = load(saved + 2 * units, lanes);
                const V out = load(saved + 3 * units, lanes);
                const V squashed = tanh_of(load(cell + at, lanes));
                V grad_hidden = load(grad_output + at, lanes);
                if (!last) grad_hidden += load(product + (row - top) * width + i);
                const V grad = load(op.grad_cell.as<T>() + at, lanes) +
                               grad_hidden * out * (1 - squashed * squashed);
                store(op.grad_cell.as<T>() + at, grad * forget, lanes);
                T* to = grad_gates + row * 4 * units + unit;
                store(to, grad * candidate * in * (1 - in), lanes);
                store(to + units, grad * load(previous_cell + at, lanes) * forget * (1 - forget),
                      lanes);
                store(to + 2 * units, grad * in * (1 - candidate * candidate), lanes);
                store(to + 3 * units, grad_hidden * squashed * out * (1 - out), lanes);
              }
            }
          }
          team.barrier();
        }
      });
}

}  // namespace

void lstm_forward(const Context& context, const LstmForward& op) {
  for (Index token = 0; token < op.index.size(); ++token) {
    expect_in_range(op.index.as<Index>()[token], "index", op.input_gates.shape[0]);
  }
  with_element_type(op.output, [&](auto zero) { forward<decltype(zero)>(context, op); });
}

void lstm_backward(const Context& context, const LstmBackward& op) {
  with_element_type(op.grad_output, [&](auto zero) { backward<decltype(zero)>(context, op); });
}

}  // namespace charcnn
