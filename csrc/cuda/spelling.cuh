// A batch of words in terms of "slots", the rows of the convolution's table: one for each character
// that occurs, in the order of their ids. How many there are is known only on the device.
#pragma once

#include "char_conv.h"
#include "cuda/device.cuh"

namespace charcnn {
namespace {

// Both stand for a zero vector, but a window over kMasked does not count.
constexpr int kMasked = 0, kZeroSlot = 1, kFirstCharacter = 2;
constexpr int kFewSlots = 64;          // enough for most alphabetic text
constexpr Index kWordsToShare = 2048;  // with fewer, finding the repeated ones does not pay

// A word's windows lie within [begin, end). Positions [run_begin, run_end) hold one slot, so the
// first window inside them stands for all.
struct Span {
  int begin, end, run_begin, run_end;
};

// The arrays lie in the op's notes, where the backward pass finds them again.
struct Spelling {
  const Index* ids;  // (words, given)
  Index words, num_chars, padding_idx;
  int given, length, edge, stride;
  bool masked;
  bool shares;   // only one "original" of equal words is computed
  int capacity;  // the most slots that a batch of this shape can need

  int *used, *originals;  // how many slots and originals there are
  int* id_of;             // (capacity); -1 for a zero vector
  int* slots;             // (words, stride)
  Span* spans;            // (words)
  int* original_of;       // (words)
  int* listed;            // (originals): which words they are

  explicit Spelling(const CharConv& conv)
      : ids(conv.ids.as<Index>()),
        words(conv.words()),
        num_chars(conv.num_chars()),
        padding_idx(conv.padding_idx),
        given(conv.ids.shape[1]),
        length(conv.length()),
        edge(conv.conv_padding),
        stride(conv.padded_length()),
        masked(conv.mask_padding && conv.padding_idx >= 0),
        shares(words >= kWordsToShare) {
    require(std::max(num_chars, words) < INT_MAX / 2, "too many characters or words");
    capacity =
        kFirstCharacter + (numbers_all() ? num_chars : std::min(num_chars, conv.ids.size() + 1));
    const Index needed = 2 + capacity + words * (stride + 6);
    expect(conv.notes, "notes", DType::int32, {std::max(needed, conv.notes.size())});
    used = conv.notes.as<int>(), originals = used + 1, id_of = used + 2;
    slots = id_of + capacity;
    original_of = slots + words * stride, listed = original_of + words;
    spans = reinterpret_cast<Span*>(listed + words);
  }

  // A small alphabet has a slot for every character, which saves finding those that occur.
  __host__ __device__ bool numbers_all() const { return kFirstCharacter + num_chars <= kFewSlots; }

  CHARCNN_INLINE int computed_words() const { return shares ? *originals : words; }
  CHARCNN_INLINE int computed_word(int i) const { return shares ? listed[i] : i; }

