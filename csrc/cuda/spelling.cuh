// A batch of words in terms of "slots", the rows of the convolution's table: one for each character
// that occurs, in the order of their ids. How many there are is known only on the device.
#pragma once

#include "char_conv.h"
#include "cuda/device.cuh"

namespace charcnn {
namespace {

// Both stand for a zero vector, but a window over kMasked does not count.
constexpr int kMasked = 0, kZeroSlot = 1, kFirstCharacter = 2;

// A word's windows lie within [begin, end). Positions [run_begin, run_end) hold one slot, so the
// first window inside them stands for all.
struct Span {
  int begin, end, run_begin, run_end;
};

struct Spelling {
  const Index* ids;  // (words, given)
  Index words, num_chars, padding_idx;
  int given, length, edge, stride;
  bool masked;
  int capacity;  // the most slots that a batch of this shape can need

  int* slot_of;  // (num_chars)
  int* id_of;    // (capacity); -1 for a zero vector
  int* used;     // the number of slots
  int* slots;    // (words, stride)
  Span* spans;   // (words)
};

// A thread an id.
__global__ void __launch_bounds__(kThreads) mark_characters(const Spelling batch) {
  if (thread_in_grid() >= batch.words * batch.given) return;
  const Index id = batch.ids[thread_in_grid()];
  CHARCNN_ASSERT(id >= 0 && id < batch.num_chars, "character id out of range");
  // All write the same value. A warp's stores to one address merge; atomics would queue.
  if (!batch.slot_of[id]) batch.slot_of[id] = 1;
}

// One block.
__global__ void __launch_bounds__(kThreads) number_characters(const Spelling batch) {
  const auto occurs = [&](Index id) { return batch.slot_of[id] || id == batch.padding_idx; };
  const Index characters = running_sum(batch.num_chars, occurs, [&](Index id, Index before) {
    if (!occurs(id)) return;
    batch.slot_of[id] = kFirstCharacter + before;
    batch.id_of[kFirstCharacter + before] = id;
  });
  if (threadIdx.x < kFirstCharacter) batch.id_of[threadIdx.x] = -1;
  if (threadIdx.x == 0) *batch.used = kFirstCharacter + characters;
}

// A warp a word.
__global__ void __launch_bounds__(kThreads) spell_words(const Spelling batch) {
  const Index word = warp_in_grid();
  if (word >= batch.words) return;
  const int length = batch.length, edge = batch.edge;
  const auto id_at = [&](int i) {
    return i < batch.given ? batch.ids[word * batch.given + i] : batch.padding_idx;
  };

  // [first, last) is what remains once the filler is stripped from both ends.
  const Index filler = batch.masked || length == 0 ? batch.padding_idx : id_at(length - 1);
  int from_first = 0, last = 0;
  for (int i = lane(); i < length; i += kLanes) {
    if (id_at(i) != filler) from_first = max(from_first, length - i), last = i + 1;
  }
  const int first = length - warp_max(from_first);
  last = warp_max(last);

  for (int position = lane(); position < batch.stride; position += kLanes) {
    const int i = position - edge;
    const Index id = i >= 0 && i < length ? id_at(i) : -1;
    int slot = id < 0 ? kZeroSlot : batch.slot_of[id];
    if (batch.masked && id == filler) slot = i >= first && i < last ? kMasked : kZeroSlot;
    batch.slots[word * batch.stride + position] = slot;
  }
  if (lane() > 0) return;
  batch.spans[word] = batch.masked ? Span{first, first < last ? last + 2 * edge : first, -1, -1}
                                   : Span{0, batch.stride, last + edge, length + edge};
}

Spelling spell(const Context& context, const CharConv& conv) {
  require(conv.num_chars() < INT_MAX - kFirstCharacter, "too many characters");
  Spelling batch;
  batch.ids = conv.ids.as<Index>();
  batch.words = conv.words();
  batch.num_chars = conv.num_chars();
  batch.padding_idx = conv.padding_idx;
  batch.given = conv.ids.shape[1];
  batch.length = conv.length();
  batch.edge = conv.conv_padding;
  batch.stride = conv.padded_length();
  batch.masked = conv.mask_padding && conv.padding_idx >= 0;
  batch.capacity = kFirstCharacter + std::min(conv.num_chars(), conv.ids.size() + 1);
  batch.slot_of = zero(context, scratch<int>(context, batch.num_chars), batch.num_chars);
  batch.id_of = scratch<int>(context, batch.capacity + Index{1});
  batch.used = batch.id_of + batch.capacity;
  batch.slots = scratch<int>(context, batch.words * batch.stride);
  batch.spans = scratch<Span>(context, batch.words);
  launch(context, mark_characters, ceil_div(conv.ids.size(), kThreads), batch);
  launch(context, number_characters, 1, batch);
  launch(context, spell_words, ceil_div(batch.words, kWarps), batch);
  return batch;
}

}  // namespace
}  // namespace charcnn
