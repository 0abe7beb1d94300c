#include <iostream>
#include <nlohmann/json.hpp>

#include "example_batch.h"

namespace isoloss::reference {
namespace {

std::vector<double> values(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kDouble).contiguous();
  return {flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel()};
}

nlohmann::json example_step(bool tied) {
  const Model model = example_model(tied);
  const Weights weights = initial_weights(model, 5);
  const Batch batch = example_batch();
  const Step step = unsplit_step(model, weights, batch, example_shares());
  nlohmann::json json{
      {"input_ids", values(batch.at("input_ids"))},
      {"labels", values(batch.at("labels"))},
      {"logits", values(forward(model, weights, batch.at("input_ids"), batch.at("attention_mask")).logits)},
      {"loss", step.loss}};
  for (const auto& [name, weight] : weights) {
    json["weights"][name] = values(weight);
    json["gradient"][name] = values(step.gradient.at(name));
  }
  return json;
}

}  // namespace
}  // namespace isoloss::reference

int main() {
  using isoloss::reference::example_step;
  std::cout << nlohmann::json{{"untied", example_step(false)}, {"tied", example_step(true)}};
}
