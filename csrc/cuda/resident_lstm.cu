// A block owns 16 units of 8 rows for the whole sequence, with its share of the weight in
// registers. In each "phase" it multiplies that by what the blocks of its rows posted in the phase
// before, and posts its own result. There is no barrier across the grid: the mail starts out as a
// bit pattern that no result has, and a reader loads again until that is gone. So a step costs one
// trip through the L2 cache.
#include "resident_lstm.h"

#include <array>

#include "cuda/tensor_core.cuh"

namespace charcnn {
namespace {

constexpr int kUnits = ResidentLstm::kUnitsInTile, kRows = 8;
constexpr int kBlockWarps = 8, kBlockThreads = kBlockWarps * kLanes;
constexpr int kLaneDepth = 8, kWarpDepth = 4 * kLaneDepth;
constexpr int kRoundDepth = kBlockWarps * kWarpDepth;  // the warps split the depth of the product
constexpr unsigned kNotPosted = 0xffffffff;

struct Plan {
  const float* weight;
  float* trace;
  unsigned* mail;  // bfloat16 (phases, batch, parts, tiles * kUnits)
  int batch, units, tiles;
  Index phases, begin, end;  // this launch runs the phases [begin, end)
};

CHARCNN_INLINE uint4 load_posted(const unsigned* address) {
#ifdef __CUDACC__
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address));
  return words;
#else
  return wait_for_other_threads(address, kNotPosted);
#endif
}

CHARCNN_INLINE bool is_missing(uint4 words) {
  return max(max(words.x, words.y), max(words.z, words.w)) == kNotPosted;
}

// Going forward, one part of mail (the hidden state) gives four sums (the gates). Going backward,
// four parts (the gates' gradients) give one.
template <int Rounds, bool Backward>
struct Block {
  static constexpr int kParts = Backward ? 4 : 1, kSums = 4 / kParts;

  const Plan& plan;
  int first_row, first_unit;
  int row, unit;  // of this thread's cell
  bool has_cell;
  unsigned weights[Rounds][4][2][4];  // by gate, then by half of the lane's depths

  CHARCNN_INLINE explicit Block(const Plan& plan)
      : plan(plan),
        first_row(blockIdx.x / plan.tiles * kRows),
        first_unit(blockIdx.x % plan.tiles * kUnits),
        row(first_row + threadIdx.x / kUnits),
        unit(first_unit + threadIdx.x % kUnits),
        has_cell(is_in_batch() && unit < plan.units) {
    const int units = plan.units;
    const auto weight = [&](int gate, int own, int depth) {
      const int at = gate * units * units + (Backward ? depth * units + own : own * units + depth);
      return own < units && depth < units ? __ldg(plan.weight + at) : 0.0f;
    };
#pragma unroll
    for (int i = 0; i < Rounds * 32; ++i) {
      const int round = i / 32, gate = i / 8 % 4, half = i / 4 % 2, j = i % 4;
      const int own = first_unit + lane() / 4 + j % 2 * 8;
      const int depth = first_depth(round) + half * 4 + j / 2 * 2;
      weights[round][gate][half][j] =
          pair_of(weight(gate, own, depth), weight(gate, own, depth + 1));
    }
  }

  CHARCNN_INLINE bool is_in_batch() const { return row < min(first_row + kRows, plan.batch); }

  CHARCNN_INLINE static int first_depth(int round) {
    return round * kRoundDepth + warp() * kWarpDepth + lane() % 4 * kLaneDepth;
  }

  CHARCNN_INLINE unsigned* mail(Index phase, int row, int part, int unit) const {
    return plan.mail + ((phase * plan.batch + row) * kParts + part) * (plan.tiles * kUnits / 2) +
           unit / 2;
  }

  // The place of this cell's first field in an array (steps, batch, fields * units).
  CHARCNN_INLINE Index place(Index step, int fields) const {
    return (step * plan.batch + row) * fields * plan.units + unit;
  }

