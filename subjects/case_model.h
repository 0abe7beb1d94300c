#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

#include "isoloss/conformance/subject.h"

namespace isoloss::subjects {

// A micro-batch as [B, T] tensors.
struct Batch {
  at::Tensor input_ids;
  at::Tensor labels;
  at::Tensor attention_mask;
};

Batch collate(conformance::MicroBatch samples);

// The case model as a LibTorch user would write it. It shares no code with the reference.
class CaseModel {
 public:
  CaseModel(const conformance::Model& model, const conformance::Weights& weights);

  at::Tensor logits(const Batch& batch) const;
  std::vector<at::Tensor> parameters() const;
  conformance::Weights weights() const;

 private:
  at::Tensor layer(int index, const at::Tensor& hidden, const at::Tensor& attention_mask) const;
  at::Tensor normalize(const std::string& module, const at::Tensor& hidden) const;
  at::Tensor project(const std::string& module, const at::Tensor& hidden) const;

  conformance::Model model_;
  std::map<std::string, at::Tensor> parameters_;
};

}  // namespace isoloss::subjects
