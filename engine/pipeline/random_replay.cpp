#include "isoloss/engine/pipeline/random_replay.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <mutex>
#include <shared_mutex>

namespace isoloss::engine::pipeline {
namespace {

std::shared_mutex generators_in_use;

std::vector<at::Generator> generators_of(at::Device device) {
  std::vector<at::Generator> generators{at::globalContext().defaultGenerator(at::kCPU)};
  if (!device.is_cpu()) generators.push_back(at::globalContext().defaultGenerator(device));
  return generators;
}

RandomState current_state(at::Device device) {
  RandomState state;
  for (at::Generator& generator : generators_of(device)) {
    const std::lock_guard lock(generator.mutex());
    state.push_back(generator.get_state());
  }
  return state;
}

void set_state(at::Device device, const RandomState& state) {
  auto next = state.begin();
  for (at::Generator& generator : generators_of(device)) {
    const std::lock_guard lock(generator.mutex());
    generator.set_state(*next++);
  }
}

}  // namespace

void run_drawing(const std::function<void()>& work) {
  const std::shared_lock lock(generators_in_use);
  work();
}

RandomState run_recorded(at::Device device, const std::function<void()>& work) {
  const std::lock_guard lock(generators_in_use);
  RandomState state = current_state(device);
  work();
  return state;
}

void run_replayed(at::Device device, const RandomState& state, const std::function<void()>& work) {
  const std::lock_guard lock(generators_in_use);
  const auto restore = c10::make_scope_exit([device, before = current_state(device)] { set_state(device, before); });
  set_state(device, state);
  work();
}

}  // namespace isoloss::engine::pipeline
