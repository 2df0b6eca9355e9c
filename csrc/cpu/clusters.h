// What the hierarchical softmax's kernels share. Work is grouped by cluster, so a cluster's weights
// are read once for all who want them. Tasks write to separate memory, so threads may take them in
// any order.
#pragma once

#include <atomic>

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

template <class Body>
void run_tasks(const Team& team, std::atomic<std::size_t>& taken, const std::vector<Task>& tasks,
               Body body) {
  for (std::size_t i = team.thread; i < tasks.size(); i = team.size + taken++) body(tasks[i]);
}

}  // namespace charcnn
