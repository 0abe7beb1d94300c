#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace isoloss::reports {

// A text with some of its escapes undone.
struct Unescaped {
  std::string text;
  std::vector<uint32_t> origins;  // of each byte and of the end, in the text as it was given
};

// The text as it is, and as it reads without the backslashes of Python and JSON, layer after layer, or without the
// percent signs of a URL. A value that a program has printed in any of these ways stands plainly in one of them.
std::vector<Unescaped> readings_of(std::string_view text);

}  // namespace isoloss::reports
