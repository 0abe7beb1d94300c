isoloss_test(reference reference_test.cpp rlhf_test.cpp)
isoloss_use_torch(reference_test PRIVATE)
target_link_libraries(reference_test PRIVATE isoloss::reference)

# test_llama.py compares what this prints with the real LlamaForCausalLM.
add_executable(print_reference_step print_reference_step.cpp)
isoloss_use_torch(print_reference_step PRIVATE)
target_link_libraries(print_reference_step PRIVATE isoloss::reference nlohmann_json::nlohmann_json)
