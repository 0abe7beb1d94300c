#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

#include "isoloss/conformance/case/case.h"

namespace isoloss::subjects {

// A micro-batch as tensors [B, ...], by the names of conformance::inputs_of.
using Batch = std::map<std::string, at::Tensor>;

Batch collate(const conformance::Case& c, conformance::MicroBatch samples, at::Device device);

}  // namespace isoloss::subjects
