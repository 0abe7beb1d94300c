isoloss_library(ops SHARED torch/cross_entropy.cpp)
isoloss_use_torch(isoloss_ops PUBLIC)