  // All the threads call this and `multiply`.
  CHARCNN_INLINE void post(Index phase, const float (&values)[kParts]) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const float own = has_cell ? values[part] : 0.0f;
      const unsigned pair = pair_of(own, __shfl_xor_sync(kAllLanes, own, 1));
      if (is_in_batch() && unit % 2 == 0) {
        *static_cast<volatile unsigned*>(mail(phase, row, part, unit)) = pair;
      }
    }
  }

  // This cell's sums from the mail of a phase.
  CHARCNN_INLINE void multiply(Index phase, float (&totals)[kSums]) const {
    __shared__ float partial[kBlockWarps][kSums][kRows][kUnits + 4];
    const int g = lane() / 4, t = lane() % 4;
    uint4 posted[Rounds][kParts];
#pragma unroll
    for (int i = 0; i < Rounds * kParts; ++i) {
      const bool exists =
          first_row + g < plan.batch && first_depth(i / kParts) < plan.tiles * kUnits;
      posted[i / kParts][i % kParts] = {exists ? kNotPosted : 0, 0, 0, 0};
    }
    for (bool waiting = true; waiting;) {
#pragma unroll
      for (int i = 0; i < Rounds * kParts; ++i) {
        uint4& words = posted[i / kParts][i % kParts];
        if (!is_missing(words)) continue;
        words = load_posted(mail(phase, first_row + g, i % kParts, first_depth(i / kParts)));
      }
      waiting = false;
#pragma unroll
      for (int i = 0; i < Rounds * kParts; ++i) {
        waiting |= is_missing(posted[i / kParts][i % kParts]);
      }
    }
    __syncwarp();

    float sums[4][4] = {};
#pragma unroll
    for (int i = 0; i < Rounds * 4; ++i) {
      const int round = i / 4, gate = i % 4;
      const uint4 words = posted[round][gate % kParts];
      add_product(sums[gate], weights[round][gate][0], words.x, words.y);
      add_product(sums[gate], weights[round][gate][1], words.z, words.w);
    }
#pragma unroll
    for (int i = 0; i < kSums * 4; ++i) {
      const int sum = i / 4, j = i % 4;
      partial[warp()][sum][2 * t + j % 2][g + j / 2 * 8] =
          Backward ? sums[0][j] + sums[1][j] + sums[2][j] + sums[3][j] : sums[sum][j];
    }
    __syncthreads();
    if (!has_cell) return;
#pragma unroll
    for (int i = 0; i < kBlockWarps * kSums; ++i) {
      totals[i % kSums] += partial[i / kSums][i % kSums][row - first_row][unit - first_unit];
    }
  }

  // Between phases, so that nobody overwrites the partial sums too early.
  CHARCNN_INLINE static void finish_phase() { __syncthreads(); }
};

constexpr int blocks_at_once(int rounds) { return rounds <= 2 ? 2 : 1; }

// Phase 0 posts the first hidden state, and each later one makes a step.
template <int Rounds>
__global__ void __launch_bounds__(kBlockThreads, blocks_at_once(Rounds))
    run_forward(const __grid_constant__ Plan plan, const __nv_bfloat16* input_gates,
                const float* first_hidden, const float* first_cell, float* output,
                float* last_cell) {
  const Block<Rounds, false> block(plan);
  const int units = plan.units;
  float carried = block.has_cell ? (plan.begin ? last_cell : first_cell)[block.place(0, 1)] : 0;
  if (plan.begin == 0) {
    block.post(0, {block.has_cell ? first_hidden[block.place(0, 1)] : 0});
    block.finish_phase();
  }
  for (Index step = max(plan.begin - 1, Index{0}); step + 1 < plan.end; ++step) {
    __nv_bfloat16 given[4] = {};
#pragma unroll
    for (int gate = 0; gate < 4; ++gate) {
      if (block.has_cell) given[gate] = input_gates[block.place(step, 4) + gate * units];
    }
    float sums[4] = {};
    block.multiply(step, sums);
    if (threadIdx.x < kRows * kUnits) {
      const auto cell =
          LstmCell<float>::from([&](int i) { return sums[i] + float(given[i]); }, carried);
      const float hidden = cell.hidden();
      block.post(step + 1, {hidden});
      carried = cell.value();
      if (block.has_cell) output[block.place(step, 1)] = hidden;
      if (block.has_cell && plan.trace) {
        cell.write([&](int i, float x) { plan.trace[block.place(step, 5) + i * units] = x; });
      }
    }
    block.finish_phase();
  }
  if (block.has_cell) last_cell[block.place(0, 1)] = carried;
}

