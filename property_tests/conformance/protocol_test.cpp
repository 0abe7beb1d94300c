#include "isoloss/conformance/subject/protocol.h"

#include <gmock/gmock.h>

#include <cmath>

#include "every_feature.h"
#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/run/settings.h"

namespace isoloss::conformance {
namespace {

TEST(Protocol, ARunRequestSurvivesTheWire) {
  const Weights weights{{"w", {1.0, -0.375, 0x1p-140}}};
  for (const Property* property : selected_properties({})) {
    const Declaration declaration = with_every_feature(4);
    if (property->scenario.lacks(declaration)) continue;
    const Case c = generate([&] { return property->scenario.draw(declaration); }, 1, property->name, 2);
    const RunRequest request = parse_run_request(run_request("", c, weights, {}));
    EXPECT_EQ(request.c, c);
    EXPECT_EQ(request.initial, weights);
  }
}

std::string reply_with(const std::string& header, std::string_view data) {
  std::string file(8, '\0');
  file[0] = static_cast<char>(header.size());
  file += header + std::string(data);
  return R"({"status": "ok", "ranks": [[{"loss": "nan", "weights": {"w": {"tensor": "a"}}}]], "tensor_bytes": )" +
         std::to_string(file.size()) + "}\n" + file;
}

constexpr std::string_view kTwoNumbers("\x00\x00\x80\x3f\x00\x00\x20\xc0", 8);

TEST(Protocol, TensorsComeFromASafetensorsFile) {
  const Trace observed =
      parse_run_reply(reply_with(R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})", kTwoNumbers));
  EXPECT_THAT(observed.ranks.at(0).at(0).weights.at("w"), testing::ElementsAre(1.0, -2.5));
  EXPECT_TRUE(std::isnan(observed.ranks[0][0].loss.value()));
}

TEST(Protocol, NonsenseIsAProtocolError) {
  for (const char* reply : {"", "[]", R"({"status": "fine"})", R"({"status": "ok"})", R"({"tensor_bytes": 9})",
                            R"({"status": "ok", "ranks": [[{"loss": "low", "weights": {}}]]})",
                            R"({"status": "ok", "ranks": [[{"loss": 1, "weights": {"w": "0000803f"}}]]})"}) {
    EXPECT_THROW(parse_run_reply(reply), ProtocolError) << reply;
  }
  for (const char* header :
       {"{}", R"({"a":{"dtype":"F16","data_offsets":[0,8]}})", R"({"a":{"dtype":"F32","data_offsets":[0,12]}})",
        R"({"a":{"dtype":"F32","data_offsets":[0,7]}})"}) {
    EXPECT_THROW(parse_run_reply(reply_with(header, kTwoNumbers)), ProtocolError) << header;
  }
}

TEST(Protocol, TheFirstVersionIsRefusedByName) {
  EXPECT_THAT([] { parse_load_reply(R"({"protocol": 1, "status": "ok", "variants": [{}]})"); },
              testing::ThrowsMessage<ProtocolError>(testing::HasSubstr("it speaks protocol 1")));
}

}  // namespace
}  // namespace isoloss::conformance
