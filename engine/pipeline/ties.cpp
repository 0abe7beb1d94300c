#include "isoloss/engine/pipeline/ties.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>
#include <span>
#include <string>
#include <tuple>

namespace isoloss::engine::pipeline {
namespace {

using Tensors = std::vector<at::Tensor>;

std::span<const int> borrowers(const Tie& tie) { return std::span(tie.holders).subspan(1); }

Tensors gradient_of(const Tie& tie) {
  const at::Tensor& gradient = tie.master.grad();
  return {gradient.defined() ? gradient.to_dense() : gradient};
}

}  // namespace

std::vector<Tie> find_ties(Grid& grid, const Values& tied, const MasterWeights& weights) {
  using Holding = std::tuple<std::string, std::string, std::string>;  // the name, the type and the stage's label
  std::vector<Holding> holdings;
  std::map<std::string, Tie> ties;
  grid.together("Pipeline", [&] {
    const Tensors& parameters = weights.parameters();
    for (const auto& entry : tied) {
      const auto& [name, tensor] = entry;
      const auto is_it = [&](const at::Tensor& other) { return other.is_same(entry.second); };
      const auto parameter = std::ranges::find_if(parameters, is_it);
      TORCH_CHECK_VALUE(parameter != parameters.end(), "a tied weight must be a parameter of the optimizer, but '",
                        name, "' of ", grid.label(), " is not");
      TORCH_CHECK_VALUE(std::ranges::count_if(tied, is_it, &Values::value_type::second) == 1,
                        "a tied weight must have one name, but '", name, "' of ", grid.label(), " has another");
      ties[name].master = weights.masters()[parameter - parameters.begin()];
      holdings.emplace_back(name, c10::str(tensor.scalar_type(), tensor.sizes()), grid.label());
    }
  });

  const std::vector<std::vector<Holding>> all = grid.gather(holdings);
  grid.together("Pipeline", [&] {
    for (const auto& [name, type, label] : holdings) {
      for (int stage = 0; stage < std::ssize(all); ++stage) {
        for (const auto& [other_name, other_type, other_label] : all[stage]) {
          if (other_name != name) continue;
          TORCH_CHECK_VALUE(other_type == type, "tied weights must be alike, but '", name, "' is ", type, " in ", label,
                            " and ", other_type, " in ", other_label);
          ties[name].holders.push_back(stage);
        }
      }
    }
  });

  std::vector<Tie> ordered;
  for (const auto& [name, tie] : ties) ordered.push_back(tie);
  return ordered;
}

void copy_from_owners(Grid& grid, const std::vector<Tie>& ties) {
  const c10::NoGradGuard no_grad;
  for (const Tie& tie : ties) {
    if (tie.holders[0] == grid.stage()) {
      for (const int peer : borrowers(tie)) grid.send(peer, [&] { return Tensors{tie.master}; });
    } else {
      grid.receive(tie.holders[0], [&](const Tensors& weight) { tie.master.copy_(weight.at(0)); });
    }
  }
}

void add_tied_gradients(Grid& grid, const std::vector<Tie>& ties) {
  const c10::NoGradGuard no_grad;
  for (const Tie& tie : ties) {
    at::Tensor& sum = tie.master.mutable_grad();
    if (tie.holders[0] != grid.stage()) {
      grid.send(tie.holders[0], [&] { return gradient_of(tie); });
      grid.receive(tie.holders[0], [&](const Tensors& total) { sum = total.at(0); });
      continue;
    }
    for (const int peer : borrowers(tie)) {
      grid.receive(peer, [&](const Tensors& part) {
        if (part.at(0).defined()) sum = sum.defined() ? part[0].add_(sum) : part[0];
      });
    }
    for (const int peer : borrowers(tie)) grid.send(peer, [&] { return gradient_of(tie); });
  }
}

}  // namespace isoloss::engine::pipeline