// Phase 0 is the last step.
template <int Rounds>
__global__ void __launch_bounds__(kBlockThreads, blocks_at_once(Rounds))
    run_backward(const __grid_constant__ Plan plan, const float* grad_output,
                 const float* grad_last_cell, __nv_bfloat16* grad_gates, float* grad_first_cell) {
  const Block<Rounds, true> block(plan);
  const int units = plan.units;
  const float* start = plan.begin ? grad_first_cell : grad_last_cell;
  float carried = block.has_cell && start ? start[block.place(0, 1)] : 0;
  for (Index phase = plan.begin; phase < plan.end; ++phase) {
    const Index step = plan.phases - 1 - phase;
    const auto cell = LstmCell<float>::read(
        [&](int i) { return block.has_cell ? plan.trace[block.place(step, 5) + i * units] : 0; });
    const float given = block.has_cell ? grad_output[block.place(step, 1)] : 0;
    float sums[1] = {}, grads[4];
    if (phase > 0) block.multiply(phase - 1, sums);
    if (threadIdx.x < kRows * kUnits) {
      carried = cell.backward(given + sums[0], carried, [&](int i, float x) { grads[i] = x; });
      block.post(phase, grads);
#pragma unroll
      for (int gate = 0; gate < 4; ++gate) {
        if (block.has_cell) grad_gates[block.place(step, 4) + gate * units] = grads[gate];
      }
    }
    block.finish_phase();
  }
  if (block.has_cell) grad_first_cell[block.place(0, 1)] = carried;
}

// Blocks that wait for each other must all be on the chip. If they cannot, each phase is a launch.
template <class... Parameters, class... Arguments>
void run(const Context& context, void (*kernel)(Plan, Parameters...), const ResidentLstm& layer,
         Index phases, Index batch, int parts, void* mail, const Arguments&... arguments) {
  require(batch < INT_MAX - kBlockThreads, "too large a batch");
  const Index tiles = layer.tiles(), blocks = tiles * ceil_div(batch, kRows);
  if (blocks == 0) return;
  const Index bytes = phases * batch * parts * tiles * kUnits * sizeof(__nv_bfloat16);
  if (!mail) mail = scratch<char>(context, bytes);
  check(cudaMemsetAsync(mail, 0xff, bytes, stream_of(context)));

  const bool together = tiles > 1 && blocks <= resident_blocks(kernel, kBlockThreads);
  const Index at_once = together || tiles == 1 ? phases : 1;
  for (Index begin = 0; begin < phases; begin += at_once) {
    const Plan plan{layer.weight.as<float>(),
                    layer.trace.as<float>(),
                    static_cast<unsigned*>(mail),
                    int(batch),
                    int(layer.units()),
                    int(tiles),
                    phases,
                    begin,
                    begin + at_once};
    launch(context, kernel, Grid{blocks, kBlockThreads, together}, plan, arguments...);
  }
}

int extra_rounds(const ResidentLstm& layer) {
  static_assert(ResidentLstm::kMaxUnits == 4 * kRoundDepth);
  return (layer.units() - 1) / kRoundDepth;
}

}  // namespace

void resident_lstm_forward(const Context& context, const ResidentLstmForward& op) {
  const std::array kernels{run_forward<1>, run_forward<2>, run_forward<3>, run_forward<4>};
  run(context, kernels[extra_rounds(op.layer)], op.layer, op.steps() + 1, op.batch(), 1,
      op.hiddens.data, op.input_gates.as<__nv_bfloat16>(), op.first_hidden.as<float>(),
      op.first_cell.as<float>(), op.output.as<float>(), op.last_cell.as<float>());
}

void resident_lstm_backward(const Context& context, const ResidentLstmBackward& op) {
  const std::array kernels{run_backward<1>, run_backward<2>, run_backward<3>, run_backward<4>};
  run(context, kernels[extra_rounds(op.layer)], op.layer, op.steps(), op.batch(), 4, nullptr,
      op.grad_output.as<float>(), op.grad_last_cell.as<float>(), op.grad_gates.as<__nv_bfloat16>(),
      op.grad_first_cell.as<float>());
}

}  // namespace charcnn
