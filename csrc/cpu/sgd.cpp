#include "sgd.h"

#include <numeric>

#include "cpu/parallel.h"

namespace charcnn {
namespace {

int threads_for_all(const Context& context, const std::vector<Array>& arrays) {
  Index elements = 0;
  for (const Array& array : arrays) elements += array.size();
  return threads_for(context, elements / 4);
}

// Short runs are summed in T and the runs in float64, which bounds the rounding at any size.
template <class T>
double sum_of_squares(const T* values, Index count) {
  constexpr Index kRun = 4096;
  double total = 0;
  for (Index begin = 0; begin < count; begin += kRun) {
    const Index end = std::min(count, begin + kRun);
    Vec<T> sums[4] = {};
    for (Index i = begin; i < end; i += 4 * kLanes<T>) {
#pragma GCC unroll 4
      for (Index v = 0; v < 4; ++v) {
        const Index at = std::min(end, i + v * kLanes<T>);
        const Vec<T> value = load(values + at, end - at);
        sums[v] += value * value;
      }
    }
    total += sum_lanes<T>(sums[0] + sums[1] + sums[2] + sums[3]);
  }
  return total;
}

}  // namespace

double squared_norm(const Context& context, const SquaredNorm& op) {
  if (op.arrays.empty()) return 0;
  std::vector<double> totals(threads_for_all(context, op.arrays), 0);
  with_element_type(op.arrays[0], [&](auto zero) {
    using T = decltype(zero);
    parallel(totals.size(), [&](const Team& team) {
      for (const Array& array : op.arrays) {
        const Range mine = team.share(array.size(), kLanes<T>);
        totals[team.thread] += sum_of_squares(array.as<T>() + mine.begin, mine.size());
      }
    });
  });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

void add_scaled(const Context& context, const AddScaled& op) {
  if (op.parameters.empty()) return;
  for (std::size_t i = 0; i < op.rows.size(); ++i) {
    for (Index r = 0; r < op.rows[i].shape[0]; ++r) {
      expect_in_range(op.rows[i].as<Index>()[r], "row", op.parameters[i].shape[0]);
    }
  }
  with_element_type(op.parameters[0], [&](auto zero) {
    using T = decltype(zero);
    parallel(threads_for_all(context, op.gradients), [&](const Team& team) {
      // Backwards, because the norm has just left the last gradients in cache.
      for (std::size_t i = op.parameters.size(); i-- > 0;) {
        T* parameter = op.parameters[i].as<T>();
        const Array &gradient = op.gradients[i], &rows = op.rows[i];
        if (!rows.present) {
          const Range mine = team.share(gradient.size(), kLanes<T>);
          add_scaled_to<T>(parameter + mine.begin, gradient.as<T>() + mine.begin, mine.size(),
                           op.scale);
          continue;
        }
        const Range mine = team.share(rows.shape[0]);
        const Index dim = gradient.size() / std::max<Index>(rows.shape[0], 1);
        for (Index r = mine.begin; r < mine.end; ++r) {
          add_scaled_to<T>(parameter + rows.as<Index>()[r] * dim, gradient.as<T>() + r * dim, dim,
                           op.scale);
        }
      }
    });
  });
}

}  // namespace charcnn
