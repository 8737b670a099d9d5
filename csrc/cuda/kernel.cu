// Beam search over a whole batch in one launch: a block for each clip, with the loop over frames inside.
//
// The block's warps first summarize the clip's frames. Then its threads share out each frame's pairs of a hypothesis
// and a token, as search/beam.h describes. NVRTC compiles this file on the user's machine.
#include "job.h"

namespace w2v2 {

struct Block {
  W2V2_INLINE static u32 rank() { return threadIdx.x; }
  W2V2_INLINE static u32 size() { return blockDim.x; }
  W2V2_INLINE static int lane() { return threadIdx.x % lanes(); }
  W2V2_INLINE static int lanes() { return W2V2_WARP; }
  W2V2_INLINE static void sync() { __syncthreads(); }
  W2V2_INLINE static bool any(bool value) { return __syncthreads_or(value); }

  template <class T, class Combine>
  W2V2_INLINE static T across_lanes(T value, Combine combine) {
    W2V2_UNROLL
    for (int distance = lanes() / 2; distance > 0; distance /= 2) {
      value = combine(value, __shfl_xor_sync(~0u, value, distance));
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
};

W2V2_INLINE void search_clip(const Job& job, char* memory) {
  const Options& options = job.scorer.options;
  auto [logits, first_frame] = job.clips[blockIdx.x];
  Frame* frames = job.frames + first_frame;
  Outcome& outcome = job.outcomes[blockIdx.x];

  read_frames(Block{}, logits, job.scorer.blank, options.token_min_logp, frames, &outcome.extent);
  const Extent extent = outcome.extent;
  u32 results = 0;
  if (extent.first_broken == kNoFrame) {
    Beam<Block> beam({}, job.scorer, logits, Workspace(memory, options.beam_width, logits.tokens),
                     job.detours + first_frame * options.beam_width);
    results = beam.search(frames, extent.frames, job.scores + u64(blockIdx.x) * options.n_best,
                          job.paths + first_frame * options.n_best);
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
