// KenLM's probing binaries. After the header:
//
//   word index   u32 version, u32 number of words, and a hash table of 12-byte slots
//   1-grams      weights by word id, with room for one more than the header counts
//   each order   a hash table of (u64 key, weights)
//
// Weights are a probability, a back-off and perhaps a rest cost, or in the highest order only a probability. Tables
// probe linearly from `key % slots`. The keys are ours too, but we find a home without dividing, so they are rehashed.
#include "kenlm.h"

namespace w2v2::kenlm {
namespace {

struct StoredTable {
  const char* start;
  u64 slots, slot_bytes;

  const char* slot(u64 index) const { return start + index * slot_bytes; }
  u64 key(u64 index) const { return load<u64>(slot(index)); }
};

StoredTable take_table(File& file, const Header& header, u64 keys, u64 slot_bytes, const std::string& name) {
  // The product is rounded to float, which matters from 2^24 slots on.
  const float scaled = header.slots_per_key * float(keys);
  const u64 slots = larger(keys + 1, u64(scaled));
  return {file.take(slots * slot_bytes, name), slots, slot_bytes};
}

Weights read_weights(const File& file, const char* at, bool has_backoff) {
  return file.checked({as_negative(load<u32>(at)), has_backoff ? load<float>(at + 4) : 0}, at);
}

OwnedTable<Weights> rehash(const File& file, const StoredTable& stored, int order, u64 count, bool is_highest) {
  u64 keys = 0, free_slot = 0;
  for (u64 index = 0; index < stored.slots; ++index) {
    const bool taken = stored.key(index) != 0;
    keys += taken;
    free_slot = taken ? free_slot : index;
  }
  // Lower orders also hold suffixes that were pruned from the model, which the header does not count.
  if (keys < count || (is_highest && keys > count) || keys == stored.slots) {
    file.fail(stored.start, "the table holds " + std::to_string(keys) + ' ' + ngrams_name(order) +
                                ", and the header counts " + std::to_string(count));
  }

  OwnedTable<Weights> table;
  table.reserve(keys);
  Inserter inserter(table, "byte");
  // From a free slot on, keys come in the order in which probing meets them. `run` counts those since the last gap.
  for (u64 step = 0, index = free_slot, run = 0; step < stored.slots; ++step) {
    index = index + 1 == stored.slots ? 0 : index + 1;
    const u64 key = stored.key(index);
    run = key ? run + 1 : 0;
    if (!key) continue;
    const char* slot = stored.slot(index);
    const u64 home = key % stored.slots;
    if (index - home + (index < home ? stored.slots : 0) >= run) {
      file.fail(slot, "the hash of one of the " + ngrams_name(order) + " is corrupt: it does not belong in its slot");
    }
    inserter.add(key, read_weights(file, slot + 8, !is_highest), file.offset(slot));
  }
  inserter.finish();
  return table;
}

}  // namespace

NgramModel read_probing(File& file, const Header& header) {
  const std::vector<u64>& counts = header.counts;
  const int highest = int(counts.size());
  const u64 weight_bytes = header.has_rest_costs ? 12 : 8;

  const char* index = file.take(8, "word index");
  if (load<u32>(index) != 0) file.fail(index, "the word index has an unknown version");
  // The header's count leaves out an <unk> that the ARPA file lacked.
  const u64 words = load<u32>(index + 4);
  if (words == 0 || words > counts[0] + 1) file.fail(index + 4, "the number of words disagrees with the header");
  take_table(file, header, counts[0], 12, "word index");

  const char* unigrams = file.take((counts[0] + 1) * weight_bytes, ngrams_name(1));
  std::vector<StoredTable> tables;
  for (int order = 2; order <= highest; ++order) {
    const u64 slot_bytes = 8 + (order == highest ? 4 : weight_bytes);
    tables.push_back(take_table(file, header, counts[order - 1], slot_bytes, ngrams_name(order)));
  }

  NgramModel model;
  read_words(file, words, model);
  model.unigrams.resize(words);
  for (u64 id = 0; id < words; ++id) model.unigrams[id] = read_weights(file, unigrams + id * weight_bytes, true);
  for (int order = 2; order <= highest; ++order) {
    model.tables.push_back(rehash(file, tables[order - 2], order, counts[order - 1], order == highest));
  }
  return model;
}

}  // namespace w2v2::kenlm
