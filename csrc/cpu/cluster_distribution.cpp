// Threads divide the tokens, and finish each cluster of a token while it is in cache.
#include "cluster_distribution.h"

#include "cpu/clusters.h"
#include "cpu/softmax.h"

namespace charcnn {
namespace {

// One cluster for one token.
template <class T>
struct Piece {
  Index size;
  Index row, cell;     // where the token begins in (tokens, words); its place in (tokens, clusters)
  Index column;        // where the cluster begins among the logits
  const Index* words;  // their ids
  const T* powers;     // exp(logit - peak)
  Normaliser<T> normaliser;
};

template <class T, class Body>
void for_each_piece(const Context& context, const ClusterLogits& op, const Array& output,
                    Body body) {
  const Clusters clusters(op.offsets);
  clusters.expect_words(op.words());
  const Index* row_words = op.row_words.as<Index>();
  for (Index row = 0; row < op.words(); ++row) expect_in_range(row_words[row], "word", op.words());
  prefer_huge_pages(output.data, output.size() * sizeof(T));

  const int threads = threads_for(context, op.logits.size());
  const Scratch<T> scratch(clusters.largest, threads);
  parallel(threads, [&](const Team& team) {
    const Range mine = team.share(op.tokens());
    T* powers = scratch.part(team.thread);
    for (Index token = mine.begin; token < mine.end; ++token) {
      for (Index c = 0, row = token * op.words(); c < clusters.count; ++c) {
        const Range words = clusters.words(c);
        body(Piece<T>{words.size(), row, token * clusters.count + c, words.begin,
                      row_words + words.begin, powers,
                      exponentiate(powers, op.logits.as<T>() + row + words.begin, words.size())});
      }
    }
  });
}

template <class T>
void forward(const Context& context, const ClusterDistributionForward& op) {
  for_each_piece<T>(context, op.second, op.log_probs, [&](const Piece<T> piece) {
    const auto [peak, sum] = piece.normaliser;
    const T* logits = op.second.logits.as<T>() + piece.row + piece.column;
    T* log_probs = op.log_probs.as<T>() + piece.row;
    const T best = op.first.as<T>()[piece.cell] - std::log(sum);
    for (Index i = 0; i < piece.size; ++i) log_probs[piece.words[i]] = logits[i] - peak + best;
  });
}

template <class T>
void backward(const Context& context, const ClusterDistributionBackward& op) {
  for_each_piece<T>(context, op.second, op.grad_logits, [&](const Piece<T> piece) {
    const T* grad = op.grad_log_probs.as<T>() + piece.row;
    T* grad_logits = op.grad_logits.as<T>() + piece.row + piece.column;
    double total = 0;
    for (Index i = 0; i < piece.size; ++i) total += grad_logits[i] = grad[piece.words[i]];
    op.grad_first.as<T>()[piece.cell] = total;
    add_scaled_to<T>(grad_logits, piece.powers, piece.size, -total / piece.normaliser.sum);
  });
}

}  // namespace

void cluster_distribution_forward(const Context& context, const ClusterDistributionForward& op) {
  with_element_type(op.log_probs, [&](auto zero) { forward<decltype(zero)>(context, op); });
}

void cluster_distribution_backward(const Context& context, const ClusterDistributionBackward& op) {
  with_element_type(op.grad_logits, [&](auto zero) { backward<decltype(zero)>(context, op); });
}

}  // namespace charcnn
