#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>
#include <vector>

namespace isoloss::conformance {

// An enum gets its names on the wire and in output by specialising this, in the order of its values.
template <typename Enum>
inline constexpr std::array<const char*, 0> kNames{};

template <typename Enum>
concept Named = !kNames<Enum>.empty();

template <Named Enum>
const char* name_of(Enum value) {
  return kNames<Enum>.at(static_cast<size_t>(value));
}

template <Named Enum>
std::vector<Enum> all() {
  std::vector<Enum> values;
  for (size_t i = 0; i < kNames<Enum>.size(); ++i) values.push_back(static_cast<Enum>(i));
  return values;
}

template <Named Enum>
std::optional<Enum> named(std::string_view name) {
  for (size_t i = 0; i < kNames<Enum>.size(); ++i) {
    if (name == kNames<Enum>[i]) return static_cast<Enum>(i);
  }
  return std::nullopt;
}

}  // namespace isoloss::conformance
