// Each thread owns a run of the vocabulary, in blocks that fit its cache. For a chunk of tokens it
// makes two passes: logits and their exponentials, then, once all threads know the normalisers,
// the three gradients. The logits are computed once.
#include "full_softmax.h"

#include "cpu/gemm.h"
#include "cpu/softmax.h"

namespace charcnn {
namespace {

constexpr Index kChunkTokens = 360;
constexpr Index kBlockWords = 384;

template <class T>
class Pass {
 public:
  Pass(const Context& context, const FullSoftmax& op)
      : op_(op),
        gemm_(context),
        training_(op.grad_hidden.present || op.grad_weight.present || op.grad_bias.present),
        threads_(threads_for(context, (op.tokens() + 4) * op.weight.size() / kLanes<T>)),
        blocks_(std::min(round_up(ceil_div(op.words(), kBlockWords), threads_),
                         ceil_div(op.words(), kLanes<T>))),
        chunks_(std::max<Index>(1, ceil_div(op.tokens(), kChunkTokens))),
        chunk_tokens_(ceil_div(op.tokens(), chunks_)),
        logits_(chunk_tokens_ * kStride, training_ ? blocks_ : threads_),
        normalisers_(chunk_tokens_, blocks_),
        totals_(chunk_tokens_),
        grad_hidden_(op.grad_hidden.present ? chunk_tokens_ * op.dim() : 0, threads_),
        packed_hidden_(op.grad_weight.present ? gemm_.packed_size(op.dim(), chunk_tokens_) : 0) {}

  void run() const {
    prefer_huge_pages(op_.grad_weight.data, op_.grad_weight.size() * sizeof(T));
    parallel(threads_, [&](const Team& team) {
      const Range blocks = team.share(blocks_);
      for (Index chunk = 0; chunk < chunks_; ++chunk) {
        const Range tokens = split(op_.tokens(), chunk, chunks_), mine = team.share(tokens.size());
        for (Index block = blocks.begin; block < blocks.end; ++block) {
          score_block(tokens, block, logits_.part(training_ ? block : team.thread));
        }
        team.barrier();
        for (Index row = mine.begin; row < mine.end; ++row) normalise(tokens.begin + row, row);
        if (op_.grad_weight.present) {
          const Range part = team.share(op_.dim(), kLanes<T>);
          gemm_.pack(packed_hidden_.part(), part.begin,
                     across_depth(hidden(tokens.begin) + part.begin, op_.dim()), part.size(),
                     tokens.size());
        }
        team.barrier();
        if (!training_) continue;

        T* grad_hidden = grad_hidden_.part(team.thread);
        if (op_.grad_hidden.present) std::fill_n(grad_hidden, tokens.size() * op_.dim(), T{0});
        // Backwards, because the last blocks are still in cache.
        for (Index block = blocks.end; block-- > blocks.begin;) {
          differentiate_block(tokens, block, grad_hidden, chunk > 0);
        }
        if (!op_.grad_hidden.present) continue;
        team.barrier();
        const Index offset = mine.begin * op_.dim(), count = mine.size() * op_.dim();
        T* total = op_.grad_hidden.as<T>() + tokens.begin * op_.dim() + offset;
        std::copy_n(grad_hidden_.part(0) + offset, count, total);
        for (int t = 1; t < team.size; ++t) {
          add_scaled_to(total, grad_hidden_.part(t) + offset, count);
        }
      }
    });
  }

 private:
  // Not a power of two, so that a block's rows spread over the cache's sets.
  static constexpr Index kStride = kBlockWords + kLanes<T>;

  Range words_of(Index block) const { return split(op_.words(), block, blocks_, kLanes<T>); }
  Index target(Index token) const { return op_.targets.as<Index>()[token]; }
  const T* hidden(Index token) const { return op_.hidden.as<T>() + token * op_.dim(); }
  const T* weight(Index word) const { return op_.weight.as<T>() + word * op_.dim(); }

