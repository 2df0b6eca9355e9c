// The product is taken transposed, words x tokens. So the weights are read where they lie, and each
// lane of a vector keeps one token's running normaliser. Each thread owns a run of the vocabulary.
#include "cpu/scoring.h"

#include <limits>

#include "cpu/gemm.h"

namespace charcnn {
namespace {

constexpr Index kChunkTokens = 1024, kStripWords = 48;

// Takes one vector of tokens' logits, (words, stride) and still without the bias, into their
// normalisers.
template <class T>
void absorb(const T* logits, Index stride, const T* bias, Index words, T* peaks, T* sums) {
  const Vec<T> old_peak = load(peaks);
  Vec<T> peak = old_peak;
  for (Index word = 0; word < words; ++word) {
    peak = larger(load(logits + word * stride) + bias[word], peak);
  }
  Vec<T> sum{};
  for (Index word = 0; word < words; ++word) {
    __builtin_prefetch(logits + word * stride + kLanes<T>);
    sum += exp_of(load(logits + word * stride) + bias[word] - peak);
  }
  store(sums, load(sums) * exp_of(old_peak - peak) + sum);
  store(peaks, peak);
}

template <class T>
void score(const Context& context, const FullSoftmax& op) {
  const Index dim = op.dim(), chunks = ceil_div(op.tokens(), kChunkTokens);
  const Index most = round_up(ceil_div(op.tokens(), std::max<Index>(1, chunks)), kLanes<T>);
  const Index stride = most | kLanes<T>;  // an odd number of vectors spreads over the cache's sets
  const int threads = threads_for(context, (op.tokens() + 4) * op.weight.size() / kLanes<T>);
  const Gemm<T> gemm(context);
  const Scratch<T> hidden(gemm.packed_size(most, dim)), strips(kStripWords * stride, threads);
  const Scratch<T> peaks(most, threads), sums(most, threads);
  const T* bias = op.bias.as<T>();

  parallel(threads, [&](const Team& team) {
    const Range words = team.share(op.words(), 8);
    T *logits = strips.part(team.thread), *peak = peaks.part(team.thread);
    T* sum = sums.part(team.thread);
    for (Index first = 0; first < op.tokens(); first += most) {
      const Index tokens = std::min(most, op.tokens() - first),
                  columns = round_up(tokens, kLanes<T>);
      const Index* targets = op.targets.as<Index>() + first;
      T* log_probs = op.log_probs.as<T>() + first;
      const Range mine = team.share(tokens, kLanes<T>);
      gemm.pack(hidden.part(), mine.begin,
                along_depth(op.hidden.as<T>() + (first + mine.begin) * dim, dim), mine.size(), dim);
      team.barrier();

      // A finite start, so that a run of logits that are all -inf sums to 0.
      std::fill_n(peak, columns, std::numeric_limits<T>::lowest());
      std::fill_n(sum, columns, T{0});
      for (Index top = words.begin; top < words.end; top += kStripWords) {
        const Index rows = std::min(kStripWords, words.end - top);
        gemm.multiply_packed({logits, stride}, along_depth(op.weight, top), hidden.part(),
                             {rows, columns, dim});
        for (Index token = 0; token < tokens; ++token) {
          const std::size_t row = targets[token] - top;
          if (row < std::size_t(rows))
            log_probs[token] = logits[row * stride + token] + bias[top + row];
        }
        for (Index at = 0; at < columns; at += kLanes<T>) {
          absorb(logits + at, stride, bias + top, rows, peak + at, sum + at);
        }
      }
      team.barrier();

      for (Index token = mine.begin; token < mine.end; ++token) {
        T highest = peak[token];
        for (int t = 0; t < team.size; ++t) highest = std::max(highest, peaks.part(t)[token]);
        T total = 0;
        for (int t = 0; t < team.size; ++t) {
          total += sums.part(t)[token] * std::exp(peaks.part(t)[token] - highest);
        }
        log_probs[token] = targets[token] < 0 ? 0 : log_probs[token] - highest - std::log(total);
      }
    }
  });
}

}  // namespace

void score_targets(const Context& context, const FullSoftmax& op) {
  with_element_type(op.hidden, [&](auto zero) { score<decltype(zero)>(context, op); });
}

}  // namespace charcnn
