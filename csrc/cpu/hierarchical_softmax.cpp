#include "hierarchical_softmax.h"

#include "cluster_softmax.h"
#include "cpu/vec.h"
#include "full_softmax.h"

namespace charcnn {
namespace {

template <class T>
void run(const Context& context, const HierarchicalSoftmax& op) {
  std::vector<Index> clusters(op.tokens(), -1), rows(op.tokens(), -1);
  Index counted = 0;
  for (Index token = 0; token < op.tokens(); ++token) {
    const Index word = op.targets.as<Index>()[token];
    if (word == op.ignore_index) continue;
    expect_in_range(word, "target", op.words());
    clusters[token] = op.clusters.as<Index>()[word];
    rows[token] = op.word_rows.as<Index>()[word];
    ++counted;
  }

  std::vector<T> cluster_log_probs(op.tokens());
  FullSoftmax first{};
  first.hidden = op.hidden;
  first.weight = op.cluster_weight;
  first.bias = op.cluster_bias;
  first.targets = array_at(clusters.data(), DType::int64, {op.tokens()});
  first.log_probs = array_at(cluster_log_probs.data(), op.hidden.dtype, {op.tokens()});
  checked(full_softmax, context, first);

  const Array targets = array_at(rows.data(), DType::int64, {op.tokens()});
  const ClusterSoftmax second{op.hidden, op.offsets, targets, {}};
  checked(cluster_softmax_forward, context, {second, op.weight, op.bias, op.log_probs, {}, 0});

  double sum = 0;
  for (Index token = 0; token < op.tokens(); ++token) {
    sum += op.log_probs.as<T>()[token] += cluster_log_probs[token];
  }
  *op.loss.as<T>() = -sum / counted;
}

}  // namespace

void hierarchical_softmax(const Context& context, const HierarchicalSoftmax& op) {
  with_element_type(op.hidden, [&](auto zero) { run<decltype(zero)>(context, op); });
}

}  // namespace charcnn
