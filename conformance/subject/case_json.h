#pragma once

#include <nlohmann/json.hpp>

#include "isoloss/conformance/subject/protocol.h"

namespace isoloss::conformance {

void to_json(nlohmann::json& json, const Case& c);
void from_json(const nlohmann::json& json, Case& c);

}  // namespace isoloss::conformance

template <isoloss::conformance::Named Enum>
struct nlohmann::adl_serializer<Enum> {
  static void to_json(json& to, Enum value) { to = isoloss::conformance::name_of(value); }
  static void from_json(const json& from, Enum& value) {
    const std::optional<Enum> found = isoloss::conformance::named<Enum>(from.get<std::string>());
    if (!found) throw isoloss::conformance::ProtocolError("unknown name " + from.dump());
    value = *found;
  }
};
