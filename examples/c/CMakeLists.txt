# texelc export model.onnx --name net -o exported
# cmake -S examples/c -B build -DEXPORTED=$PWD/exported && cmake --build build
cmake_minimum_required(VERSION 3.10)
project(run C)

add_subdirectory("${EXPORTED}" net)
add_executable(run run.c)
target_link_libraries(run PRIVATE net)
