// Splits streamed text into lines and fields, a block of whole lines at a time.
//
// A line ends at LF, CRLF or CR. Fields are separated by ASCII spaces and tabs, and any other byte may be part of one.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "reading.h"

namespace w2v2 {

// Text from a file, cut short and in quotes. Whatever is not printable UTF-8 is escaped.
std::string quote(std::string_view text);

class Scanner {
 public:
  // Starts at the first line, after any byte order mark.
  explicit Scanner(const ByteSource& source);

  u64 line() const { return line_; }
  bool at_end() const { return at_ == end_; }
  char peek() const { return *at_; }

  // The line's next field, or an empty one. The eight bytes after it may be read. It lasts as long as its block.
  W2V2_INLINE std::string_view field() {
    const char* start = at_;
    while (is_blank(*start)) ++start;
    const char* stop = next_below_33(start);
    while (!is_blank(*stop) && !is_line_end(*stop)) stop = next_below_33(stop + 1);
    at_ = stop;
    return {start, size_t(stop - start)};
  }

  // What is left of the line, without blanks at either end. The scanner stays where it is.
  std::string_view rest() const;

  // Moves to the next line of the block, or returns false if it has no more.
  W2V2_INLINE bool next_line_in_block() {
    while (!is_line_end(*at_)) ++at_;
    const char* next = at_ + 1 + (at_[0] == '\r' && at_[1] == '\n');
    if (next >= end_) return false;
    at_ = next;
    ++line_;
    return true;
  }

  // After the last line the scanner is `at_end`, where lines are empty.
  void next_line() {
    if (!next_line_in_block() && next_block()) ++line_;
  }

  [[noreturn]] void fail(const std::string& problem) const { fail(line_, problem); }
  [[noreturn]] void fail(u64 line, const std::string& problem) const;

 private:
  static constexpr size_t kBlock = 1 << 20;  // And so the longest line.

  static bool is_blank(char byte) { return byte == ' ' || byte == '\t'; }
  static bool is_line_end(char byte) { return byte == '\n' || byte == '\r'; }

  // The first space or control byte from `text` on. Testing eight at once spares most words a mispredicted branch.
  static W2V2_INLINE const char* next_below_33(const char* text) {
    constexpr u64 kEachByte = 0x0101010101010101;
    for (;; text += 8) {
      const u64 bytes = load<u64>(text);
      if (const u64 found = (bytes - 33 * kEachByte) & ~bytes & 128 * kEachByte) {
#if defined(_MSC_VER)
        unsigned long bit;
        _BitScanForward64(&bit, found);
        return text + bit / 8;
#else
        return text + __builtin_ctzll(found) / 8;
#endif
      }
    }
  }

  // Returns false if there is none.
  bool next_block();

  const ByteSource& source_;
  std::unique_ptr<char[]> buffer_;
  // The block's lines stop at `end_`. From there to `filled_` is the start of the next block.
  const char *at_, *end_, *filled_;
  u64 line_ = 0;
  bool drained_ = false, last_line_is_open_ = false;
};

}  // namespace w2v2
