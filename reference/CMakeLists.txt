isoloss_library(reference cross_entropy.cpp model.cpp objective.cpp rlhf.cpp step.cpp)
isoloss_use_torch(isoloss_reference PUBLIC)
