// The n-gram lines of an ARPA file: "log10 probability <tab> words [<tab> log10 back-off]".
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace charcnn {

// Borrowed arrays that describe `count` n-grams of one order.
struct NgramRows {
  size_t count;
  size_t order;
  int32_t* ids;    // (count, order)
  float* prob;     // (count)
  float* backoff;  // (count); null when lines are to be formatted without it
};

// Converts between lines and word ids. Safe to call from several threads at once.
class ArpaLines {
 public:
  // A word's id is its position in `words`.
  explicit ArpaLines(std::vector<std::string> words);
  ArpaLines(const ArpaLines&) = delete;  // ids_ points into words_

  // Throws std::out_of_range for an id without a word.
  std::string format(const NgramRows& rows) const;

  // Fills `rows` and returns how many lines were well formed before the first that was not.
  // An absent back-off weight is 0.
  size_t parse(std::string_view text, const NgramRows& rows) const;

 private:
  std::vector<std::string> words_;
  std::unordered_map<std::string_view, int32_t> ids_;
};

}  // namespace charcnn
