// What the worker protocol and trace files are made of. A message is one line of JSON. If that has the field
// `tensor_bytes`, a safetensors file of that size follows, and {"tensor": NAME} in the line stands for one of its
// tensors.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "isoloss/conformance/subject/protocol.h"

namespace isoloss::conformance {

// The size of the message that starts these bytes, once they hold its line.
std::optional<size_t> message_size(std::string_view bytes);

// In a JSON value, a tensor is a binary value with its fp32 numbers. `unpack` throws ProtocolError or a JSON exception.
std::string pack(nlohmann::json json);
nlohmann::json unpack(std::string_view message);

nlohmann::json encode_tensors(const Weights& tensors);
Weights decode_tensors(const nlohmann::json& json);

// JSON cannot spell "nan", "inf" and "-inf", so they are texts.
nlohmann::json encode_number(double value);
double decode_number(const nlohmann::json& json);

}  // namespace isoloss::conformance
