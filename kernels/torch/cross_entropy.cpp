#include "isoloss/kernels/torch/cross_entropy.h"
