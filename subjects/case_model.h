#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

#include "isoloss/conformance/subject/subject.h"
#include "isoloss/engine/parallel.h"
#include "isoloss/subjects/batch.h"

namespace isoloss::subjects {

struct Outputs {
  at::Tensor logits;
  at::Tensor values;  // if there is a value head
};

// The case model as a LibTorch user would write it. It shares no code with the reference. A context rank runs it on its
// slice of the sequences. A tensor rank holds part of each matrix, and between the layers a slice of that slice.
class CaseModel {
 public:
  CaseModel(const conformance::Case& c, const conformance::Weights& weights, at::Device device, engine::Axes axes = {});

  Outputs forward(const at::Tensor& input_ids, const at::Tensor& attention_mask) const;

  // The parts of `forward`. A pipeline stage has the weights of only those that it calls.
  at::Tensor embed(const at::Tensor& input_ids) const;
  at::Tensor layer(int index, const at::Tensor& hidden, const at::Tensor& attention_mask) const;
  at::Tensor final_states(const at::Tensor& hidden, const at::Tensor& embedded) const;
  at::Tensor logits(const at::Tensor& states) const;

  const at::Tensor& parameter(const std::string& name) const { return parameters_.at(name); }
  std::vector<at::Tensor> parameters() const;
  const engine::Axes& axes() const { return axes_; }
  // The whole weights, from tensors that come in the parameters' order, such as their fp32 masters.
  conformance::Weights named(const std::vector<at::Tensor>& tensors) const;

 private:
  at::Tensor hidden_states(const at::Tensor& input_ids, const at::Tensor& attention_mask) const;
  at::Tensor normalize(const std::string& module, const at::Tensor& hidden) const;
  at::Tensor project(const std::string& module, const at::Tensor& hidden) const;

  conformance::Model model_;
  engine::Axes axes_;
  int64_t first_token_ = 0;  // of this rank's part of the vocabulary
  std::map<std::string, at::Tensor> parameters_;
};

}  // namespace isoloss::subjects
