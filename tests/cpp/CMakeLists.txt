# Tests of the C, C++ and libtorch faces, built against an installed Tenon as a user's project would be.
cmake_minimum_required(VERSION 3.18)
project(TenonTests LANGUAGES C CXX)

find_package(Tenon CONFIG REQUIRED COMPONENTS torch)
find_package(Threads REQUIRED)
enable_testing()
# Imported headers count as system headers, whose warnings are hidden; Tenon's must show.
set_target_properties(Tenon::runtime Tenon::deform Tenon::sparse Tenon::distance Tenon::network Tenon::features
  PROPERTIES SYSTEM FALSE)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

# Each program takes "cpu" or "gpu", and exits with 77 if it cannot run there.
function(add_device_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LINK})
  foreach(device cpu gpu)
    add_test(NAME ${name}_${device} COMMAND ${name} ${device} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/../..")
    set_tests_properties(${name}_${device} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
endfunction()

add_executable(plain_c plain_c.c)
set_target_properties(plain_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(plain_c PRIVATE Tenon::deform)
add_test(NAME plain_c COMMAND plain_c)

add_device_test(test_deform SOURCES deform.cpp LINK Tenon::deform ${CMAKE_DL_LIBS})
add_device_test(test_plain_frame SOURCES plain_frame.c LINK Tenon::sparse)
set_target_properties(test_plain_frame PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
add_device_test(test_distance SOURCES distance.cpp LINK Tenon::distance)
add_device_test(test_network SOURCES network.cpp LINK Tenon::network Threads::Threads)
add_device_test(test_sparse SOURCES sparse.cpp LINK Tenon::sparse)

add_executable(features features.cpp)
target_link_libraries(features PRIVATE Tenon::features Threads::Threads)

foreach(bench encoder_bench network_bench)
  add_executable(${bench} ../../bench/${bench}.cpp)
  target_include_directories(${bench} PRIVATE ../../examples-cpp)
  target_compile_options(${bench} PRIVATE -O2)
endforeach()
target_link_libraries(encoder_bench PRIVATE Tenon::sparse)
target_link_libraries(network_bench PRIVATE Tenon::network)

# torchvision's library loads only into Python, so the program is also a module.
add_library(front_end_code OBJECT front_end.cpp)
set_target_properties(front_end_code PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(front_end_code PRIVATE ../../examples-cpp)
target_link_libraries(front_end_code PUBLIC Tenon::torch_deform -Wl,--as-needed)
add_executable(front_end)
add_library(front_end_module MODULE)
target_link_libraries(front_end PRIVATE front_end_code)
target_link_libraries(front_end_module PRIVATE front_end_code)

# The scenarios are in a module, so that each ends with a dlclose.
add_library(process_module MODULE process.cpp)
target_compile_options(process_module PRIVATE -fvisibility=hidden -fno-gnu-unique)
target_link_libraries(process_module PRIVATE Tenon::deform Tenon::sparse Tenon::doctor ${CMAKE_DL_LIBS})
add_executable(process process_host.c)
# A libstdc++ that came with the module would bind to its templates and keep it loaded.
target_link_libraries(process PRIVATE ${CMAKE_DL_LIBS} -Wl,--no-as-needed stdc++)

add_library(torch_plugin SHARED torch_plugin.cpp)
set_target_properties(torch_plugin PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(torch_plugin PRIVATE Tenon::torch)
add_library(torch_extension MODULE extension.cpp)
target_link_libraries(torch_extension PRIVATE Tenon::torch -Wl,--as-needed)
add_device_test(test_torch SOURCES torch_main.cpp torch_second_file.cpp LINK Tenon::torch torch_plugin)
