#pragma once

#include <cstdlib>  // For __GLIBC__.

// Compiles a function once more for the wider registers. The results are the same bits.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define W2V2_FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define W2V2_FOR_EACH_CPU
#endif
