#include "emulator.h"

#include <string_view>
#include <thread>

#include "cuda_on_host.h"
// The kernel needs the built-ins first.
#include "cuda/kernel.cu"

using namespace emulation;

// Blocks run two at a time, which is enough for ThreadSanitizer to see neighbours whose memory overlaps.
constexpr unsigned kResidentBlocks = 2;

void emulate(const char* name, const void* argument, unsigned blocks, unsigned threads, unsigned shared_bytes) {
  const auto kernel = name == std::string_view("search_in_shared_memory")   ? search_in_shared_memory
                      : name == std::string_view("search_in_global_memory") ? search_in_global_memory
                                                                            : nullptr;
  require(kernel, "a launch names a kernel of the module");
  require(blocks > 0 && threads > 0 && threads <= w2v2::kMaxBlockThreads, "a launch is within the kernel's bounds");
  w2v2::Job job;
  std::memcpy(&job, argument, sizeof job);

  for (unsigned first = 0; first < blocks; first += kResidentBlocks) {
    std::deque<Block> resident;
    std::vector<std::thread> running;
    for (unsigned index = first; index < std::min(first + kResidentBlocks, blocks); ++index) {
      Block* own = &resident.emplace_back(threads, shared_bytes);
      for (unsigned rank = 0; rank < threads; ++rank) {
        running.emplace_back([=, &job] {
          block = own;
          shared_memory_of_block = reinterpret_cast<char (*)[]>(own->shared.data());
          threadIdx = {rank}, blockIdx = {index}, blockDim = {threads};
          kernel(job);
          stop_at(kExit);
        });
      }
    }
    for (std::thread& thread : running) thread.join();
  }
}
