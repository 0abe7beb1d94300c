#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

#include "isoloss/conformance/subject/subject.h"
#include "isoloss/subjects/batch.h"

namespace isoloss::subjects {

struct Outputs {
  at::Tensor logits;
  at::Tensor values;  // if there is a value head
};

// The case model as a LibTorch user would write it. It shares no code with the reference.
class CaseModel {
 public:
  CaseModel(const conformance::Case& c, const conformance::Weights& weights, at::Device device);

  Outputs forward(const at::Tensor& input_ids, const at::Tensor& attention_mask) const;

  // The parts of `forward`. A pipeline stage has the weights of only those that it calls.
  at::Tensor embed(const at::Tensor& input_ids) const;
  at::Tensor layer(int index, const at::Tensor& hidden, const at::Tensor& attention_mask) const;
  at::Tensor final_states(const at::Tensor& hidden, const at::Tensor& embedded) const;
  at::Tensor logits(const at::Tensor& states) const;

  const at::Tensor& parameter(const std::string& name) const { return parameters_.at(name); }
  std::vector<at::Tensor> parameters() const;
  // Gives the parameters' names to tensors that come in their order, such as their fp32 masters.
  conformance::Weights named(const std::vector<at::Tensor>& tensors) const;

 private:
  at::Tensor hidden_states(const at::Tensor& input_ids, const at::Tensor& attention_mask) const;
  at::Tensor normalize(const std::string& module, const at::Tensor& hidden) const;
  at::Tensor project(const std::string& module, const at::Tensor& hidden) const;

  conformance::Model model_;
  std::map<std::string, at::Tensor> parameters_;
};

}  // namespace isoloss::subjects
