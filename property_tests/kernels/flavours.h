#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace isoloss::ops {

// The ways to run the kernels behind CPU tensors. One program defines them as the CPU's instruction sets, and another
// as the CUDA kernels under the SIMT shim.
std::vector<std::string> flavours();
void use_flavour(const std::string& name);
bool is_emulated();

class Flavoured : public testing::TestWithParam<std::tuple<std::string, at::ScalarType>> {
 protected:
  void SetUp() override {
    use_flavour(std::get<0>(GetParam()));
    at::set_num_threads(1);
  }
  static at::ScalarType dtype() { return std::get<1>(GetParam()); }
};

#define ISOLOSS_FOR_EVERY_FLAVOUR(suite, ...)                                                      \
  INSTANTIATE_TEST_SUITE_P(                                                                        \
      Every, suite, testing::Combine(testing::ValuesIn(flavours()), testing::Values(__VA_ARGS__)), \
      [](const auto& test) { return c10::str(std::get<0>(test.param), "_", std::get<1>(test.param)); })

// All rows, or under emulation, where each row is a block of fibres, about `most` of them.
inline at::Tensor sample_of(const at::Tensor& rows, int64_t most = 2000) {
  // An odd stride that is no multiple of 5 meets every column of a table that is 10 wide.
  return is_emulated() ? rows.slice(0, 0, std::nullopt, rows.size(0) / most / 10 * 10 + 11) : rows;
}

inline rc::Gen<int> range(int low, int high) { return rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high)); }

}  // namespace isoloss::ops
