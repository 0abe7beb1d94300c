#pragma once

#include "isoloss/subjects/in_process_engine.h"

namespace isoloss::conformance {

inline Declaration with_every_feature(int max_world) {
  Declaration declaration = subjects::load_in_process_engine().variants.front()->declaration();
  declaration.max_world = max_world;
  return declaration;
}

}  // namespace isoloss::conformance
