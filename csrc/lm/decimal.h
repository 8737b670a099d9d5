// Text to float. `strtod` depends on the locale and is slow, and libc++ has no `from_chars` for floats.
#pragma once

#include <algorithm>
#include <cmath>
#include <string_view>

#include "reading.h"

namespace w2v2 {

inline bool is_digit(char byte) { return u8(byte - '0') < 10; }
inline char to_lower(char byte) { return byte >= 'A' && byte <= 'Z' ? char(byte + ('a' - 'A')) : byte; }

inline bool equals_in_any_case(std::string_view text, std::string_view lower) {
  return std::equal(text.begin(), text.end(), lower.begin(), lower.end(),
                    [](char a, char b) { return to_lower(a) == b; });
}

// A number such as -1.25, +.5, 3E-7 or -inf, or NaN if `text` is anything else.
// It is computed in double from its first 18 digits, which leaves 29 bits to spare for rounding to float.
inline float parse_decimal(std::string_view text) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const char *at = text.data(), *const end = at + text.size();
  const auto read_sign = [&] { return at < end && (*at == '-' || *at == '+') && *at++ == '-' ? -1 : 1; };
  const float sign = float(read_sign());
  const std::string_view magnitude(at, size_t(end - at));

  constexpr i64 kFull = 100'000'000'000'000'000;
  i64 digits = 0, exponent = 0;
  for (; at < end && is_digit(*at); ++at) {
    if (digits < kFull) {
      digits = 10 * digits + (*at - '0');
    } else {
      ++exponent;
    }
  }
  const bool has_point = at < end && *at == '.';
  for (at += has_point; at < end && is_digit(*at); ++at) {
    if (digits < kFull) {
      digits = 10 * digits + (*at - '0');
      --exponent;
    }
  }
  if (at == magnitude.data() + has_point) {
    return equals_in_any_case(magnitude, "inf") || equals_in_any_case(magnitude, "infinity") ? sign * kInfinity : kNan;
  }

  if (at < end) {
    if (to_lower(*at++) != 'e') return kNan;
    const int direction = read_sign();
    if (at == end || !std::all_of(at, end, is_digit)) return kNan;
    i64 power = 0;
    for (; at < end; ++at) power = smaller<i64>(10 * power + (*at - '0'), 1'000'000'000);
    exponent += direction * power;
  }

  static constexpr double kPowers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,
                                       1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19};
  if (exponent <= 0 && exponent > -20) return sign * float(double(digits) / kPowers[-exponent]);
  const double value = double(digits) * std::pow(10.0, double(std::clamp<i64>(exponent, -100, 100)));
  return sign * (value > std::numeric_limits<float>::max() ? kInfinity : float(value));
}

}  // namespace w2v2
