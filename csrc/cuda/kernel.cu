// Beam search over a whole batch in one launch: a block for each clip, with the loop over frames inside.
//
// The block first summarizes the clip's frames, many at a time. Then its threads share out each frame's pairs of a
// hypothesis and a token, as search/beam.h describes. NVRTC compiles this file on the user's machine.
#include "job.h"

namespace w2v2 {

class Block {
 public:
  // A frame is read by as many lanes as give each about 8 logits, so that small vocabularies keep many frames in
  // flight.
  W2V2_INLINE explicit Block(int tokens) {
    while (8 * lanes_ < tokens && lanes_ < smaller(32, int(blockDim.x))) lanes_ *= 2;
  }

  W2V2_INLINE static u32 rank() { return threadIdx.x; }
  W2V2_INLINE static u32 size() { return blockDim.x; }
  W2V2_INLINE int lane() const { return threadIdx.x & (lanes_ - 1); }
  W2V2_INLINE int lanes() const { return lanes_; }
  W2V2_INLINE static void sync() { __syncthreads(); }
  W2V2_INLINE static bool any(bool value) { return __syncthreads_or(value); }

  template <class T, class Combine>
  W2V2_INLINE T across_lanes(T value, Combine combine) const {
    const u32 members = ~0u >> (32 - lanes_) << (threadIdx.x % 32 - lane());
    for (int distance = lanes_ / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(members, value, distance));
    }
    return value;
  }

  W2V2_INLINE static u32 increment(u32* counter) { return atomicAdd(counter, 1u); }
  W2V2_INLINE static u32 exchange(u32* place, u32 value) { return atomicExch(place, value); }
  W2V2_INLINE static void raise(u32* place, u32 value) { atomicMax(place, value); }
  W2V2_INLINE static void lower(u32* place, u32 value) { atomicMin(place, value); }

  template <class Body>
  W2V2_INLINE static void each_pair(u32 columns, u32 rows, Body body) {
    for (u32 pair = rank(); pair < columns * rows; pair += size()) {
      const u32 column = columns > 1 ? pair / rows : 0;
      body(pair, column, pair - column * rows);
    }
  }

 private:
  int lanes_ = 1;
};

W2V2_INLINE void search_clip(const Job& job, char* memory) {
  const Options& options = job.scorer.options;
  auto [logits, first_frame] = job.clips[blockIdx.x];
  Frame* frames = job.frames + first_frame;
  Outcome& outcome = job.outcomes[blockIdx.x];

  const Block block(logits.tokens);
  read_frames(block, logits, job.scorer.blank, options.token_min_logp, frames, &outcome.extent);
  const Extent extent = outcome.extent;
  u32 results = 0;
  if (extent.first_broken == kNoFrame) {
    Scores* scores = job.scores + u64(blockIdx.x) * options.n_best;
    Step* paths = job.paths + first_frame * options.n_best;
    Beam<Block> beam(block, job.scorer, Workspace(memory, options.beam_width, logits.tokens));
    beam.take(logits, 0, {frames, job.detours + first_frame * options.beam_width}, extent.frames, true);
    results = beam.report(scores, paths);
  }
  if (threadIdx.x == 0) outcome.results = results;
}

}  // namespace w2v2

extern "C" __global__ void __launch_bounds__(w2v2::kMaxBlockThreads, 2)
    search_in_shared_memory(const __grid_constant__ w2v2::Job job) {
  extern __shared__ __align__(16) char shared_memory[];
  w2v2::search_clip(job, shared_memory);
}

extern "C" __global__ void __launch_bounds__(w2v2::kMaxBlockThreads, 2)
    search_in_global_memory(const __grid_constant__ w2v2::Job job) {
  const w2v2::u64 bytes = w2v2::Workspace::size(job.scorer.options.beam_width, job.clips[0].logits.tokens);
  w2v2::search_clip(job, job.workspaces + blockIdx.x * bytes);
}
