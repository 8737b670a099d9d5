// What code needs to compile for the host and, under NVRTC, for the device. NVRTC has no standard library.
#pragma once

#if defined(__CUDACC__)
#define W2V2_INLINE __device__ __forceinline__
#define W2V2_UNROLL _Pragma("unroll")
// For loops that mostly go round once, where choosing among unrolled copies takes longer than the body.
#define W2V2_NO_UNROLL _Pragma("unroll 1")
#else
#include <cstring>
#if defined(_MSC_VER)
#include <intrin.h>
#define W2V2_INLINE __forceinline
#else
#define W2V2_INLINE inline __attribute__((always_inline))
#endif
#define W2V2_UNROLL
#define W2V2_NO_UNROLL
#endif

namespace w2v2 {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

template <class T>
W2V2_INLINE T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
W2V2_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class To, class From>
W2V2_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The upper half of the 128-bit product.
W2V2_INLINE u64 multiply_high(u64 a, u64 b) {
#if defined(__CUDA_ARCH__)
  return __umul64hi(a, b);
#elif defined(_MSC_VER)
  return __umulh(a, b);
#else
  return u64(static_cast<unsigned __int128>(a) * b >> 64);
#endif
}

}  // namespace w2v2
