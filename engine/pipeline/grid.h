#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "isoloss/engine/pipeline/encoding.h"

namespace isoloss::engine::pipeline {

// Every rank's text, in the order of the ranks.
std::vector<std::string> gather_texts(c10d::ProcessGroup& group, const std::string& text, at::Device device);

// One rank's place among the stages and the replicas, and its ways to reach the others.
//
// A rank whose work has failed goes on sending and receiving in the agreed order, but its messages are empty. So no
// rank is left waiting, on any back end, and all of them throw at the next `raise_together`.
class Grid {
 public:
  Grid(c10::intrusive_ptr<c10d::ProcessGroup> stages, c10::intrusive_ptr<c10d::ProcessGroup> replicas,
       c10::intrusive_ptr<c10d::ProcessGroup> tensor, at::Device device, const std::string& stage_name);

  c10d::ProcessGroup& stages() const { return *stages_; }
  c10d::ProcessGroup& replicas() const { return *replicas_; }
  at::Device device() const { return device_; }
  int stage() const { return stages_->getRank(); }
  bool is_last() const { return stage() == stages_->getSize() - 1; }
  const std::string& label() const { return label_; }  // such as "stage 1 ('decoder')"

  // Runs `work` unless this rank knows of a failure, and keeps what it throws, after `context` if there is one.
  void attempt(const std::string& context, const std::function<void()>& work);

  // Every rank calls this. If any has failed, all throw the first failure and forget it.
  void raise_together(const char* op);

  // Every rank calls this. `work` runs as in `attempt`, and its failure is thrown on all ranks.
  void together(const char* op, const std::function<void()>& work);

  // One message to or from another stage. The functions run as in `attempt`.
  void send(int peer, const std::function<std::vector<at::Tensor>()>& make);
  void receive(int peer, const std::function<void(std::vector<at::Tensor>)>& use);

  // Every stage's value.
  template <typename T>
  std::vector<T> gather(const T& value) const {
    std::vector<T> values;
    for (const std::string& text : gather_texts(*stages_, encode(value), device_)) values.push_back(decode<T>(text));
    return values;
  }

 private:
  c10::intrusive_ptr<c10d::ProcessGroup> stages_;
  c10::intrusive_ptr<c10d::ProcessGroup> replicas_;
  c10::intrusive_ptr<c10d::ProcessGroup> tensor_;
  at::Device device_;
  std::string label_;
  bool stopped_ = false;  // by this rank's failure or another's
  std::string failure_;   // this rank's
};

}  // namespace isoloss::engine::pipeline
