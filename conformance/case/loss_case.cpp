#include "isoloss/conformance/case/loss_case.h"

namespace isoloss::conformance {

bool LossCase::is_valid() const {
  const bool has_shape = rows >= 1 && vocab >= 2 && vocab <= 1 << 18 && rows <= (1 << 24) / vocab && ignored >= 0 &&
                         targets() >= 0 && shards >= 1 && shards <= 8 && shards <= vocab &&
                         (uneven_shards || vocab % shards == 0);
  const bool has_options = label_smoothing >= 0 && label_smoothing <= 1 && z_loss >= 0 && softcap >= 0 &&
                           normalizer >= 0 && (reduction == "mean" || reduction == "sum" || reduction == "none");
  return has_shape && has_options && seed >= 0 && masked >= 0 && masked <= 1 && (strides != Strides::kFar || rows == 3);
}

}  // namespace isoloss::conformance
