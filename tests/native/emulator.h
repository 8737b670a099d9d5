// csrc/cuda/kernel.cu, unchanged, on the host's threads.
#pragma once

// Returns when the kernel has finished. `threads` is a power of two.
extern "C" void emulate(const char* kernel, const void* job, unsigned blocks, unsigned threads, unsigned shared_bytes);
