#include "isoloss/reports/unescaped.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>

namespace isoloss::reports {
namespace {

struct Escape {
  size_t length;
  std::string meaning;
};

std::optional<Escape> byte_escape(std::string_view text, size_t lead) {
  unsigned char byte = 0;
  const char* const digits = text.data() + lead;
  if (text.size() < lead + 2 || std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2) return std::nullopt;
  return Escape{lead + 2, std::string(1, static_cast<char>(byte))};
}

std::optional<Escape> backslash_escape(std::string_view text) {
  if (text.size() < 2 || text.front() != '\\') return std::nullopt;
  if (text[1] == 'x') return byte_escape(text, 2);
  if (const size_t at = std::string_view("\\\"'/bfnrt").find(text[1]); at != std::string_view::npos) {
    return Escape{2, std::string(1, "\\\"'/\b\f\n\r\t"[at])};
  }
  if (text[1] != 'u') return std::nullopt;
  for (const size_t length : {6, 12}) {  // one code unit, or a surrogate pair
    const std::string_view units = text.substr(0, length);
    const auto json = nlohmann::json::parse('"' + std::string(units) + '"', nullptr, /*allow_exceptions=*/false);
    if (json.is_string()) return Escape{units.size(), json.get<std::string>()};
  }
  return std::nullopt;
}

std::optional<Escape> url_escape(std::string_view text) {
  if (text.front() == '+') return Escape{1, " "};
  return text.front() == '%' ? byte_escape(text, 1) : std::nullopt;
}

Unescaped without(const Unescaped& given, std::optional<Escape> (*escape_at)(std::string_view)) {
  Unescaped plain;
  for (size_t at = 0; at < given.text.size();) {
    const Escape escape = escape_at(std::string_view(given.text).substr(at)).value_or(Escape{1, {given.text[at]}});
    plain.text += escape.meaning;
    plain.origins.resize(plain.text.size(), given.origins[at]);
    at += escape.length;
  }
  plain.origins.push_back(given.origins.back());
  return plain;
}

}  // namespace

std::vector<Unescaped> readings_of(std::string_view text) {
  constexpr size_t kMostLayers = 3;
  std::vector<Unescaped> readings{{std::string(text), std::vector<uint32_t>(text.size() + 1)}};
  std::iota(readings.front().origins.begin(), readings.front().origins.end(), 0);
  while (readings.size() <= kMostLayers && readings.back().text.find('\\') != std::string::npos) {
    readings.push_back(without(readings.back(), backslash_escape));
  }
  if (text.find_first_of("%+") != std::string_view::npos) readings.push_back(without(readings.front(), url_escape));
  return readings;
}

}  // namespace isoloss::reports
