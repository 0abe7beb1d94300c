#pragma once

#include <ATen/ops/full.h>
#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <cstdint>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace isoloss::engine {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

inline auto raises(const char* text) { return testing::ThrowsMessage<c10::Error>(testing::HasSubstr(text)); }

inline at::Tensor parameter(double value, at::ScalarType dtype = at::kFloat) {
  return at::full({}, value, dtype).requires_grad_();
}

// Uniform in [low, high), also in the first cases of a property.
inline rc::Gen<int64_t> in_range(int64_t low, int64_t high) {
  return rc::gen::resize(100, rc::gen::inRange(low, high));
}

}  // namespace isoloss::engine
