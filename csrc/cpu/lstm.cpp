// Threads divide a step by units and, when there are many threads, by rows of the batch too. Each
// packs its own slice of the weight once for the sequence and applies the cell to its own block of
// the product, so a step has one barrier and moves only the hidden state between caches.
//
// Threads that write halves of the same rows take cache lines from each other, through their
// prefetchers. So the cell state is each thread's own, and the trace keeps a unit's rows together.
#include "lstm.h"

#include "cpu/gemm.h"

namespace charcnn {
namespace {

constexpr Index kRowsAtOnce = 48;
constexpr Index kStepsToRepayPacking = 3;

// A thread's block of (batch, units), and its memory.
template <class T>
struct Share {
  Range rows, units;
  Index width;  // the units, in whole vectors
  T* packed;    // its slice of the weight
  T* product;   // kRowsAtOnce rows
  T* carried;   // (rows, width): the cell state, or its gradient

  T* carry(Index row, Index i) const { return carried + (row - rows.begin) * width + i; }
};

// Calls body(team, share) on each thread, for a product `gates` times as wide as its block. What is
// carried starts as `first` (zeros if absent), and ends in `last`.
template <class T, class Body>
void for_each_share(const Context& context, const Gemm<T>& gemm, Index gates, bool packs,
                    const Array& first, const Array& last, Body body) {
  const Index batch = last.shape[0], units = last.shape[1];
  const int threads = threads_for(context, (batch + 4) * 4 * units * units / kLanes<T>);
  // OpenMP may grant fewer threads than asked, so sizes are settled inside the region. Running out
  // of memory there is reported afterwards.
  bool out_of_memory = false;
  parallel(threads, [&](const Team& team) {
    const auto [rows, columns] = share_grid(team, batch, units, kLanes<T>);
    const Index width = round_up(columns.size(), kLanes<T>), product = kRowsAtOnce * gates * width;
    const Index packed = packs ? gemm.packed_size(gates * width, 4 / gates * units) : 0;
    std::unique_ptr<Scratch<T>> memory;
    try {
      memory = std::make_unique<Scratch<T>>(packed + product + rows.size() * width);
    } catch (const std::bad_alloc&) {
#pragma omp atomic write
      out_of_memory = true;
    }
    team.barrier();
    if (out_of_memory) return;

    T* start = memory->part();
    const Share<T> share{rows, columns, width, start, start + packed, start + packed + product};
    std::fill_n(share.carried, rows.size() * width, T{0});
    for (Index row = rows.begin; first.present && row < rows.end; ++row) {
      std::copy_n(first.as<T>() + row * units + columns.begin, columns.size(), share.carry(row, 0));
    }
    body(team, share);
    for (Index row = rows.begin; row < rows.end; ++row) {
      std::copy_n(share.carry(row, 0), columns.size(), last.as<T>() + row * units + columns.begin);
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

// A step's trace is (vectors of units, batch, a cell's five fields, the vector's lanes).
template <class T>
T* trace_of(const Lstm& layer, Index step, Index row, Index unit, Index lanes) {
  const Index batch = layer.trace.shape[1];
  return layer.trace.as<T>() + 5 * ((step * layer.units() + unit) * batch + row * lanes);
}

// Calls body(row, i, lanes) for each vector of the share's units, from `i`, in `rows`.
template <class T, class Body>
inline void for_each_vector(const Share<T>& share, Range rows, Body body) {
  const Index count = share.units.size(), whole = count / kLanes<T> * kLanes<T>;
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index i = 0; i < whole; i += kLanes<T>) body(row, i, kLanes<T>);
    if (whole < count) body(row, whole, count - whole);
  }
}

template <class T>
void forward(const Context& context, const LstmForward& op) {
  const Lstm& layer = op.layer;
  const Index units = layer.units(), batch = op.batch();
  const Gemm<T> gemm(context);
  const bool packs = op.steps() >= kStepsToRepayPacking || batch > kRowsAtOnce;

  const auto run = [&](const Team& team, const Share<T> share) __attribute__((flatten)) {
    const Index first = share.units.begin, count = share.units.size(), width = share.width;
    const auto weight = [&](Index gate) { return along_depth(layer.weight, gate * units + first); };
    for (Index gate = 0; packs && gate < 4; ++gate) {
      gemm.pack(share.packed, gate * width, weight(gate), count, units);
    }

    const T* hidden = op.first_hidden.as<T>();
    for (Index step = 0; step < op.steps(); ++step) {
      T* output = op.output.as<T>() + step * batch * units;
      const Index* index = op.index.as<Index>() + step * batch;
      for (Index top = share.rows.begin; top < share.rows.end; top += kRowsAtOnce) {
        const Range rows{top, std::min(top + kRowsAtOnce, share.rows.end)};
        const Factor<T> state = along_depth(hidden + top * units, units);
        const Output<T> product{share.product, 4 * width};
        if (packs)
          gemm.multiply_packed(product, state, share.packed, {rows.size(), 4 * width, units});
        for (Index gate = 0; !packs && gate < 4; ++gate) {
          gemm.multiply(product.from(0, gate * width), state, weight(gate),
                        {rows.size(), count, units});
        }

        for_each_vector(share, rows, [&](Index row, Index i, Index lanes) {
          const T* from_input = op.input_gates.as<T>() + index[row] * 4 * units + first + i;
          const T* from_state = product.from(row - top, i).data;
          const auto logit = [&](Index gate) {
            return load(from_input + gate * units, lanes) + load(from_state + gate * width, lanes);
          };
          const auto cell = LstmCell<Vec<T>>::from(logit, load(share.carry(row, i)));
          store(share.carry(row, i), cell.value());
          store(output + row * units + first + i, cell.hidden(), lanes);
          if (!layer.trace.present) return;
          T* trace = trace_of<T>(layer, step, row, first + i, lanes);
          cell.write([&](Index field, Vec<T> x) { store(trace + field * lanes, x, lanes); });
        });
      }
      hidden = output;
      team.barrier();
    }
  };
  for_each_share(context, gemm, 4, packs, op.first_cell, op.last_cell, run);
}

template <class T>
void backward(const Context& context, const LstmBackward& op) {
  using V = Vec<T>;
  const Lstm& layer = op.layer;
  const Index units = layer.units(), batch = op.batch();
  const Gemm<T> gemm(context);

  const auto run = [&](const Team& team, const Share<T> share) __attribute__((flatten)) {
    const Index first = share.units.begin, width = share.width;
    gemm.pack(share.packed, 0, across_depth(layer.weight, 0).from(first, 0), share.units.size(),
              4 * units);

    for (Index step = op.steps(); step-- > 0;) {
      const bool last = step + 1 == op.steps();
      const T* grad_output = op.grad_output.as<T>() + step * batch * units;
      T* grad_gates = op.grad_gates.as<T>() + step * batch * 4 * units;
      for (Index top = share.rows.begin; top < share.rows.end; top += kRowsAtOnce) {
        const Range rows{top, std::min(top + kRowsAtOnce, share.rows.end)};
        if (!last) {
          const auto later = along_depth(grad_gates + (batch + top) * 4 * units, 4 * units);
          gemm.multiply_packed({share.product, width}, later, share.packed,
                               {rows.size(), width, 4 * units});
        }

        for_each_vector(share, rows, [&](Index row, Index i, Index lanes) {
          const T* trace = trace_of<T>(layer, step, row, first + i, lanes);
          const auto cell =
              LstmCell<V>::read([&](Index field) { return load(trace + field * lanes, lanes); });
          V grad_hidden = load(grad_output + row * units + first + i, lanes);
          if (!last) grad_hidden += load(share.product + (row - top) * width + i);
          T* to = grad_gates + row * 4 * units + first + i;
          const auto write = [&](Index gate, V x) { store(to + gate * units, x, lanes); };
          store(share.carry(row, i), cell.backward(grad_hidden, load(share.carry(row, i)), write));
        });
      }
      team.barrier();
    }
  };
  for_each_share(context, gemm, 1, true, op.grad_last_cell, op.grad_first_cell, run);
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
