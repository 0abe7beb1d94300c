#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

// A recomputed forward pass must draw the numbers that it drew the first time. Ranks that are threads share the default
// generators, so a pass that is recorded or replayed runs alone in its process.
namespace isoloss::engine::pipeline {

// The states of the default generators of the CPU and of the device.
using RandomState = std::vector<at::Tensor>;

// Runs work that may draw numbers, beside other such work.
void run_drawing(const std::function<void()>& work);

// Returns the state from which `work` started.
RandomState run_recorded(at::Device device, const std::function<void()>& work);

// Runs `work` from `state`, and leaves the generators as they were before.
void run_replayed(at::Device device, const RandomState& state, const std::function<void()>& work);

}  // namespace isoloss::engine::pipeline
