isoloss_library(reference cross_entropy.cpp model.cpp step.cpp)
isoloss_use_torch(isoloss_reference PUBLIC)
