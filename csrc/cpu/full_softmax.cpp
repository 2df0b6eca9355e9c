// Each thread owns a run of the vocabulary, in blocks that fit its cache. For a chunk of tokens it
// makes two passes: logits and their exponentials, then, once all threads know the normalisers,
// the three gradients. The logits are computed once.
//
// A block of the weight's gradient is written only after that block's exponentials are read. If one
// chunk can hold all the tokens that way, `dim` of its rows therefore wait there.
#include "full_softmax.h"

#include "cpu/projection.h"
#include "cpu/scoring.h"
#include "cpu/softmax.h"

namespace charcnn {
namespace {

constexpr Index kScratchTokens = 400;  // rows of exponentials that get memory of their own

template <class T, class Products>
class Pass {
 public:
  Pass(const Context& context, const FullSoftmax& op)
      : op_(op),
        threads_(threads_for(context, (op.tokens() + 4) * op.weight.size() / kLanes<T>)),
        borrowed_(op.grad_weight.present && op.tokens() - op.dim() <= kScratchTokens ? op.dim()
                                                                                     : 0),
        chunks_(std::max<Index>(1, ceil_div(op.tokens() - borrowed_, kScratchTokens))),
        chunk_tokens_(ceil_div(op.tokens(), chunks_)),
        products_(context, {op.hidden.as<T>(), op.mask.as<T>(), op.weight, op.bias.as<T>(),
                            op.grad_hidden.as<T>(), op.grad_weight.as<T>(), op.words(), op.dim(),
                            chunk_tokens_, threads_}),
        blocks_(products_.blocks()),
        work_(chunk_tokens_ * kStride, threads_),
        kept_(std::max<Index>(0, chunk_tokens_ - borrowed_) * op.words()),
        normalisers_(chunk_tokens_, blocks_),
        totals_(chunk_tokens_) {}

  void run() const {
    prefer_huge_pages(op_.grad_weight.data, op_.grad_weight.size() * sizeof(T));
    parallel(threads_, [&](const Team& team) {
      const Range blocks = team.share(blocks_);
      for (Index chunk = 0; chunk < chunks_; ++chunk) {
        const Range tokens = split(op_.tokens(), chunk, chunks_), mine = team.share(tokens.size());
        products_.prepare(team, tokens);
        team.barrier();
        for (Index block = blocks.begin; block < blocks.end; ++block) {
          score_block(team, tokens, block);
        }
        team.barrier();
        for (Index row = mine.begin; row < mine.end; ++row) normalise(tokens.begin + row, row);
        team.barrier();

        // Backwards, because the last blocks are still in cache.
        for (Index block = blocks.end; block-- > blocks.begin;) {
          differentiate_block(team, tokens, block);
        }
        team.barrier();
        products_.finish(team, tokens);
        team.barrier();
      }
    });
  }

 private:
  static constexpr Index kStride = Products::kStride;

  Index target(Index token) const { return op_.targets.as<Index>()[token]; }

  // Where a row of a block's exponentials waits for the second pass.
  T* kept(Range words, Index row) const {
    const Index own_rows = chunk_tokens_ - borrowed_;
    return row < borrowed_
               ? op_.grad_weight.as<T>() + words.begin * borrowed_ + row * words.size()
               : kept_.part() + words.begin * own_rows + (row - borrowed_) * words.size();
  }

  void score_block(const Team& team, Range tokens, Index block) const {
    const Range words = products_.outputs_of(block);
    T* logits = work_.part(team.thread);
    products_.forward(team, tokens, block, logits);
    for (Index row = 0; row < tokens.size(); ++row) {
      const Index token = tokens.begin + row, column = target(token) - words.begin;
      T* line = logits + row * kStride;
      if (column >= 0 && column < words.size()) op_.log_probs.as<T>()[token] = line[column];
      normalisers_.part(block)[row] = exponentiate(kept(words, row), line, words.size());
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

  void differentiate_block(const Team& team, Range tokens, Index block) const {
    const Range words = products_.outputs_of(block);
    T* grads = work_.part(team.thread);
    T sums[kStride] = {};
    for (Index row = 0; row < tokens.size(); ++row) {
      const Index word = target(tokens.begin + row);
      const T scale = word < 0 ? 0 : op_.scale;
      const T factor = scale * normalisers_.part(block)[row].peak / totals_.part()[row];
      T* line = grads + row * kStride;
      scale_row(line, kept(words, row), words.size(), factor);
      if (word >= words.begin && word < words.end) line[word - words.begin] -= scale;
      add_scaled_to(sums, line, words.size());
    }

    if (op_.grad_bias.present) {
      T* grad_bias = op_.grad_bias.as<T>() + words.begin;
      if (tokens.begin > 0) add_scaled_to(sums, grad_bias, words.size());
      std::copy_n(sums, words.size(), grad_bias);
    }
    products_.backward(team, tokens, block, grads);
  }

  const FullSoftmax& op_;

  const int threads_;
  const Index borrowed_;  // rows of exponentials that wait in the weight's gradient
  const Index chunks_, chunk_tokens_;
  const Products products_;
  const Index blocks_;
  const Scratch<T> work_;                     // (tokens, kStride) for each thread
  const Scratch<T> kept_;                     // the other rows, block by block
  const Scratch<Normaliser<T>> normalisers_;  // (tokens) for each block
  const Scratch<T> totals_;                   // (tokens)
};

}  // namespace

void full_softmax(const Context& context, const FullSoftmax& op) {
  for (Index token = 0; token < op.tokens(); ++token) {
    const Index target = op.targets.as<Index>()[token];
    if (target != -1) expect_in_range(target, "target", op.words());
  }
  const bool training = op.grad_hidden.present || op.grad_weight.present || op.grad_bias.present;
  // With fewer tokens, most lanes would stand idle.
  if (!training && op.tokens() > kLanes<float> / 2) return score_targets(context, op);
  if (op.mask.present && op.weight.dtype == DType::float32 &&
      is_worth_skipping(context, op.mask.as<float>(), {op.tokens(), op.words(), op.dim()})) {
    return Pass<float, SparseProjection>(context, op).run();
  }
  with_element_type(op.hidden, [&](auto zero) {
    using T = decltype(zero);
    Pass<T, DenseProjection<T>>(context, op).run();
  });
}

}  // namespace charcnn
