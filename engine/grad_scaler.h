#pragma once

#include <cstdint>

namespace isoloss::engine {

// The defaults are those of torch.amp.GradScaler.
struct DynamicScaling {
  double initial_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;  // clean steps in a row
};

// The fp16 factor, which lifts small gradients above fp16's underflow. It appears in no loss that the engine returns.
class GradScaler {
 public:
  struct State {
    double scale = 1;
    int64_t clean_steps = 0;  // since the last overflow or growth
  };

  static GradScaler fixed(double scale);

  // Backs off after an overflow and grows after enough clean steps, within the normal numbers of fp32.
  static GradScaler dynamic(const DynamicScaling& scaling = {});

  double scale() const { return state_.scale; }
  bool is_dynamic() const { return scaling_.backoff_factor < 1; }

  void update(bool overflowed);

  const State& state() const { return state_; }
  void restore(const State& state);

 private:
  explicit GradScaler(const DynamicScaling& scaling);

  DynamicScaling scaling_;
  State state_;
};

}  // namespace isoloss::engine
