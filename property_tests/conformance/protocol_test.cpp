#include "isoloss/conformance/subject/protocol.h"

#include <gmock/gmock.h>

#include <cmath>

#include "every_feature.h"
#include "isoloss/conformance/generate/draw.h"
#include "isoloss/conformance/run/selection.h"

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

TEST(Protocol, TensorsAreLittleEndianFp32InHex) {
  const Observation observed =
      parse_run_reply(R"({"status": "ok", "ranks": [[{"loss": "nan", "weights": {"w": "0000803f000020c0"}}]]})");
  EXPECT_THAT(observed.ranks.at(0).at(0).weights.at("w"), testing::ElementsAre(1.0, -2.5));
  EXPECT_TRUE(std::isnan(observed.ranks[0][0].loss.value()));
}

TEST(Protocol, NonsenseIsAProtocolError) {
  for (const char* reply : {"", "[]", R"({"status": "fine"})", R"({"status": "ok"})",
                            R"({"status": "ok", "ranks": [[{"loss": "low", "weights": {}}]]})",
                            R"({"status": "ok", "ranks": [[{"loss": 1, "weights": {"w": "0000803"}}]]})",
                            R"({"status": "ok", "ranks": [[{"loss": 1, "weights": {"w": "0000803g"}}]]})"}) {
    EXPECT_THROW(parse_run_reply(reply), ProtocolError) << reply;
  }
  EXPECT_THROW(parse_load_reply(R"({"protocol": 2, "status": "ok", "variants": [{}]})"), ProtocolError);
}

}  // namespace
}  // namespace isoloss::conformance
