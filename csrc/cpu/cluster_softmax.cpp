// Tokens are grouped by their target's cluster, so a cluster's weights are read once for all its
// tokens. Tasks write to separate memory, so threads may take them in any order.
#include "cluster_softmax.h"

#include <atomic>

#include "cpu/gemm.h"
#include "cpu/softmax.h"

namespace charcnn {
namespace {

constexpr Index kTaskTokens = 96;
constexpr Index kTaskWords = 96;

struct Groups {
  const Index* offsets;
  std::vector<Index> starts;  // cluster c's tokens are order[starts[c]] to order[starts[c + 1]]
  std::vector<Index> order;
  Index largest = 0;

  explicit Groups(const ClusterSoftmax& op)
      : offsets(op.offsets.as<Index>()), starts(op.clusters() + 1, 0) {
    const Index clusters = op.clusters();
    require(offsets[0] == 0 && std::is_sorted(offsets, offsets + clusters + 1),
            "offsets: expected a rising sequence from 0");
    for (Index c = 0; c < clusters; ++c) largest = std::max(largest, words(c).size());
    require(!op.residuals.present || op.residuals.shape[1] >= largest,
            "residuals: expected a column for each word of the largest cluster");

    std::vector<Index> cluster_of(op.tokens(), -1);
    for (Index token = 0; token < op.tokens(); ++token) {
      const Index target = op.targets.as<Index>()[token];
      if (target == -1) continue;
      expect_in_range(target, "target", offsets[clusters]);
      cluster_of[token] = std::upper_bound(offsets, offsets + clusters, target) - offsets - 1;
      ++starts[cluster_of[token] + 1];
    }
    for (Index c = 0; c < clusters; ++c) starts[c + 1] += starts[c];
    order.resize(starts.back());
    std::vector<Index> next = starts;
    for (Index token = 0; token < op.tokens(); ++token) {
      if (cluster_of[token] >= 0) order[next[cluster_of[token]]++] = token;
    }
  }

  Range words(Index cluster) const { return {offsets[cluster], offsets[cluster + 1]}; }
  Range tokens(Index cluster) const { return {starts[cluster], starts[cluster + 1]}; }
};

struct Task {
  Index cluster;
  Range part;       // of the cluster's tokens going forward, of its words going backward
  Index first_row;  // backward: where the cluster's gradient goes
};

template <class Body>
void run_tasks(const Team& team, std::atomic<std::size_t>& taken, const std::vector<Task>& tasks,
               Body body) {
  for (std::size_t i = team.thread; i < tasks.size(); i = team.size + taken++) body(tasks[i]);
}

template <class T>
void forward(const Context& context, const ClusterSoftmaxForward& op) {
  const ClusterSoftmax& softmax = op.softmax;
  const Groups groups(softmax);
  require(groups.offsets[softmax.clusters()] == op.weight.shape[0],
          "offsets: expected the last to be the number of words");
  std::vector<Task> tasks;
  for (Index c = 0; c < softmax.clusters(); ++c) {
    const Index count = groups.tokens(c).size(), parts = ceil_div(count, kTaskTokens);
    for (Index part = 0; part < parts; ++part) tasks.push_back({c, split(count, part, parts), 0});
  }

  const Index dim = softmax.dim(), height = std::min(kTaskTokens, softmax.tokens());
  const Index* targets = softmax.targets.as<Index>();
  T *log_probs = op.log_probs.as<T>(), *directions = op.directions.as<T>();
  for (Index token = 0; token < softmax.tokens(); ++token) {
    if (targets[token] >= 0) continue;
    log_probs[token] = 0;
    if (directions) std::fill_n(directions + token * dim, dim, T{0});
  }

  const Gemm<T> gemm(context);
  const int threads = threads_for(context, softmax.hidden.size() * groups.largest / 4);
  const bool saved = softmax.residuals.present;
  const Index stride = saved ? softmax.residuals.shape[1] : groups.largest;
  const Scratch<T> gathered(height * dim, threads), unsaved(saved ? 0 : height * stride, threads);
  std::atomic<std::size_t> taken{0};
  parallel(threads, [&](const Team& team) {
    run_tasks(team, taken, tasks, [&](const Task& task) {
      const Range words = groups.words(task.cluster);
      const Index first = groups.starts[task.cluster] + task.part.begin, count = task.part.size();
      const Index* tokens = groups.order.data() + first;
      const T* weight = op.weight.as<T>() + words.begin * dim;
      T* rows = gathered.part(team.thread);
      T* logits = saved ? softmax.residuals.as<T>() + first * stride : unsaved.part(team.thread);

      for (Index i = 0; i < count; ++i) {
        std::copy_n(softmax.hidden.as<T>() + tokens[i] * dim, dim, rows + i * dim);
      }
      gemm.multiply({logits, stride, op.bias.as<T>() + words.begin}, along_depth(rows, dim),
                    along_depth(weight, dim), {count, words.size(), dim});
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
      gemm.multiply({rows, dim}, along_depth(logits, stride), across_depth(weight, dim),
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
  const Groups groups(softmax);
  std::vector<Task> tasks;
  Index rows = 0;
  for (Index c = 0; c < softmax.clusters(); ++c) {
    const Index count = groups.words(c).size(), tokens = groups.tokens(c).size();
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
      const Range tokens = groups.tokens(task.cluster);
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
  with_element_type(op.weight, [&](auto zero) { forward<decltype(zero)>(context, op); });
}

void cluster_softmax_backward(const Context& context, const ClusterSoftmaxBackward& op) {
  with_element_type(op.grad_weight, [&](auto zero) { backward<decltype(zero)>(context, op); });
}

}  // namespace charcnn
