#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace isoloss::conformance {

// From the outermost axis to the innermost: the tensor ranks of one slice are neighbours.
enum class MeshAxis : uint8_t { kStage, kReplica, kContext, kTensor };

// How a case's ranks are laid out.
struct Mesh {
  int stages = 1;
  int replicas = 1;
  int context = 1;  // ranks that hold different slices of each sequence
  int tensor = 1;   // ranks that hold different parts of the weights

  int size() const { return stages * replicas * context * tensor; }
  bool operator==(const Mesh&) const = default;

  // The ranks whose place differs from this one's only along the axis, in order. They include the rank itself.
  std::vector<int> along(MeshAxis axis, int rank) const {
    const std::array sizes{stages, replicas, context, tensor};
    const auto index = static_cast<size_t>(axis);
    int stride = 1;
    for (size_t inner = index + 1; inner < sizes.size(); ++inner) stride *= sizes.at(inner);
    const int first = rank - (rank / stride % sizes.at(index) * stride);
    std::vector<int> ranks(sizes.at(index));
    for (int place = 0; place < sizes.at(index); ++place) ranks[place] = first + (place * stride);
    return ranks;
  }
};

}  // namespace isoloss::conformance
