#include "draw.h"

#include "cpu/clusters.h"
#include "cpu/softmax.h"

namespace charcnn {
namespace {

template <class T>
double total(const T* masses, Index count) {
  Vec<T> sums{};
  for (Index i = 0; i < count; i += kLanes<T>) sums += load(masses + i, count - i);
  return sum_lanes<T>(sums);
}

// One of `words`, or -1 if their logits have no softmax. `masses` is scratch, and may be `logits`.
template <class T>
Index choose(Range words, const T* logits, T* masses, double uniform) {
  Index first = 0, count = words.size();
  if (!(exponentiate(masses, logits, count).sum > 0)) return -1;
  // By halves: unlike a running sum, these are vectorised, and lose no word to rounding.
  while (count > 1) {
    const Index half = count / 2;
    const double lower = total(masses + first, half);
    const double upper = total(masses + first + half, count - half);
    const double point = uniform * (lower + upper);
    if (lower > 0 && (point < lower || upper == 0)) {
      uniform = point / lower, count = half;
    } else {
      uniform = (point - lower) / upper, first += half, count -= half;
    }
  }
  return words.begin + first;
}

void expect_all_drawn(const Draws& draws) {
  const Index* words = draws.words.as<Index>();
  if (std::count(words, words + draws.tokens(), -1) == 0) return;
  throw std::runtime_error("cannot sample: the logits hold nan or inf, or are all -inf");
}

template <class T>
void from_logits(const Context& context, const Draw& op) {
  const Index width = op.logits.shape[1];
  const int threads = threads_for(context, op.logits.size());
  const Scratch<T> masses(width, threads);
  parallel(threads, [&](const Team& team) {
    const Range mine = team.share(op.draws.tokens());
    for (Index token = mine.begin; token < mine.end; ++token) {
      op.draws.words.as<Index>()[token] =
          choose({0, width}, op.logits.as<T>() + token * width, masses.part(team.thread),
                 op.draws.uniforms.as<double>()[token]);
    }
  });
}

template <class T>
void from_clusters(const Context& context, const ClusterDraw& op) {
  const Clusters clusters(op.offsets);
  clusters.expect_words(op.weight.shape[0]);
  const Index* given = op.clusters.as<Index>();
  const std::vector<Index> cluster_of(given, given + op.draws.tokens());
  for (const Index cluster : cluster_of) expect_in_range(cluster, "cluster", clusters.count);
  const Groups groups(clusters.count, cluster_of);
  const std::vector<Task> tasks = groups.tasks();

  const int threads = threads_for(context, op.hidden.size() * clusters.largest / 4);
  const ClusterProduct<T> product(context, threads, op.hidden, op.weight, op.bias);
  const Scratch<T> scratch(std::min(kTaskTokens, op.draws.tokens()) * clusters.largest, threads);
  std::atomic<std::size_t> taken{0};
  parallel(threads, [&](const Team& team) {
    run_tasks(team, taken, tasks, [&](const Task& task) {
      const Range words = clusters.words(task.cluster);
      const Index* tokens = groups.order.data() + groups.first(task);
      T* line = scratch.part(team.thread);
      product.logits(team, line, words.size(), words, task, [=](Index i) { return tokens[i]; });
      for (Index i = 0; i < task.part.size(); ++i, line += words.size()) {
        op.draws.words.as<Index>()[tokens[i]] =
            choose(words, line, line, op.draws.uniforms.as<double>()[tokens[i]]);
      }
    });
  });
}

}  // namespace

void draw(const Context& context, const Draw& op) {
  with_element_type(op.logits, [&](auto zero) { from_logits<decltype(zero)>(context, op); });
  expect_all_drawn(op.draws);
}

void cluster_draw(const Context& context, const ClusterDraw& op) {
  with_element_type(op.hidden, [&](auto zero) { from_clusters<decltype(zero)>(context, op); });
  expect_all_drawn(op.draws);
}

}  // namespace charcnn
