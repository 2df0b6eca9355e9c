// Tokens are grouped by their target's cluster.
#include "cluster_softmax.h"

#include "cpu/clusters.h"
#include "cpu/gemm.h"
#include "cpu/softmax.h"

namespace charcnn {
namespace {

constexpr Index kTaskWords = 96;

Groups group_tokens(const ClusterSoftmax& op, const Clusters& clusters) {
  require(!op.residuals.present || op.residuals.shape[1] >= clusters.largest,
          "residuals: expected a column for each word of the largest cluster");
  const Index *offsets = clusters.offsets, *last = offsets + clusters.count;
  std::vector<Index> cluster_of(op.tokens(), -1);
  for (Index token = 0; token < op.tokens(); ++token) {
    const Index target = op.targets.as<Index>()[token];
    if (target == -1) continue;
    expect_in_range(target, "target", *last);
    cluster_of[token] = std::upper_bound(offsets, last, target) - offsets - 1;
  }
  return {clusters.count, cluster_of};
}

template <class T>
void forward(const Context& context, const ClusterSoftmaxForward& op) {
  const ClusterSoftmax& softmax = op.softmax;
  const Clusters clusters(softmax.offsets);
  const Groups groups = group_tokens(softmax, clusters);
  clusters.expect_words(op.weight.shape[0]);
  const std::vector<Task> tasks = groups.tasks();

  const Index dim = softmax.dim(), height = std::min(kTaskTokens, softmax.tokens());
  const Index* targets = softmax.targets.as<Index>();
  T *log_probs = op.log_probs.as<T>(), *directions = op.directions.as<T>();
  for (Index token = 0; token < softmax.tokens(); ++token) {
    if (targets[token] >= 0) continue;
    log_probs[token] = 0;
    if (directions) std::fill_n(directions + token * dim, dim, T{0});
  }

  const Gemm<T> gemm(context);
  const int threads = threads_for(context, softmax.hidden.size() * clusters.largest / 4);
  const bool saved = softmax.residuals.present;
  const Index stride = saved ? softmax.residuals.shape[1] : clusters.largest;
  const ClusterProduct<T> product(context, threads, softmax.hidden, op.weight, op.bias);
  const Scratch<T> unsaved(saved ? 0 : height * stride, threads);
  std::atomic<std::size_t> taken{0};
  parallel(threads, [&](const Team& team) {
    run_tasks(team, taken, tasks, [&](const Task& task) {
      const Range words = clusters.words(task.cluster);
      const Index first = groups.first(task), count = task.part.size();
      const Index* tokens = groups.order.data() + first;
      T* logits = saved ? softmax.residuals.as<T>() + first * stride : unsaved.part(team.thread);

      product.logits(team, logits, stride, words, task, [=](Index i) { return tokens[i]; });
      for (Index i = 0; i < count; ++i) {
        T* line = logits + i * stride;
        const Index column = targets[tokens[i]] - words.begin;
        const T logit = line[column];
        const auto [peak, sum] = exponentiate(line, line, words.size());
        log_probs[tokens[i]] = logit - peak - std::log(sum);
        scale_row(line, line, words.size(), -1 / sum);
        line[column] += 1;
      }

      if (!directions) return;
      T* rows = product.gathered(team);  // free again
      gemm.multiply({rows, dim}, along_depth(logits, stride), across_depth(op.weight, words.begin),
                    {count, dim, words.size()});
      for (Index i = 0; i < count; ++i) {
        std::copy_n(rows + i * dim, dim, directions + tokens[i] * dim);
      }
    });
  });
}

template <class T>
void backward(const Context& context, const ClusterSoftmaxBackward& op) {
  const ClusterSoftmax& softmax = op.softmax;
  const Clusters clusters(softmax.offsets);
  const Groups groups = group_tokens(softmax, clusters);
  std::vector<Task> tasks;
  Index rows = 0;
  for (Index c = 0; c < softmax.clusters(); ++c) {
    const Index count = clusters.words(c).size(), tokens = groups.items(c).size();
    if (op.compact && tokens == 0) continue;
    // Only a busy cluster is worth dividing among threads.
    const Index parts = tokens > kTaskTokens ? ceil_div(count, kTaskWords) : 1;
    for (Index part = 0; part < parts; ++part) {
      tasks.push_back({c, split(count, part, parts, kLanes<T>), rows});
    }
    rows += count;
  }
  const Index dim = softmax.dim(), stride = softmax.residuals.shape[1];
  expect(op.grad_weight, "grad_weight", softmax.hidden.dtype, {rows, dim});
  prefer_huge_pages(op.grad_weight.data, op.grad_weight.size() * sizeof(T));

  const Gemm<T> gemm(context);
  const T* grad_log_probs = op.grad_log_probs.as<T>();
  const Scratch<T> scaled(groups.order.size() * dim);  // grad_log_prob * hidden, grouped
  std::atomic<std::size_t> taken{0};
  parallel(threads_for(context, op.grad_weight.size() / 4), [&](const Team& team) {
    const Range mine = team.share(groups.order.size());
    for (Index i = mine.begin; i < mine.end; ++i) {
      const Index token = groups.order[i];
      scale_row(scaled.part() + i * dim, softmax.hidden.as<T>() + token * dim, dim,
                grad_log_probs[token]);
    }
    team.barrier();

    run_tasks(team, taken, tasks, [&](const Task& task) {
      const Range tokens = groups.items(task.cluster);
      const Index row = task.first_row + task.part.begin, count = task.part.size();
      const T* residuals = softmax.residuals.as<T>() + tokens.begin * stride + task.part.begin;
      gemm.multiply({op.grad_weight.as<T>() + row * dim, dim}, across_depth(residuals, stride),
                    across_depth(scaled.part() + tokens.begin * dim, dim),
                    {count, dim, tokens.size()});
      T* grad_bias = op.grad_bias.as<T>() + row;
      std::fill_n(grad_bias, count, T{0});
      for (Index i = 0; i < tokens.size(); ++i) {
        add_scaled_to(grad_bias, residuals + i * stride, count,
                      grad_log_probs[groups.order[tokens.begin + i]]);
      }
    });
  });
}

}  // namespace

void cluster_softmax_forward(const Context& context, const ClusterSoftmaxForward& op) {
  with_element_type(op.softmax.hidden, [&](auto zero) { forward<decltype(zero)>(context, op); });
}

void cluster_softmax_backward(const Context& context, const ClusterSoftmaxBackward& op) {
  with_element_type(op.grad_weight, [&](auto zero) { backward<decltype(zero)>(context, op); });
}

}  // namespace charcnn
