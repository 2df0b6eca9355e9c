// No word is more probable than its cluster, so a cluster below a token's kth word is skipped. In
// each round every token visits its best remaining clusters, and the visits are grouped by cluster.
#include "cluster_topk.h"

#include "cpu/clusters.h"
#include "cpu/softmax.h"

namespace charcnn {
namespace {

constexpr Index kGrowth = 4;  // a token visits one cluster, then this many times more each round

template <class T>
struct Candidate {
  T value;
  Index label;
};

constexpr auto better = [](const auto& a, const auto& b) {
  if (a.value > b.value || a.value < b.value) return a.value > b.value;
  if (std::isnan(a.value) != std::isnan(b.value)) return std::isnan(a.value);
  return a.label < b.label;
};

// One token's progress. Its memory is reserved in advance, since a parallel section must not throw.
template <class T>
struct Search {
  std::vector<Candidate<T>> clusters;           // not visited yet
  std::vector<Candidate<T>> words;              // at most 2k, among them the k best so far
  T bar = -std::numeric_limits<T>::infinity();  // nothing below it is among the k best
  Index visits = 0;                             // in this round: the last of `clusters`

  void offer(Candidate<T> word, Index k) {
    words.push_back(word);
    if (Index(words.size()) == 2 * k) keep_best(k);
  }

  void keep_best(Index k) {
    if (Index(words.size()) < k) return;
    std::nth_element(words.begin(), words.begin() + k - 1, words.end(), better);
    words.resize(k);
    bar = words.back().value;
  }

  void plan(Index most) {
    clusters.resize(clusters.size() - visits);
    const auto hopeless = [&](const Candidate<T>& cluster) { return cluster.value < bar; };
    clusters.erase(std::remove_if(clusters.begin(), clusters.end(), hopeless), clusters.end());
    visits = std::min<Index>(most, clusters.size());
    std::nth_element(clusters.rbegin(), clusters.rbegin() + visits, clusters.rend(), better);
  }
};

template <class T>
class Searcher {
 public:
  Searcher(const Context& context, const ClusterTopK& op)
      : context_(context), op_(op), clusters_(op.offsets), searches_(op.tokens()) {
    clusters_.expect_words(op.words());
    std::vector<Index> useful;
    for (Index c = 0; c < clusters_.count; ++c) {
      const Range rows = clusters_.words(c);
      const auto reported = [](Index label) { return label >= 0; };
      if (std::any_of(labels() + rows.begin, labels() + rows.end, reported)) useful.push_back(c);
    }
    for (Index token = 0; token < op.tokens(); ++token) {
      Search<T>& search = searches_[token];
      search.words.reserve(2 * op.k());
      search.clusters.reserve(useful.size());
      for (const Index c : useful) search.clusters.push_back({first(token, c), c});
      search.plan(1);
    }
  }

  // Makes the planned visits and plans up to `next` more. False if none was planned.
  bool round(Index next) {
    std::vector<Index> token_of, cluster_of, first_visit;
    for (Index token = 0; token < op_.tokens(); ++token) {
      const Search<T>& search = searches_[token];
      first_visit.push_back(token_of.size());
      for (Index i = 0; i < search.visits; ++i) {
        token_of.push_back(token);
        cluster_of.push_back(search.clusters.rbegin()[i].label);
      }
    }
    if (token_of.empty()) return false;

    const Groups groups(clusters_.count, cluster_of);
    std::vector<Index> place_of(token_of.size());  // of a visit's log-probabilities
    Index size = 0;
    for (const Index visit : groups.order) {
      place_of[visit] = size;
      size += clusters_.words(cluster_of[visit]).size();
    }
    const std::vector<Task> tasks = groups.tasks();
    const int threads = threads_for(context_, size * op_.dim() / 4);
    const Scratch<T> log_probs(size), spare(clusters_.largest, threads);
    const ClusterProduct<T> product(context_, threads, op_.hidden, op_.weight, op_.bias);
    std::atomic<std::size_t> taken{0};

    parallel(threads, [&](const Team& team) {
      run_tasks(team, taken, tasks, [&](const Task& task) {
        const Index* visits = groups.order.data() + groups.first(task);
        const auto token = [&](Index i) { return token_of[visits[i]]; };
        const Range words = clusters_.words(task.cluster);
        T* output = log_probs.part() + place_of[visits[0]];
        product.logits(team, output, words.size(), words, task, token);
        normalise(task, token, output, spare.part(team.thread));
      });
      team.barrier();

      const Range mine = team.share(op_.tokens());
      for (Index token = mine.begin; token < mine.end; ++token) {
        Search<T>& search = searches_[token];
        for (Index visit = first_visit[token], left = search.visits; left > 0; ++visit, --left) {
          collect(search, cluster_of[visit], log_probs.part() + place_of[visit]);
        }
        search.keep_best(op_.k());
        search.plan(next);
        if (search.visits == 0) report(token);
      }
    });
    return true;
  }

 private:
  const Index* labels() const { return op_.labels.as<Index>(); }

  T first(Index token, Index cluster) const {
    return op_.first.as<T>()[token * clusters_.count + cluster];
  }

  // Turns a cluster's logits into log-probabilities, a row for each of the task's tokens.
  template <class Tokens>
  void normalise(const Task& task, Tokens token, T* output, T* spare) const {
    const Range words = clusters_.words(task.cluster);
    for (Index i = 0; i < task.part.size(); ++i) {
      T* line = output + i * words.size();
      const auto [peak, sum] = exponentiate(spare, line, words.size());
      const T best = first(token(i), task.cluster) - std::log(sum);
      for (Index word = 0; word < words.size(); ++word) line[word] = line[word] - peak + best;
    }
  }

  void collect(Search<T>& search, Index cluster, const T* log_probs) const {
    const Range words = clusters_.words(cluster);
    for (Index row = words.begin; row < words.end; ++row, ++log_probs) {
      if (*log_probs < search.bar || labels()[row] < 0) continue;
      search.offer({*log_probs, labels()[row]}, op_.k());
    }
  }

  // Once for each token: it leaves the search with no words.
  void report(Index token) {
    std::vector<Candidate<T>>& words = searches_[token].words;
    std::sort(words.begin(), words.end(), better);
    for (Index place = 0; place < Index(words.size()); ++place) {
      op_.values.as<T>()[token * op_.k() + place] = words[place].value;
      op_.indices.as<Index>()[token * op_.k() + place] = words[place].label;
    }
    words.clear();
  }

  const Context& context_;
  const ClusterTopK& op_;
  const Clusters clusters_;
  std::vector<Search<T>> searches_;
};

}  // namespace

void cluster_topk(const Context& context, const ClusterTopK& op) {
  with_element_type(op.bias, [&](auto zero) {
    using T = decltype(zero);
    std::fill_n(op.values.as<T>(), op.values.size(), -std::numeric_limits<T>::infinity());
    std::fill_n(op.indices.as<Index>(), op.indices.size(), -1);
    Searcher<T> searcher(context, op);
    for (Index next = kGrowth; searcher.round(next);) next *= kGrowth;
  });
}

}  // namespace charcnn
