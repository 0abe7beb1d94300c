isoloss_library(reference cross_entropy.cpp model.cpp rlhf.cpp step.cpp)
isoloss_use_torch(isoloss_reference PUBLIC)