  void score_block(Range tokens, Index block, T* logits) const {
    const Range words = words_of(block);
    gemm_.multiply({logits, kStride, op_.bias.as<T>() + words.begin},
                   along_depth(hidden(tokens.begin), op_.dim()),
                   along_depth(weight(words.begin), op_.dim()),
                   {tokens.size(), words.size(), op_.dim()});
    for (Index row = 0; row < tokens.size(); ++row) {
      const Index token = tokens.begin + row, column = target(token) - words.begin;
      T* line = logits + row * kStride;
      if (column >= 0 && column < words.size()) op_.log_probs.as<T>()[token] = line[column];
      normalisers_.part(block)[row] = exponentiate(line, words.size());
    }
  }

  void normalise(Index token, Index row) const {
    Normaliser<T> total{std::numeric_limits<T>::lowest(), 0};
    for (Index block = 0; block < blocks_; ++block) {
      total.peak = std::max(total.peak, normalisers_.part(block)[row].peak);
    }
    for (Index block = 0; block < blocks_; ++block) {
      Normaliser<T>& part = normalisers_.part(block)[row];
      // From here on, `peak` holds the factor from the block's scale to the row's.
      part.peak = std::exp(part.peak - total.peak);
      total.sum += part.sum * part.peak;
    }
    totals_.part()[row] = total.sum;
    T& log_prob = op_.log_probs.as<T>()[token];
    log_prob = target(token) < 0 ? 0 : log_prob - total.peak - std::log(total.sum);
  }

  void differentiate_block(Range tokens, Index block, T* grad_hidden, bool accumulate) const {
    const Range words = words_of(block);
    const Index dim = op_.dim();
    T* grads = logits_.part(block);
    T sums[kStride] = {};
    for (Index row = 0; row < tokens.size(); ++row) {
      const Index word = target(tokens.begin + row);
      const T scale = word < 0 ? 0 : op_.scale;
      const T factor = scale * normalisers_.part(block)[row].peak / totals_.part()[row];
      T* line = grads + row * kStride;
      scale_row(line, line, words.size(), factor);
      if (word >= words.begin && word < words.end) line[word - words.begin] -= scale;
      add_scaled_to(sums, line, words.size());
    }

    if (op_.grad_bias.present) {
      T* grad_bias = op_.grad_bias.as<T>() + words.begin;
      if (accumulate) add_scaled_to(sums, grad_bias, words.size());
      std::copy_n(sums, words.size(), grad_bias);
    }
    if (op_.grad_hidden.present) {
      gemm_.multiply(Output<T>{grad_hidden, dim}.accumulating(), along_depth(grads, kStride),
                     across_depth(weight(words.begin), dim), {tokens.size(), dim, words.size()});
    }
    if (op_.grad_weight.present) {
      const Output<T> grad_weight{op_.grad_weight.as<T>() + words.begin * dim, dim};
      gemm_.multiply_packed(grad_weight.accumulating(accumulate), across_depth(grads, kStride),
                            packed_hidden_.part(), {words.size(), dim, tokens.size()});
    }
  }

  const FullSoftmax& op_;
  const Gemm<T> gemm_;
  const bool training_;
  const int threads_;
  const Index blocks_, chunks_, chunk_tokens_;
  const Scratch<T> logits_;                   // (tokens, kStride) for each block, or each thread
  const Scratch<Normaliser<T>> normalisers_;  // (tokens) for each block
  const Scratch<T> totals_;                   // (tokens)
  const Scratch<T> grad_hidden_;              // (tokens, dim) for each thread
  const Scratch<T> packed_hidden_;
};

}  // namespace

void full_softmax(const Context& context, const FullSoftmax& op) {
  for (Index token = 0; token < op.tokens(); ++token) {
    const Index target = op.targets.as<Index>()[token];
    if (target != -1) expect_in_range(target, "target", op.words());
  }
  with_element_type(op.weight, [&](auto zero) { Pass<decltype(zero)>(context, op).run(); });
}

}  // namespace charcnn
