// What the hierarchical softmax's kernels share. Work is grouped by cluster, so a cluster's weights
// are read once for all who want them. Tasks write to separate memory, so threads may take them in
// any order.
#pragma once

#include <atomic>

#include "cpu/gemm.h"
#include "cpu/parallel.h"

namespace charcnn {

inline constexpr Index kTaskTokens = 96;

// Cluster c owns rows offsets[c] to offsets[c + 1] of the weight.
struct Clusters {
  const Index* offsets;
  Index count, largest = 0;

  explicit Clusters(const Array& array) : offsets(array.as<Index>()), count(array.shape[0] - 1) {
    require(offsets[0] == 0 && std::is_sorted(offsets, offsets + count + 1),
            "offsets: expected a rising sequence from 0");
    for (Index c = 0; c < count; ++c) largest = std::max(largest, words(c).size());
  }

  Range words(Index cluster) const { return {offsets[cluster], offsets[cluster + 1]}; }

  void expect_words(Index words) const {
    require(offsets[count] == words, "offsets: expected the last to be the number of words");
  }
};

struct Task {
  Index cluster;
  Range part;           // of the cluster's items or of its words
  Index first_row = 0;  // of the cluster's results
};

// Items in the stable order of their clusters, without those whose cluster is -1.
struct Groups {
  std::vector<Index> starts;  // cluster c's items are order[starts[c]] to order[starts[c + 1]]
  std::vector<Index> order;

  Groups(Index clusters, const std::vector<Index>& cluster_of) : starts(clusters + 1, 0) {
    for (const Index cluster : cluster_of) starts[cluster + 1] += cluster >= 0;
    for (Index c = 0; c < clusters; ++c) starts[c + 1] += starts[c];
    order.resize(starts.back());
    std::vector<Index> next = starts;
    for (Index item = 0; item < Index(cluster_of.size()); ++item) {
      if (cluster_of[item] >= 0) order[next[cluster_of[item]]++] = item;
    }
  }

  Range items(Index cluster) const { return {starts[cluster], starts[cluster + 1]}; }

  // Where a task's items begin in `order`.
  Index first(const Task& task) const { return starts[task.cluster] + task.part.begin; }

  // Each cluster's items, at most kTaskTokens at a time.
  std::vector<Task> tasks() const {
    std::vector<Task> all;
    for (Index c = 0; c + 1 < Index(starts.size()); ++c) {
      const Index count = items(c).size(), parts = ceil_div(count, kTaskTokens);
      for (Index part = 0; part < parts; ++part) all.push_back({c, split(count, part, parts)});
    }
    return all;
  }
};

// A cluster's logits for a task's tokens, whose hidden rows each thread first copies together.
template <class T>
class ClusterProduct {
 public:
  ClusterProduct(const Context& context, int threads, const Array& hidden, const Array& weight,
                 const Array& bias)
      : gemm_(context),
        hidden_(hidden),
        weight_(weight),
        bias_(bias),
        gathered_(std::min(kTaskTokens, hidden.shape[0]) * hidden.shape[1], threads) {}

  T* gathered(const Team& team) const { return gathered_.part(team.thread); }

  // `token(i)` is the task's ith row of `hidden`.
  template <class Tokens>
  void logits(const Team& team, T* output, Index stride, Range words, const Task& task,
              Tokens token) const {
    const Index dim = hidden_.shape[1], count = task.part.size();
    T* rows = gathered(team);
    for (Index i = 0; i < count; ++i) {
      std::copy_n(hidden_.as<T>() + token(i) * dim, dim, rows + i * dim);
      copy_bias(output + i * stride, words);
    }
    gemm_.multiply(Output<T>{output, stride}.accumulating(), along_depth(rows, dim),
                   along_depth(weight_, words.begin), {count, words.size(), dim});
  }

 private:
  // Widening all of a half-precision bias would take longer than a few clusters' products.
  void copy_bias(T* to, Range words) const {
    AnyFactor(bias_, true).visit<T>([=](auto bias) {
      for (Index i = 0, left = words.size(); left > 0; i += kLanes<T>, left -= kLanes<T>) {
        store(to + i, load_as<T>(bias.data + words.begin + i, left), left);
      }
    });
  }

  const Gemm<T> gemm_;
  const Array &hidden_, &weight_, &bias_;
  const Scratch<T> gathered_;
};

template <class Body>
void run_tasks(const Team& team, std::atomic<std::size_t>& taken, const std::vector<Task>& tasks,
               Body body) {
  for (std::size_t i = team.thread; i < tasks.size(); i = team.size + taken++) body(tasks[i]);
}

}  // namespace charcnn
