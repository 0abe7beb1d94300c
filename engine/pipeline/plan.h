#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "isoloss/engine/pipeline/stage.h"
#include "isoloss/engine/window.h"

namespace isoloss::engine {

inline auto fields(Term& term) {
  return std::tie(term.name, term.weight, term.reduction, term.counts, term.weight_sums);
}

// Where each value goes. Every rank works this out from the same gathered facts, and so all find the same mistakes.
namespace pipeline {

using Names = std::vector<std::string>;

// The names that travel between each (sender, receiver). The map's order is the global order of their messages.
using Routes = std::map<std::pair<int, int>, Names>;

// What a rank says once about its stage.
struct Declaration {
  std::string label;
  Names reads, writes;
  Names loss_reads;  // on the last rank
};

inline auto fields(Declaration& d) { return std::tie(d.label, d.reads, d.writes, d.loss_reads); }

struct Wiring {
  std::vector<Declaration> stages;
  std::map<std::string, int> writers;
  std::map<std::string, std::set<int>> input_readers;  // of the names that no stage writes
  Routes values;
};

// Throws if two stages write one name, or if a stage reads what it or a later one writes.
Wiring wire(std::vector<Declaration> stages);

struct InputType {
  std::string name;
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> sizes;
};

inline auto fields(InputType& input) { return std::tie(input.name, input.dtype, input.sizes); }

// What a rank says about its arguments to one step.
struct Supply {
  std::vector<std::vector<InputType>> micro_batches;
  std::vector<Term> terms;  // none without a window
};

inline auto fields(Supply& supply) { return std::tie(supply.micro_batches, supply.terms); }

// An undefined tensor counts as not supplied.
Supply supply_of(const std::vector<Values>& micro_batches, const std::optional<Window>& window);

struct Plan {
  Window window;
  Routes inputs;
};

// Throws unless every reader can get every input of every micro-batch, and the ranks agree on what they both have.
Plan plan_step(const Wiring& wiring, const std::vector<Supply>& supplies, const std::set<std::string>& unbatched);

}  // namespace pipeline
}  // namespace isoloss::engine
