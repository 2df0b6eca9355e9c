// Runs CUDA kernels on the host. Blocks run one after another, in an order that changes with every
// launch; a block's threads are fibers, which take turns at barriers and shuffles.
//
// The kernels are compiled with -fsanitize=thread but linked to the hooks at the end of this file,
// which therefore see every load and store. A launch fails, before the access happens, if a thread
//   - touches memory outside the call's tensors and workspace,
//   - reads shared memory that its block has not written,
//   - meets another thread's write to shared memory, or overwrites its read, with no barrier
//     in between, or
//   - waits at a barrier or shuffle that the others do not reach.
#undef _FORTIFY_SOURCE  // it forbids a longjmp between stacks
#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

dim3 threadIdx, blockIdx;

// `__shared__` is `static`, so shared memory is this module's zero-initialised data.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];

namespace shim {
namespace {

constexpr int kLanes = 32, kMaxThreads = 1024, kSeveral = -1;
constexpr std::size_t kStackBytes = 1 << 16, kMaxParameterBytes = 4096;

struct Range {
  std::uintptr_t begin = 0, size = 0;

  Range() = default;
  Range(const void* data, std::size_t size)
      : begin(reinterpret_cast<std::uintptr_t>(data)), size(size) {}
  bool holds(std::uintptr_t address, std::size_t bytes) const {
    return address - begin < size && address - begin + bytes <= size;
  }
};

enum class State { ready, at_barrier, at_shuffle, done, failed };

struct Fiber {
  jmp_buf resume;
  std::vector<char> stack = std::vector<char>(kStackBytes);
  State state;
  int line;
  std::uint64_t brought;
};

// The last accesses to four bytes of shared memory. An epoch lasts from one barrier to the next.
struct Shadow {
  std::uint64_t written = 0, read = 0;
  int writer = 0, reader = 0;
};

std::vector<Fiber*> fibers;
Fiber* current;  // null outside kernels
jmp_buf scheduler;
void (*body)(void*);
void* closure;
std::uint64_t exchanged[kMaxThreads], epoch, first_epoch;
std::vector<Shadow> shadows;
std::vector<Range> buffers;
Range parameters;
std::string error, ignored_file;
int ignored_line;
unsigned block_limit = ~0u;
std::mt19937 generator;

void wait(State state, int line) {
  current->state = state;
  current->line = line;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  while (true) {
    wait(State::done, 0);
    body(closure);
  }
}

// A fiber begins with makecontext. It then switches by longjmp, which needs no system call.
void start(Fiber* fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber->stack.data();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  current = fiber;
  if (!_setjmp(scheduler)) setcontext(&context);
  current = nullptr;
}

__attribute__((noinline)) void resume(int thread) {
  current = fibers[thread];
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(current->resume, 1);
  current = nullptr;
}

// If any of these threads waits in this state, all must, at one line; they are then made ready.
bool release(int first, int count, State state) {
  const auto begin = fibers.begin() + first, end = begin + count;
  const auto one = std::find_if(begin, end, [&](Fiber* fiber) { return fiber->state == state; });
  if (one == end) return false;
  const int line = (*one)->line;
  if (!std::all_of(begin, end, [&](Fiber* f) { return f->state == state && f->line == line; })) {
    if (error.empty()) error = "not every thread reached line " + std::to_string(line);
    return false;
  }
  for (int thread = first; thread < first + count; ++thread) {
    fibers[thread]->state = State::ready;
    exchanged[thread] = fibers[thread]->brought;
  }
  return true;
}

void run_block(int threads, bool reversed) {
  first_epoch = epoch + 1;
  for (int thread = 0; thread < threads; ++thread) fibers[thread]->state = State::ready;
  const int flip = reversed ? kLanes - 1 : 0;
  do {
    ++epoch;
    for (int i = 0; i < threads; i += kLanes) {
      const int first = reversed ? threads - kLanes - i : i;
      do {
        for (int lane = 0; lane < kLanes; ++lane) resume(first + (lane ^ flip));
      } while (release(first, kLanes, State::at_shuffle));
    }
  } while (release(0, threads, State::at_barrier));
  for (int thread = 0; thread < threads; ++thread) {
    if (fibers[thread]->state != State::done) start(fibers[thread]);
  }
}

bool in_buffers(std::uintptr_t address, std::size_t bytes) {
  for (const Range& buffer : buffers) {
    if (buffer.holds(address, bytes)) return true;
  }
  return false;
}

void touch_shared(Shadow& shadow, bool write) {
  const int thread = threadIdx.x;
  if (shadow.written == epoch && shadow.writer != thread) fail("race in shared memory");
  if (write) {
    if (shadow.read == epoch && shadow.reader != thread) fail("race in shared memory");
    shadow.written = epoch, shadow.writer = thread;
  } else {
    if (shadow.written < first_epoch) fail("race in shared memory, or a read before any write");
    shadow.reader = shadow.read == epoch && shadow.reader != thread ? kSeveral : thread;
    shadow.read = epoch;
  }
}

inline void touch(const void* pointer, std::size_t bytes, bool write) {
  if (!current || pointer == &threadIdx || pointer == &blockIdx) return;
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  if (const Range shared(__bss_start, _end - __bss_start); shared.holds(address, bytes)) {
    const std::size_t offset = address - shared.begin;
    for (std::size_t i = offset / 4; i * 4 < offset + bytes; ++i) touch_shared(shadows[i], write);
    return;
  }
  if (Range(current->stack.data(), kStackBytes).holds(address, bytes)) return;
  const Range constants(__ehdr_start, __bss_start - __ehdr_start);
  if (!write && (parameters.holds(address, bytes) || constants.holds(address, bytes))) return;
  if (!in_buffers(address, bytes)) fail(write ? "write out of bounds" : "read out of bounds");
}

}  // namespace

cudaError_t run(const cudaLaunchConfig_t& config, void (*thread)(void*), void* thread_closure,
                std::size_t parameter_bytes) {
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  error.clear();
  if (!blocks || !threads || threads > kMaxThreads || threads % kLanes ||
      parameter_bytes > kMaxParameterBytes) {
    error = "invalid configuration";
    return cudaErrorLaunchFailure;
  }
  body = thread, closure = thread_closure, parameters = {closure, parameter_bytes};
  shadows.resize((_end - __bss_start) / 4 + 1);
  while (fibers.size() < threads) start(fibers.emplace_back(new Fiber));

  std::vector<unsigned> order(std::min(blocks, block_limit));
  std::iota(order.begin(), order.end(), blocks - order.size());
  std::shuffle(order.begin(), order.end(), generator);
  for (unsigned block : order) {
    blockIdx.x = block;
    run_block(threads, generator() % 2);
  }
  return error.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

void barrier(const char* file, int line) {
  if (line == ignored_line && std::strcmp(file, ignored_file.c_str()) == 0) return;
  wait(State::at_barrier, line);
}

std::uint64_t exchange(unsigned mask, std::uint64_t value, int source_lane, int line) {
  if (mask != ~0u) fail("only whole warps can shuffle here");
  current->brought = value;
  wait(State::at_shuffle, line);
  return exchanged[threadIdx.x / kLanes * kLanes + source_lane];
}

unsigned ballot(unsigned mask, bool vote, int line) {
  exchange(mask, vote, 0, line);
  const std::uint64_t* votes = exchanged + threadIdx.x / kLanes * kLanes;
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= votes[lane] << lane;
  return bits;
}

// As on a GPU, the other threads go on for now. A fault among them outranks an assert.
void fail(const char* message) {
  Fiber* fiber = std::exchange(current, nullptr);
  if (error.empty() || error.rfind("device-side assert", 0) == 0) error = message;
  fiber->state = State::failed;
  _longjmp(scheduler, 1);
}

}  // namespace shim

const char* cudaGetErrorString(cudaError_t) { return shim::error.c_str(); }

cudaError_t cudaMemsetAsync(void* data, int byte, std::size_t bytes, cudaStream_t) {
  if (!shim::in_buffers(reinterpret_cast<std::uintptr_t>(data), bytes)) {
    shim::error = "memset out of bounds";
    return cudaErrorLaunchFailure;
  }
  std::memset(data, byte, bytes);
  return cudaSuccess;
}

extern "C" {

#pragma GCC visibility push(default)
void shim_forget_buffers() { shim::buffers.clear(); }
void shim_add_buffer(void* data, std::size_t bytes) { shim::buffers.emplace_back(data, bytes); }
// Treats one __syncthreads() as removed.
void shim_ignore_barrier(const char* file, int line) {
  shim::ignored_file = file, shim::ignored_line = line;
}
// Runs only the last blocks of a larger grid, which reach the far end of a huge tensor.
void shim_limit_blocks(unsigned blocks) { shim::block_limit = blocks; }
#pragma GCC visibility pop

#define HOOKS(bytes)                                                       \
  void __tsan_read##bytes(void* data) { shim::touch(data, bytes, false); } \
  void __tsan_write##bytes(void* data) { shim::touch(data, bytes, true); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(void* data, std::size_t bytes) { shim::touch(data, bytes, false); }
void __tsan_write_range(void* data, std::size_t bytes) { shim::touch(data, bytes, true); }
void __tsan_vptr_update(void*, void*) {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_init() {}
}
