#pragma once

#include <cstdint>

#include "isoloss/kernels/rows.h"

namespace isoloss::kernels {

// A run of adjacent elements in borrowed memory, and the run that is written from it. They are the same or lie apart.
struct Chunk {
  void* destination = nullptr;
  const void* source = nullptr;
  int64_t size = 0;
  Dtype destination_dtype = Dtype::kFloat32;
  Dtype source_dtype = Dtype::kFloat32;
};

}  // namespace isoloss::kernels
