// The memory in which one clip is searched. Its size depends on the beam and the vocabulary, and not on the clip.
#pragma once

#include "frames.h"
#include "scoring.h"

namespace w2v2 {

constexpr int kDigitBits = 4, kDigits = 1 << kDigitBits, kKeyDigits = 64 / kDigitBits;

// What the threads count together on one frame.
struct Tally {
  u32 listed;  // Candidate tokens.
  u32 pooled;  // Hypotheses in the pool.
  u32 best;    // The upper half of the highest key among them.
  u32 kept;    // Hypotheses in the next beam.
};

struct Counters {
  Tally tallies[2];  // Frames take turns, so that clearing one needs no barrier of its own.
  u32 histograms[kKeyDigits][kDigits];
  u32 detours;
  ClipLogits logits;  // Few frames read them, and a block's threads have no registers to spare.
};

struct Workspace {
  u32 tile;      // Pairs of a hypothesis and a token that are expanded between two barriers.
  u32 capacity;  // Of the pool.
  int bucket_shift;
  Hypothesis *beam, *pool;
  u64* keys;           // What the pool is ranked by.
  u64* ids;            // Equal for the pairs of a tile that merge.
  u32 *heads, *links;  // Pairs chained by the upper bits of their ids.
  Counters* counters;
  u16* tokens;
  u32 bytes;

  // With no `memory`, this only finds `bytes`.
  W2V2_INLINE Workspace(char* memory, u32 beam_width, u32 vocabulary)
      : tile(larger(beam_width, 256u)), capacity(2 * beam_width + tile), bucket_shift(64), bytes(0) {
    while (buckets() < 4 * tile) --bucket_shift;
    carve(memory, beam, beam_width);
    carve(memory, pool, capacity);
    carve(memory, keys, capacity);
    carve(memory, ids, tile);
    carve(memory, heads, buckets());
    carve(memory, links, tile);
    carve(memory, counters, 1);
    carve(memory, tokens, vocabulary);
  }

  W2V2_INLINE u32 buckets() const { return 1u << (64 - bucket_shift); }

  W2V2_INLINE static u32 size(u32 beam_width, u32 vocabulary) {
    return Workspace(nullptr, beam_width, vocabulary).bytes;
  }

 private:
  template <class T>
  W2V2_INLINE void carve(char* memory, T*& part, u32 count) {
#if defined(__CUDA_ARCH__)
    part = reinterpret_cast<T*>(memory + bytes);  // A choice here would hide that the memory is shared.
#else
    part = memory ? reinterpret_cast<T*>(memory + bytes) : nullptr;
#endif
    bytes += (count * u32(sizeof(T)) + 15) / 16 * 16;
  }
};

}  // namespace w2v2
