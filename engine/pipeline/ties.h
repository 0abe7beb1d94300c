#pragma once

#include <vector>

#include "isoloss/engine/master_weights.h"
#include "isoloss/engine/pipeline/grid.h"
#include "isoloss/engine/pipeline/stage.h"

// Weights that several stages hold. Every rank calls these. After `find_ties`, a failure stays in the grid.
namespace isoloss::engine::pipeline {

struct Tie {
  at::Tensor master;         // this stage's copy
  std::vector<int> holders;  // ascending; the first owns the weight
};

// This stage's ties, in the order of their names, which is the global order of their messages. Throws on every rank if
// a tied tensor is not the optimizer's, or differs from another stage's in dtype or shape.
std::vector<Tie> find_ties(Grid& grid, const Values& tied, const MasterWeights& weights);

void copy_from_owners(Grid& grid, const std::vector<Tie>& ties);

// Gives every copy the same sum of all their gradients, bit for bit.
void add_tied_gradients(Grid& grid, const std::vector<Tie>& ties);

}  // namespace isoloss::engine::pipeline
