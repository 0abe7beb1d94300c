#include "isoloss/conformance/kernel/loss_case.h"

#include <fmt/format.h>

#include <cmath>
#include <vector>

#include "isoloss/conformance/case_json.h"
#include "isoloss/conformance/protocol.h"
#include "isoloss/reports/words.h"

namespace isoloss::conformance {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossCase, dtype, rows, vocab, seed, spread, centre, masked, ignored, poisoned,
                                   strides, upstream, shards, uneven_shards, weight, label_smoothing, z_loss, softcap,
                                   reduction, ignore_index, shift, normalizer)

bool LossCase::is_valid() const {
  const bool has_shape = rows >= 1 && vocab >= 2 && vocab <= 1 << 18 && rows <= (1 << 24) / vocab && ignored >= 0 &&
                         targets() >= 0 && shards >= 1 && shards <= 8 && shards <= vocab &&
                         (uneven_shards || vocab % shards == 0);
  const bool has_options = label_smoothing >= 0 && label_smoothing <= 1 && z_loss >= 0 && softcap >= 0 &&
                           normalizer >= 0 && (reduction == "mean" || reduction == "sum" || reduction == "none");
  return has_shape && has_options && seed >= 0 && masked >= 0 && masked <= 1 && (strides != Strides::kFar || rows == 3);
}

std::string describe(const LossCase& c) {
  std::vector<std::string> parts{fmt::format("{} x {} {} logits", c.rows, c.vocab, name_of(c.dtype))};
  if (c.spread != 1 || c.centre != 0) parts.front() += fmt::format(" within about {:g} of {:g}", c.spread, c.centre);
  const auto add_if = [&](bool applies, std::string part) {
    if (applies) parts.push_back(std::move(part));
  };
  add_if(c.masked > 0, "some of them -inf");
  add_if(c.strides != Strides::kDense,
         c.strides == Strides::kFar ? "the last row past element 2^31" : fmt::format("{} strides", name_of(c.strides)));
  add_if(c.ignored > 0, reports::counted(c.ignored, "ignored row") + (c.poisoned ? " of NaN" : ""));
  add_if(c.upstream != 1, fmt::format("upstream gradient {:g}", c.upstream));
  add_if(c.shards > 1, fmt::format("{} {}shards", c.shards, c.uneven_shards ? "uneven " : ""));
  add_if(c.weight, "class weights");
  add_if(c.label_smoothing != 0, fmt::format("label_smoothing={:g}", c.label_smoothing));
  add_if(c.z_loss != 0, fmt::format("z_loss={:g}", c.z_loss));
  add_if(c.softcap != 0, fmt::format("softcap={:g}", c.softcap));
  add_if(c.reduction != "mean", "reduction=" + c.reduction);
  add_if(c.ignore_index != kNoTarget, fmt::format("ignore_index={}", c.ignore_index));
  add_if(c.shift, "shift=True");
  add_if(c.normalizer != 0, fmt::format("normalizer={}", c.normalizer));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string loss_case_to_json(const LossCase& c) { return nlohmann::json(c).dump(); }

LossCase loss_case_from_json(std::string_view text) try {
  const auto c = nlohmann::json::parse(text).get<LossCase>();
  if (!c.is_valid()) throw ProtocolError("it has a size or an option out of range");
  return c;
} catch (const nlohmann::json::exception& error) {
  throw ProtocolError(error.what());
}

}  // namespace isoloss::conformance
