#include "search.h"

#include <utility>

#include "job.h"

namespace w2v2 {
namespace {

template <class T>
std::string_view bytes_of(const T* data, u64 count) {
  return {reinterpret_cast<const char*>(data), size_t(count * sizeof(T))};
}

Scorer scorer_on(Device& device, const Request& request) {
  Scorer scorer = request.scorer();
  const auto mirror = [&](auto*& data, u64 count) {
    if (count) data = static_cast<std::remove_reference_t<decltype(data)>>(device.mirror(bytes_of(data, count)));
  };
  mirror(scorer.piece_offsets, request.pieces.offsets.size());
  mirror(scorer.piece_bytes, request.pieces.bytes.size());
  mirror(scorer.lexicon.entries, scorer.lexicon.slots);
  mirror(scorer.ngrams.unigrams, request.lexicon ? request.lexicon->model->unigrams.size() : 0);
  for (Table<Weights>& table : scorer.ngrams.tables) mirror(table.entries, table.slots);
  if (auto& [entries, slots] = scorer.hotwords; slots) {
    entries = static_cast<const Entry<HotwordPrefix>*>(device.upload(bytes_of(entries, slots)));
  }
  return scorer;
}

// Places several arrays in one allocation.
struct Offsets {
  template <class T>
  u64 add(u64 count) {
    return std::exchange(bytes, bytes + (count * sizeof(T) + 15) / 16 * 16);
  }
  u64 bytes = 0;
};

}  // namespace

Results search_on_device(const Request& request, const Batch& batch, Device& device) {
  request.check(batch);
  if (batch.clips.empty()) return {};
  const u32 width = request.options.beam_width, n_best = request.options.n_best, blocks = u32(batch.clips.size());
  const std::vector<u32> order = batch.longest_first();
  std::vector<JobClip> clips;
  u64 frames = 0;
  for (const u32 clip : order)
    clips.push_back({batch.logits(clip), std::exchange(frames, frames + batch.clips[clip].frames)});

  const u32 workspace = Workspace::size(width, batch.tokens);
  const bool fits = workspace <= device.shared_bytes();
  Offsets output;
  const u64 outcomes = output.add<Outcome>(blocks), scores = output.add<Scores>(u64(blocks) * n_best);
  const u64 paths = output.add<Step>(frames * n_best);
  Offsets all = output;
  const u64 summaries = all.add<Frame>(frames), detours = all.add<Detour>(frames * width);
  const u64 workspaces = all.add<char>(fits ? 0 : u64(blocks) * workspace);

  char* memory = static_cast<char*>(device.allocate(all.bytes));
  const Job job{scorer_on(device, request),
                static_cast<const JobClip*>(device.upload(bytes_of(clips.data(), blocks))),
                memory + workspaces,
                reinterpret_cast<Frame*>(memory + summaries),
                reinterpret_cast<Detour*>(memory + detours),
                reinterpret_cast<Outcome*>(memory + outcomes),
                reinterpret_cast<Scores*>(memory + scores),
                reinterpret_cast<Step*>(memory + paths)};
  device.launch(fits ? "search_in_shared_memory" : "search_in_global_memory", bytes_of(&job, 1), blocks,
                kMaxBlockThreads, fits ? workspace : 0);

  const char* copy = static_cast<const char*>(device.download(memory, output.bytes));
  Results results(blocks);
  std::vector<u32> broken(blocks);
  for (u32 block = 0; block < blocks; ++block) {
    const auto [extent, count] = reinterpret_cast<const Outcome*>(copy + outcomes)[block];
    broken[order[block]] = extent.first_broken;
    results[order[block]] = collect(count, reinterpret_cast<const Scores*>(copy + scores) + u64(block) * n_best,
                                    reinterpret_cast<const Step*>(copy + paths) + clips[block].first_frame * n_best,
                                    extent.frames, request.pieces.blank);
  }
  throw_if_broken(broken);
  return results;
}

}  // namespace w2v2
