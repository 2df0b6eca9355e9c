#include "topk.h"

#include "cpu/clusters.h"
#include "cpu/softmax.h"
#include "linear.h"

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

// One token's best words so far. Room for 2k must be reserved, since a parallel section must not
// throw.
template <class T>
struct Best {
  std::vector<Candidate<T>> words;              // among them the k best
  T bar = -std::numeric_limits<T>::infinity();  // nothing below it is among the k best

  // `values` are those of these rows of the weight.
  void offer(const TopK& op, Range rows, const T* values) {
    for (Index row = rows.begin; row < rows.end; ++row, ++values) {
      if (*values < bar || op.label(row) < 0) continue;
      words.push_back({*values, op.label(row)});
      if (Index(words.size()) == 2 * op.k()) keep(op.k());
    }
  }

  void keep(Index k) {
    if (Index(words.size()) < k) return;
    std::nth_element(words.begin(), words.begin() + k - 1, words.end(), better);
    words.resize(k);
    bar = words.back().value;
  }

  // After `keep`. It leaves no words, so a second call writes nothing.
  void report(const TopK& op, Index token, Normaliser<T> normaliser = {0, 1}) {
    std::sort(words.begin(), words.end(), better);
    const T log_sum = std::log(normaliser.sum);
    for (Index place = 0; place < Index(words.size()); ++place) {
      op.values.as<T>()[token * op.k() + place] = words[place].value - normaliser.peak - log_sum;
      op.indices.as<Index>()[token * op.k() + place] = words[place].label;
    }
    words.clear();
  }
};

template <class T>
void clear_results(const TopK& op) {
  std::fill_n(op.values.as<T>(), op.values.size(), -std::numeric_limits<T>::infinity());
  std::fill_n(op.indices.as<Index>(), op.indices.size(), -1);
}

// By the logits, since log-probabilities that differ can be rounded to one.
template <class T>
void rank_all(const Context& context, const TopK& op) {
  const Scratch<T> logits(op.tokens() * op.words());
  const Array output = array_at(logits.part(), op.hidden.dtype, {op.tokens(), op.words()});
  checked(matmul, context, {op.hidden, false, op.weight, true, op.bias, output});

  const int threads = op.tokens() > 1 ? threads_for(context, output.size()) : 1;
  std::vector<Best<T>> spare(threads);
  for (Best<T>& best : spare) best.words.reserve(2 * op.k());
  parallel(threads, [&](const Team& team) {
    Best<T> best = std::move(spare[team.thread]);  // away from the others' cache lines
    const Range mine = team.share(op.tokens());
    for (Index token = mine.begin; token < mine.end; ++token) {
      T* line = logits.part() + token * op.words();
      best.bar = -std::numeric_limits<T>::infinity();
      best.offer(op, {0, op.words()}, line);
      best.keep(op.k());
      best.report(op, token, exponentiate(line, line, op.words()));
    }
  });
}

// One token's progress through the clusters.
template <class T>
struct Search : Best<T> {
  std::vector<Candidate<T>> clusters;  // not visited yet
  Index visits = 0;                    // in this round: the last of `clusters`

  void plan(Index most) {
    clusters.resize(clusters.size() - visits);
    const auto hopeless = [&](const Candidate<T>& cluster) { return cluster.value < this->bar; };
    clusters.erase(std::remove_if(clusters.begin(), clusters.end(), hopeless), clusters.end());
    visits = std::min<Index>(most, clusters.size());
    std::nth_element(clusters.rbegin(), clusters.rbegin() + visits, clusters.rend(), better);
  }
};

// No word is more probable than its cluster, so a cluster below a token's kth word is skipped. In
// each round every token visits its best remaining clusters, and the visits are grouped by cluster.
template <class T>
class Searcher {
 public:
  Searcher(const Context& context, const ClusterTopK& op)
      : context_(context),
        op_(op.topk),
        first_(op.first),
        clusters_(op.offsets),
        searches_(op_.tokens()) {
    clusters_.expect_words(op_.words());
    std::vector<Index> useful;
    for (Index c = 0; c < clusters_.count; ++c) {
      const Range rows = clusters_.words(c);
      Index row = rows.begin;
      while (row < rows.end && op_.label(row) < 0) ++row;
      if (row < rows.end) useful.push_back(c);
    }
    for (Index token = 0; token < op_.tokens(); ++token) {
      Search<T>& search = searches_[token];
      search.words.reserve(2 * op_.k());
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
          search.offer(op_, clusters_.words(cluster_of[visit]), log_probs.part() + place_of[visit]);
        }
        search.keep(op_.k());
        search.plan(next);
        if (search.visits == 0) search.report(op_, token);
      }
    });
    return true;
  }

 private:
  T first(Index token, Index cluster) const {
    return first_.as<T>()[token * clusters_.count + cluster];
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

  const Context& context_;
  const TopK& op_;
  const Array& first_;
  const Clusters clusters_;
  std::vector<Search<T>> searches_;
};

}  // namespace

void topk(const Context& context, const TopK& op) {
  with_element_type(op.hidden, [&](auto zero) {
    clear_results<decltype(zero)>(op);
    rank_all<decltype(zero)>(context, op);
  });
}

void cluster_topk(const Context& context, const ClusterTopK& op) {
  with_element_type(op.topk.hidden, [&](auto zero) {
    using T = decltype(zero);
    clear_results<T>(op.topk);
    Searcher<T> searcher(context, op);
    for (Index next = kGrowth; searcher.round(next);) next *= kGrowth;
  });
}

}  // namespace charcnn
