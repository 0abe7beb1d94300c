#pragma once

#include <vector>

#include "isoloss/conformance/case/case.h"

// Where a micro-batch's targets lie once its sequences are cut over the context ranks.
//
// Frameworks cut in two ways. Rank r of n gets either the r-th of n slices, or blocks r and 2n - 1 - r of 2n, which
// evens out the work of causal attention. So all is stated in blocks, of which both ways are made.
namespace isoloss::conformance {

// The length to which a micro-batch is padded. Each block can be cut again over the tensor ranks.
int padded_length(const Case& c, const MicroBatch& micro_batch);

// For each block, how many of its positions predict a target.
std::vector<int> block_targets(const Case& c, const MicroBatch& micro_batch);

bool has_uneven_blocks(const Case& c);
bool has_empty_block(const Case& c);
// Whether the last position of some block predicts a target, whose label then lies in the next block.
bool has_target_at_edge(const Case& c);

enum class Blocks : uint8_t {
  kEven,
  kUneven,     // the last has more targets
  kSomeEmpty,  // only the last has any
  kEdges,      // as many in each, and one across every edge
};

// Gives every sample that layout, and tokens of its own that follow from those it has. Only kEdges crosses an edge.
void lay_out_blocks(Case& c, Blocks layout);

}  // namespace isoloss::conformance
