# A project like any user's: it sees only an installed Tenon.
cmake_minimum_required(VERSION 3.18)
project(TenonExamples LANGUAGES CXX)

find_package(Tenon CONFIG REQUIRED OPTIONAL_COMPONENTS torch)

function(add_example name)
  add_executable(${name} ${name}/main.cpp)
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
endfunction()

add_example(first_call Tenon::deform)
add_example(aliked_layers Tenon::deform)
add_example(lidar_encoder Tenon::sparse)
add_example(octree_embed Tenon::sparse)

if(Tenon_torch_FOUND)
  add_example(train Tenon::torch_sparse)
else()
  message(WARNING "The examples on libtorch are left out: set TENON_TORCH_ROOT to build them.")
endif()
