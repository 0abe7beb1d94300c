#include "isoloss/reports/words.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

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

std::string counted(size_t count, std::string_view singular, std::string_view plural) {
  if (count == 1) return fmt::format("1 {}", singular);
  return plural.empty() ? fmt::format("{} {}s", count, singular) : fmt::format("{} {}", count, plural);
}

std::string listed(const std::vector<std::string>& items) {
  if (items.size() < 2) return items.empty() ? "" : items.front();
  return fmt::format("{} and {}", fmt::join(items.begin(), items.end() - 1, ", "), items.back());
}

std::string percent(double share, int digits) {
  std::string text = fmt::format("{:.{}g}%", 100 * share, digits);
  return text.find("e+") == std::string::npos ? text : fmt::format("{:.0f}%", 100 * share);
}

std::string last_lines(std::string_view log) {
  constexpr size_t kLength = 2000;
  const size_t line_feed = log.size() > kLength ? log.rfind('\n', log.size() - kLength) : std::string_view::npos;
  return std::string(line_feed == std::string_view::npos ? log : log.substr(line_feed + 1));
}

std::string printable(std::string_view text) {
  std::string safe;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    if (byte == 0xc2 && next >= 0x80 && next <= 0x9f) {  // the C1 controls, in UTF-8
      safe += fmt::format("\\x{:02x}", next);
      ++i;
    } else if ((byte < 0x20 && byte != '\n' && byte != '\t') || byte == 0x7f) {
      safe += fmt::format("\\x{:02x}", byte);
    } else {
      safe += text[i];
    }
  }
  return safe;
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           std::string_view("_-./:=+@,").find(letter) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? "'\\''" : std::string(1, letter);
  return word + "'";
}

std::string shell_command(const std::vector<std::string>& words) {
  std::string command;
  for (const std::string& word : words) command += (command.empty() ? "" : " ") + shell_word(word);
  return command;
}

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
