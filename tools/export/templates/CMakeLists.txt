# Use it with add_subdirectory, and link the target NAME.
cmake_minimum_required(VERSION 3.10)
project(NAME C)

add_library(NAME STATIC NAME.c)
set_target_properties(NAME PROPERTIES C_STANDARD 99 POSITION_INDEPENDENT_CODE ON)
target_include_directories(NAME PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(NAME PUBLIC ${CMAKE_DL_LIBS})
