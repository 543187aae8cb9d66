# A toolchain file for Jetson Orin. CMAKE_C_COMPILER and CMAKE_CXX_COMPILER may name other cross compilers.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc CACHE FILEPATH "")
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++ CACHE FILEPATH "")
set(TENON_CUDA_ARCHS 87 CACHE STRING "")
