#include "arpa.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>

namespace charcnn {
namespace {

// The shortest digits that read back as the same float.
void append_number(std::string& text, float value) {
  char digits[32];
  text.append(digits, std::to_chars(digits, digits + sizeof digits, value).ptr - digits);
}

// A logarithm: any number, or minus infinity.
bool read_number(std::string_view field, float& value) {
#ifdef __cpp_lib_to_chars
  const auto [end, error] = std::from_chars(field.data(), field.data() + field.size(), value);
  const bool whole = error == std::errc() && end == field.data() + field.size();
#else  // libc++ reads only integers with from_chars
  const std::string copy(field);
  char* end;
  value = std::strtof(copy.c_str(), &end);
  const bool whole = !copy.empty() && end == copy.c_str() + copy.size();
#endif
  return whole && value < INFINITY;
}

// Removes the next field from `line`. The result is empty when there is none.
std::string_view take_field(std::string_view& line) {
  const auto is_blank = [](char c) { return c == ' ' || c == '\t' || c == '\r'; };
  size_t begin = 0;
  while (begin < line.size() && is_blank(line[begin])) ++begin;
  size_t end = begin;
  while (end < line.size() && !is_blank(line[end])) ++end;
  const std::string_view field = line.substr(begin, end - begin);
  line.remove_prefix(end);
  return field;
}

}  // namespace

ArpaLines::ArpaLines(std::vector<std::string> words) : words_(std::move(words)) {
  ids_.reserve(2 * words_.size());
  for (size_t id = 0; id < words_.size(); ++id) ids_.emplace(words_[id], int32_t(id));
}

std::string ArpaLines::format(const NgramRows& rows) const {
  std::string text;
  text.reserve(rows.count * (24 + 8 * rows.order));
  for (size_t row = 0; row < rows.count; ++row) {
    append_number(text, rows.prob[row]);
    for (size_t k = 0; k < rows.order; ++k) {
      text += k ? ' ' : '\t';
      text += words_.at(rows.ids[row * rows.order + k]);
    }
    if (rows.backoff) {
      text += '\t';
      append_number(text, rows.backoff[row]);
    }
    text += '\n';
  }
  return text;
}

size_t ArpaLines::parse(std::string_view text, const NgramRows& rows) const {
  for (size_t row = 0; row < rows.count; ++row) {
    std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (!read_number(take_field(line), rows.prob[row])) return row;
    for (size_t k = 0; k < rows.order; ++k) {
      const auto word = ids_.find(take_field(line));
      if (word == ids_.end()) return row;
      rows.ids[row * rows.order + k] = word->second;
    }
    const std::string_view backoff = take_field(line);
    rows.backoff[row] = 0;
    if (!backoff.empty() && !read_number(backoff, rows.backoff[row])) return row;
    if (!take_field(line).empty()) return row;
  }
  return rows.count;
}

}  // namespace charcnn