  CHARCNN_INLINE Index id_at(Index word, int i) const {
    if (i >= given) return padding_idx;
    const Index id = ids[word * given + i];
    CHARCNN_ASSERT(id >= 0 && id < num_chars, "character id out of range");
    return id;
  }
};

// A thread an id.
__global__ void __launch_bounds__(kThreads) mark_characters(const Spelling batch, int* slot_of) {
  if (thread_in_grid() >= batch.words * batch.given) return;
  const Index id = batch.id_at(thread_in_grid() / batch.given, thread_in_grid() % batch.given);
  // All write the same value. A warp's stores to one address merge; atomics would queue.
  if (!slot_of[id]) slot_of[id] = 1;
}

// One block.
__global__ void __launch_bounds__(kThreads) number_characters(const Spelling batch, int* slot_of) {
  const auto occurs = [&](Index id) { return slot_of[id] || id == batch.padding_idx; };
  const Index characters = running_sum(batch.num_chars, occurs, [&](Index id, Index before) {
    if (!occurs(id)) return;
    slot_of[id] = kFirstCharacter + before;
    batch.id_of[kFirstCharacter + before] = id;
  });
  if (threadIdx.x < kFirstCharacter) batch.id_of[threadIdx.x] = -1;
  if (threadIdx.x == 0) *batch.used = kFirstCharacter + characters;
}

// An open-addressed set with twice as many places as there are words. A place holds a word plus
// one, or 0. The first of equal words to arrive is the original. A whole warp calls this.
CHARCNN_INLINE int find_original(const Spelling& batch, int* set, int word) {
  const auto mix = [](unsigned x) { return x *= 0x9e3779b1, x ^= x >> 15, x * 0x85ebca6b; };
  unsigned hash = 0;
  for (int i = lane(); i < batch.given; i += kLanes) hash += mix(mix(i) + batch.id_at(word, i));
  const unsigned places = 2 * batch.words;
  for (unsigned place = mix(warp_sum(hash)) % places;; place = (place + 1) % places) {
    int held = lane() == 0 ? set[place] : 0;  // a stale 0 costs only an atomic
    if (lane() == 0 && !held) held = atomicCAS(set + place, 0, word + 1);
    held = __shfl_sync(kAllLanes, held, 0);
    if (!held) return word;
    bool differs = false;
    for (int i = lane(); i < batch.given; i += kLanes) {
      differs |= batch.id_at(word, i) != batch.id_at(held - 1, i);
    }
    if (!__ballot_sync(kAllLanes, differs)) return held - 1;
  }
}

// A warp a word. Without a `set`, every word is an original, in order.
__global__ void __launch_bounds__(kThreads)
    spell_words(const Spelling batch, const int* slot_of, int* set) {
  const Index word = warp_in_grid();
  if (word == batch.words) {
    if (lane() == 0 && !set) *batch.originals = batch.words;
    if (slot_of) return;
    if (lane() == 0) *batch.used = batch.capacity;
    for (int slot = lane(); slot < batch.capacity; slot += kLanes) {
      batch.id_of[slot] = max(slot - kFirstCharacter, -1);
    }
  }
  if (word >= batch.words) return;
  const int length = batch.length, edge = batch.edge;

  // [first, last) is what remains once the filler is stripped from both ends.
  const Index filler =
      batch.masked || length == 0 ? batch.padding_idx : batch.id_at(word, length - 1);
  int from_first = 0, last = 0;
  for (int i = lane(); i < length; i += kLanes) {
    if (batch.id_at(word, i) != filler) from_first = max(from_first, length - i), last = i + 1;
  }
  const int first = length - warp_max(from_first);
  last = warp_max(last);

  for (int position = lane(); position < batch.stride; position += kLanes) {
    const int i = position - edge;
    const Index id = i >= 0 && i < length ? batch.id_at(word, i) : -1;
    int slot = id < 0 ? kZeroSlot : slot_of ? slot_of[id] : kFirstCharacter + id;
    if (batch.masked && id == filler) slot = i >= first && i < last ? kMasked : kZeroSlot;
    batch.slots[word * batch.stride + position] = slot;
  }
  const int original = set ? find_original(batch, set, word) : word;
  if (lane() > 0) return;
  batch.spans[word] = batch.masked ? Span{first, first < last ? last + 2 * edge : first, -1, -1}
                                   : Span{0, batch.stride, last + edge, length + edge};
  batch.original_of[word] = original;
  if (original == word) batch.listed[set ? atomicAdd(batch.originals, 1) : word] = word;
}

void spell(const Context& context, const Spelling& batch) {
  int *slot_of = nullptr, *set = nullptr;
  if (!batch.numbers_all()) {
    slot_of = zero(context, scratch<int>(context, batch.num_chars), batch.num_chars);
    launch(context, mark_characters, ceil_div(batch.words * batch.given, kThreads), batch, slot_of);
    launch(context, number_characters, 1, batch, slot_of);
  }
  if (batch.shares && !context.deterministic) {
    set = zero(context, scratch<int>(context, 2 * batch.words), 2 * batch.words);
    zero(context, batch.originals, 1);
  }
  launch(context, spell_words, batch.words / kWarps + 1, batch, slot_of, set);
}

// A block a word: calls write(feature, read(feature)), with several reads in flight.
template <class Read, class Write>
CHARCNN_INLINE void for_each_feature(int features, Read read, Write write) {
  constexpr int kInFlight = 8;
  for (int first = threadIdx.x; first < features; first += kInFlight * kThreads) {
    decltype(read(0)) values[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < features) values[i] = read(first + i * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < features) write(first + i * kThreads, values[i]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    copy_originals(const Spelling batch, int features, T* rows) {
  const Index word = blockIdx.x, original = batch.original_of[word];
  if (original == word) return;
  for_each_feature(
      features, [&](int i) { return rows[original * features + i]; },
      [&](int i, T value) { rows[word * features + i] = value; });
}

// Two launches add up each original's rows: the first starts the sums, the second adds the copies.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_copies(const Spelling batch, int features, const T* rows, float* sums, bool starts) {
  const Index word = blockIdx.x, original = batch.original_of[word];
  if ((original == word) != starts) return;
  float* sum = sums + original * features;
  for_each_feature(
      features, [&](int i) { return rows[word * features + i]; },
      [&](int i, float value) {
        if (starts) sum[i] = value;
        if (!starts) atomicAdd(sum + i, value);
      });
}

}  // namespace
}  // namespace charcnn
