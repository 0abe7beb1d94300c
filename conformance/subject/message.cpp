#include "isoloss/conformance/subject/message.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace isoloss::conformance {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

Json parse_line(std::string_view line) {
  // Copying a JSON value recurses.
  return Json::parse(line, [](int depth, Json::parse_event_t, Json&) {
    if (depth > 64) throw ProtocolError("a message is nested deeper than 64");
    return true;
  });
}

void take_tensors(Json& json, Json& header, std::string& data) {
  if (json.is_structured()) std::ranges::for_each(json, [&](Json& item) { take_tensors(item, header, data); });
  if (!json.is_binary()) return;
  const Json::binary_t& bytes = json.get_binary();
  const std::string name = std::to_string(header.size());
  header[name] = {
      {"dtype", "F32"}, {"shape", {bytes.size() / 4}}, {"data_offsets", {data.size(), data.size() + bytes.size()}}};
  data.append(bytes.begin(), bytes.end());
  json = {{"tensor", name}};
}

void put_tensors(Json& json, const Json& header, std::string_view data) {
  if (json.size() == 1 && json.contains("tensor") && json["tensor"].is_string()) {
    const Json& tensor = header.at(json["tensor"].get<std::string>());
    const auto [begin, end] = tensor.at("data_offsets").get<std::pair<size_t, size_t>>();
    if (tensor.at("dtype") != "F32" || begin > end || end > data.size() || (end - begin) % 4 != 0) {
      throw ProtocolError("a tensor does not hold a whole number of fp32 values");
    }
    json = Json::binary({data.begin() + begin, data.begin() + end});
  } else if (json.is_structured()) {
    for (Json& item : json) put_tensors(item, header, data);
  }
}

}  // namespace

std::optional<size_t> message_size(std::string_view bytes) {
  const size_t end = bytes.find('\n');
  if (end == std::string_view::npos) return std::nullopt;
  try {
    return end + 1 + std::min(parse_line(bytes.substr(0, end)).value("tensor_bytes", size_t{0}), size_t{1} << 60U);
  } catch (const Json::exception&) {
    return end + 1;  // Its reader says what is wrong with it.
  }
}

std::string pack(Json json) {
  Json header;
  std::string data;
  take_tensors(json, header, data);
  std::string tensors;
  if (!header.is_null()) {
    const std::string text = header.dump();
    const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{text.size()});
    tensors = std::string(length.begin(), length.end()) + text + data;
    json["tensor_bytes"] = tensors.size();
  }
  return json.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n" + tensors;
}

Json unpack(std::string_view message) {
  const std::string_view line = message.substr(0, message.find('\n'));
  Json json = parse_line(line);
  if (!json.contains("tensor_bytes")) return json;
  const std::string_view file = message.substr(std::min(line.size() + 1, message.size()));
  uint64_t length = UINT64_MAX;
  if (file.size() >= sizeof length) std::memcpy(&length, file.data(), sizeof length);
  if (length == UINT64_MAX || length > file.size() - sizeof length) throw ProtocolError("its tensors are cut short");
  put_tensors(json, parse_line(file.substr(sizeof length, length)), file.substr(sizeof length + length));
  return json;
}

Json encode_tensors(const Weights& tensors) {
  Json json = Json::object();
  for (const auto& [name, values] : tensors) {
    const std::vector<float> narrow(values.begin(), values.end());
    const auto* const bytes = reinterpret_cast<const uint8_t*>(narrow.data());
    json[name] = Json::binary({bytes, bytes + (4 * narrow.size())});
  }
  return json;
}

Weights decode_tensors(const Json& json) {
  Weights tensors;
  for (const auto& [name, tensor] : json.items()) {
    const Json::binary_t& bytes = tensor.get_binary();
    std::vector<float> narrow(bytes.size() / 4);
    std::ranges::copy(bytes, reinterpret_cast<uint8_t*>(narrow.data()));
    tensors[name].assign(narrow.begin(), narrow.end());
  }
  return tensors;
}

Json encode_number(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

double decode_number(const Json& json) {
  return json == "nan" || json == "inf" || json == "-inf" ? std::stod(json.get<std::string>()) : json.get<double>();
}

}  // namespace isoloss::conformance
