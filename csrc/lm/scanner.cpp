#include "scanner.h"

namespace w2v2 {
namespace {

// Room for a last line feed, and for loads of eight bytes that start at or just after it.
constexpr size_t kPadding = 16;

// The bytes in the first character of `text`, or zero if it is a control character or not UTF-8.
size_t printable_length(std::string_view text) {
  const u8 lead = u8(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f;
  const size_t length = lead >= 0xf8 ? 0 : lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : lead >= 0xc0 ? 2 : 0;
  if (length == 0 || length > text.size()) return 0;
  u32 code = lead & 0x7f >> length;
  for (size_t n = 1; n < length; ++n) {
    if ((text[n] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[n] & 0x3f);
  }
  constexpr u32 kLowest[] = {0xa0, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code >= kLowest[length - 2] && code <= 0x10ffff && !surrogate ? length : 0;
}

}  // namespace

std::string quote(std::string_view text) {
  std::string shown;
  while (!text.empty() && shown.size() < 60) {
    const size_t length = printable_length(text);
    if (length) {
      shown += text.substr(0, length);
    } else if (text[0] == '\t') {
      shown += ' ';
    } else {
      constexpr char kDigits[] = "0123456789abcdef";
      shown += {'\\', 'x', kDigits[u8(text[0]) / 16], kDigits[u8(text[0]) % 16]};
    }
    text.remove_prefix(larger<size_t>(length, 1));
  }
  return '"' + shown + (text.empty() ? "\"" : "...\"");
}

Scanner::Scanner(const ByteSource& source) : source_(source), buffer_(new char[kBlock + kPadding]) {
  at_ = end_ = filled_ = buffer_.get();
  next_block();
  line_ = 1;
  if (memcmp(at_, "\xef\xbb\xbf", 3) == 0) at_ += 3;
}

std::string_view Scanner::rest() const {
  const char* start = at_;
  while (is_blank(*start)) ++start;
  const char* stop = start;
  while (!is_line_end(*stop)) ++stop;
  while (stop > start && is_blank(stop[-1])) --stop;
  return {start, size_t(stop - start)};
}

void Scanner::fail(u64 line, const std::string& problem) const {
  const bool cut = last_line_is_open_ && line == line_ && !at_end() && !memchr(at_, '\n', size_t(end_ - 1 - at_)) &&
                   !memchr(at_, '\r', size_t(end_ - 1 - at_));
  fail_at("line", line, cut ? problem + "; the file stops within this line, so it may be truncated" : problem);
}

bool Scanner::next_block() {
  char* const text = buffer_.get();
  size_t filled = size_t(filled_ - end_);
  memmove(text, end_, filled);
  while (!drained_ && filled < kBlock) {
    const size_t got = source_(text + filled, kBlock - filled);
    drained_ = got == 0;
    filled += got;
  }
  memset(text + filled, '\n', kPadding);

  size_t whole = filled;
  if (!drained_) {
    if (text[whole - 1] == '\r') --whole;  // Its line feed may be yet to come.
    while (whole > 0 && !is_line_end(text[whole - 1])) --whole;
    if (whole == 0) fail_at("line", line_ + 1, "the line is over a megabyte long, so this is not an ARPA file");
  } else if (filled > 0 && !is_line_end(text[filled - 1])) {
    last_line_is_open_ = true;
    whole = ++filled;
  }
  at_ = text;
  end_ = text + whole;
  filled_ = text + filled;
  return whole > 0;
}

}  // namespace w2v2
