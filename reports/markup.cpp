#include "isoloss/reports/markup.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "isoloss/reports/words.h"

namespace isoloss::reports {
namespace {

// Longer than any run of backticks in the text.
std::string fence_for(const std::string& text, size_t least) {
  size_t run = 0;
  for (const char letter : text) {
    run = letter == '`' ? run + 1 : 0;
    least = std::max(least, run + 1);
  }
  std::string fence(least, '`');
  return fence;
}

}  // namespace

std::string plain_text(std::string_view text) {
  using Json = nlohmann::json;
  std::string safe = printable(text);
  if (std::ranges::all_of(safe, [](unsigned char byte) { return byte < 0x80; })) return safe;
  safe = Json::parse(Json(safe).dump(-1, ' ', false, Json::error_handler_t::replace));
  // XML has no U+FFFE or U+FFFF, so they become U+FFFD.
  for (const char* barred : {"\xef\xbf\xbe", "\xef\xbf\xbf"}) {
    for (size_t at = safe.find(barred); at != std::string::npos; at = safe.find(barred, at)) safe[at + 2] = '\xbd';
  }
  return safe;
}

std::string markdown_code(std::string_view text) {
  std::string line = plain_text(text);
  std::ranges::replace(line, '\n', ' ');
  const std::string fence = fence_for(line, 1);
  const char* const padding = fence.size() > 1 || line.empty() ? " " : "";
  return fence + padding + line + padding + fence;
}

std::string markdown_block(std::string_view text) {
  const std::string lines = plain_text(text);
  const std::string fence = fence_for(lines, 3);
  return fence + "text\n" + lines + (lines.ends_with('\n') ? "" : "\n") + fence + "\n";
}

}  // namespace isoloss::reports
