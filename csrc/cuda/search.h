// The CUDA back end's host side: it lays out a job, has it run, and reads the results.
#pragma once

#include <string_view>

#include "../search/request.h"

namespace w2v2 {

// The little that a search needs of CUDA, so that this library links to none of it. One object serves one search, on
// one stream. Addresses on the device are aligned to 16 bytes.
class Device {
 public:
  virtual ~Device() = default;

  // The most dynamic shared memory that a block may have.
  virtual u32 shared_bytes() = 0;
  // These two last until the search ends.
  virtual void* allocate(u64 bytes) = 0;
  virtual void* upload(std::string_view data) = 0;
  // As `upload`, for the tables of `Pieces` and `Lexicon`. A copy may be kept for as long as they live.
  virtual void* mirror(std::string_view data) = 0;
  // Starts a kernel of kernel.cu, whose one argument is `job`.
  virtual void launch(const char* kernel, std::string_view job, u32 blocks, u32 threads, u32 shared_bytes) = 0;
  // Waits for the kernel, and returns a copy on the host that lasts until the search ends.
  virtual const void* download(const void* address, u64 bytes) = 0;
};

// The logits are on the device.
Results search_on_device(const Request& request, const Batch& batch, Device& device);

struct SourceFile {
  const char* path;  // Under csrc/.
  std::string_view text;
};

// kernel.cu and the headers, as they were when this library was built.
std::vector<SourceFile> kernel_sources();

}  // namespace w2v2
