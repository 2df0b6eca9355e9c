#include "linear.h"

#include "cpu/gemm.h"

namespace charcnn {

void matmul(const Context& context, const Matmul& op) {
  with_element_type(op.output, [&](auto zero) {
    using T = decltype(zero);
    const Gemm<T> gemm(context);
    const Factor<T> left{op.left.as<T>(), op.left.shape[1], !op.transpose_left};
    const AnyFactor right(op.right, op.transpose_right);
    const Output<T> output{op.output.as<T>(), op.columns(), op.bias.as<T>()};
    prefer_huge_pages(op.output.data, op.output.size() * sizeof(T));

    const Index work = (op.rows() + 4) * op.columns() * op.depth() / kLanes<T>;
    parallel(threads_for(context, work), [&](const Team& team) {
      const auto [rows, columns] = share_grid(team, op.rows(), op.columns(), kLanes<T>);
      gemm.multiply(output.from(rows.begin, columns.begin), left.from(rows.begin, 0),
                    right.from(columns.begin, 0), {rows.size(), columns.size(), op.depth()});
    });
  });
}

}  // namespace charcnn
