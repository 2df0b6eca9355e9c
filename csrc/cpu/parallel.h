// Threads and scratch memory. Work is divided by thread number alone wherever threads sum into
// partial results, so a given thread count always gives the same bits.
#pragma once

#include <memory>
#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/machine.h"
#include "cpu/vec.h"

namespace charcnn {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// One of `parts` nearly equal pieces of [0, count), cut at multiples of `unit`.
inline Range split(Index count, Index part, Index parts, Index unit = 1) {
  const Index units = ceil_div(count, unit);
  return {std::min(count, units * part / parts * unit),
          std::min(count, units * (part + 1) / parts * unit)};
}

struct Team {
  int thread, size;

  Range share(Index count, Index unit = 1) const { return split(count, thread, size, unit); }

  void barrier() const {
    if (size > 1) {
#pragma omp barrier
    }
  }
};

// All of torch's threads, or one if the work (in vector operations) would not repay waking them.
// Any count in between would make OpenMP resize the pool that we share with torch.
inline int threads_for(const Context& context, Index work) {
  return work < 20000 ? 1 : std::max(context.threads, 1);
}

// Runs body(team) on at most `threads` threads. The body must not throw.
template <class Body>
void parallel([[maybe_unused]] int threads, Body body) {
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    body(Team{omp_get_thread_num(), omp_get_num_threads()});
    return;
  }
#endif
  body(Team{0, 1});
}

// Uninitialised scratch memory, aligned to a cache line, in `parts` of `count` elements each.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index count, Index parts = 1)
      : stride_(round_up(count, kLine / sizeof(T))),
        memory_(new T[stride_ * parts + kLine / sizeof(T)]) {
    data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<std::intptr_t>(memory_.get()), kLine));
    prefer_huge_pages(data_, stride_ * parts * sizeof(T));
  }

  T* part(Index number = 0) const { return data_ + number * stride_; }

 private:
  static constexpr Index kLine = 64;
  Index stride_;
  std::unique_ptr<T[]> memory_;
  T* data_;
};

}  // namespace charcnn
