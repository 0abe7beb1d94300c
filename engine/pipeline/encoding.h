#pragma once

#include <c10/util/Exception.h>

#include <cstring>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

// Plain data as bytes, for ranks of one build. It takes numbers, strings, vectors, pairs, tuples, and any struct for
// which `fields(value)` ties the members.
namespace isoloss::engine::pipeline {

// Calls `bytes(pointer, size)` on each part of `value`. If that writes, containers grow to what it wrote.
template <typename T, typename Bytes>
void visit_bytes(T& value, Bytes& bytes) {
  const auto visit_all = [&](auto&... parts) { (visit_bytes(parts, bytes), ...); };
  if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
    bytes(&value, sizeof value);
  } else if constexpr (requires { value.resize(0); }) {
    size_t size = value.size();
    bytes(&size, sizeof size);
    value.resize(size);
    for (auto& element : value) visit_bytes(element, bytes);
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply(visit_all, value);
  } else {
    std::apply(visit_all, fields(value));
  }
}

template <typename T>
std::string encode(T value) {
  std::string text;
  auto append = [&](const void* part, size_t size) { text.append(static_cast<const char*>(part), size); };
  visit_bytes(value, append);
  return text;
}

template <typename T>
T decode(std::string_view text) {
  T value{};
  auto take = [&](void* part, size_t size) {
    TORCH_CHECK(size <= text.size(), "Pipeline: all ranks must make the same call, but one sent something else");
    std::memcpy(part, text.data(), size);
    text.remove_prefix(size);
  };
  visit_bytes(value, take);
  return value;
}

}  // namespace isoloss::engine::pipeline
