// Exponentials and logarithms that give the same bits on the host and on the device, in any order of summation.
//
// They use only operations that IEEE 754 defines exactly, so both compilers must be told not to fuse multiply and add.
// Probabilities are summed as integers, which is what frees the threads of a block from agreeing on an order.
#pragma once

#include "../portable.h"

namespace w2v2 {

constexpr float kWholeMass = 1 << 30;

// exp(x) for x <= 0, in units of 2^-30. NaN gives zero.
W2V2_INLINE u32 mass_of(float x) {
  constexpr float kRounder = 3 << 22;  // A sum with this has no fraction, and the integer in its low bits.
  x = x > -24.f ? x : -24.f;
  const float shifted = x * 1.44269504f + kRounder, twos = shifted - kRounder;
  const float r = x - twos * 0.693359375f + twos * 2.12194440e-4f, r2 = r * r;
  const float series =
      (1.f + r) + r2 * ((1.f / 2 + r * (1.f / 6)) + r2 * (1.f / 24 + r * (1.f / 120) + r2 * (1.f / 720)));
  return u32(int(series * bits_as<float>((bits_as<u32>(shifted) + 127 + 30) << 23) + 0.5f));
}

// For a positive, normal x.
W2V2_INLINE float logarithm(float x) {
  constexpr int kRootOfHalf = 0x3f3504f3;
  const int twos = (bits_as<int>(x) - kRootOfHalf) >> 23;
  const float near_one = bits_as<float>(bits_as<int>(x) - twos * (1 << 23));
  const float s = (near_one - 1.f) / (near_one + 1.f), s2 = s * s;
  return float(twos) * 0.693147181f + s * (2.f + s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7))));
}

W2V2_INLINE float log_of_mass(u64 mass) { return logarithm(float(i64(mass)) * (1.f / kWholeMass)); }

// An integer that sorts as the float does, and its inverse.
W2V2_INLINE u32 sortable(float x) { return bits_as<u32>(x) ^ (u32(bits_as<int>(x) >> 31) | 0x80000000u); }
W2V2_INLINE float from_sortable(u32 x) { return bits_as<float>(x ^ (u32(int(~x) >> 31) | 0x80000000u)); }

}  // namespace w2v2
