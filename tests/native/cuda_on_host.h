// The CUDA built-ins that kernel.cu uses, for host threads: one for each thread of a block.
//
// They promise no more than CUDA does. Barriers order memory, while atomics and shuffles order nothing, so a race that
// a GPU could have is one that ThreadSanitizer sees.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <type_traits>
#include <vector>

#if defined(__SANITIZE_THREAD__)
extern "C" void AnnotateIgnoreSyncBegin(const char*, int);
extern "C" void AnnotateIgnoreSyncEnd(const char*, int);
#else
inline void AnnotateIgnoreSyncBegin(const char*, int) {}
inline void AnnotateIgnoreSyncEnd(const char*, int) {}
#endif

namespace emulation {

inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "broken rule of CUDA: %s\n", rule);
  std::abort();
}

// Threads that wait for each other, each bringing a value.
class Group {
 public:
  using Values = std::vector<std::atomic<uint64_t>>;

  explicit Group(unsigned size) : turns_(size), values_{Values(size), Values(size)} {
    for (pthread_barrier_t& barrier : barriers_) pthread_barrier_init(&barrier, nullptr, size);
  }
  ~Group() {
    for (pthread_barrier_t& barrier : barriers_) pthread_barrier_destroy(&barrier);
  }

  // Everyone's values, which last until the caller meets again. Two barriers take turns: with one, ThreadSanitizer
  // would order what a fast thread did before its next meeting ahead of what a slow one does after this.
  const Values& meet(unsigned member, uint64_t value) {
    const int turn = turns_[member] ^= 1;
    values_[turn][member].store(value, std::memory_order_relaxed);
    pthread_barrier_wait(&barriers_[turn]);
    return values_[turn];
  }

 private:
  std::vector<int> turns_;
  Values values_[2];
  pthread_barrier_t barriers_[2];
};

struct Block {
  static constexpr char kPoison = char(0xa5);

  Block(unsigned threads, unsigned shared_bytes) : all(threads), shared(shared_bytes, kPoison) {
    for (unsigned size = threads; size > 1; size /= 2) {
      for (unsigned first = 0; first < threads; first += size) lanes.emplace_back(size);
    }
  }

  Group all;
  std::deque<Group> lanes;  // The halves of `lanes[i - 1]` are `lanes[2 * i - 1]` and `lanes[2 * i]`.
  std::vector<char> shared;
};

struct Index {
  unsigned x;
};

inline thread_local Block* block;

}  // namespace emulation

inline thread_local emulation::Index threadIdx, blockIdx, blockDim;

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

// These turn `extern __shared__ __align__(16) char shared_memory[]` into the declaration of a thread's pointer to its
// block's allocation, whose bounds AddressSanitizer knows.
#define __shared__ thread_local
#define __align__(bytes)
#define shared_memory (*shared_memory_of_block)
extern "C" {
thread_local char shared_memory[];
}

namespace emulation {

enum Stop : uint64_t { kBarrier, kVote, kExit };

inline const Group::Values& stop_at(Stop stop, bool vote = false) {
  const Group::Values& all = block->all.meet(threadIdx.x, 2 * stop + vote);
  require(all[0].load(std::memory_order_relaxed) / 2 == stop, "all threads of a block reach the same barriers");
  return all;
}

template <class Combine>
unsigned update(unsigned* place, Combine combine) {
  unsigned old = __atomic_load_n(place, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(place, &old, combine(old), true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return old;
}

}  // namespace emulation

inline void __syncthreads() { emulation::stop_at(emulation::kBarrier); }

inline int __syncthreads_or(int vote) {
  const auto& all = emulation::stop_at(emulation::kVote, vote);
  return std::any_of(all.begin(), all.end(), [](auto& value) { return value.load(std::memory_order_relaxed) & 1; });
}

// Waits for every lane in the mask, so one that never comes hangs the block, as it may on a GPU.
template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
  static_assert(std::is_unsigned_v<T>);
  using namespace emulation;
  const unsigned size = __builtin_popcount(mask), member = threadIdx.x % size;
  require(size <= blockDim.x && (size & (size - 1)) == 0 && mask == ~0u >> (32 - size) << (threadIdx.x % 32 - member),
          "a shuffle's mask is an aligned group of lanes that holds the caller");
  require(distance < size, "a shuffle reads from a lane in its mask");
  AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
  const Group::Values& values = block->lanes[(blockDim.x + threadIdx.x) / size - 1].meet(member, value);
  AnnotateIgnoreSyncEnd(__FILE__, __LINE__);
  return T(values[member ^ distance].load(std::memory_order_relaxed));
}

inline unsigned atomicAdd(unsigned* place, unsigned value) {
  return __atomic_fetch_add(place, value, __ATOMIC_RELAXED);
}

inline unsigned atomicExch(unsigned* place, unsigned value) {
  return __atomic_exchange_n(place, value, __ATOMIC_RELAXED);
}

inline unsigned atomicMax(unsigned* place, unsigned value) {
  return emulation::update(place, [=](unsigned old) { return std::max(old, value); });
}

inline unsigned atomicMin(unsigned* place, unsigned value) {
  return emulation::update(place, [=](unsigned old) { return std::min(old, value); });
}
