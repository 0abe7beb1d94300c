# A project of its own, on the installed libraries:  cmake -S . -B build -DCMAKE_PREFIX_PATH=WHERE-ISOLOSS-IS
cmake_minimum_required(VERSION 3.22)
project(outside_project LANGUAGES CXX)

find_package(isoloss 0.1 REQUIRED)
add_executable(one_step one_step.cpp)
target_link_libraries(one_step PRIVATE isoloss::engine isoloss::kernels)
