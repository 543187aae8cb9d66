# The Tenon:: targets, for an installed prefix and for a build from source alike.

set(TENON_LIBRARIES runtime deform sparse distance network features doctor)
set(TENON_SOVERSION 1)

# Further arguments, such as GLOBAL, go to add_library.
function(tenon_add_targets include_dir library_dir version)
  foreach(library IN LISTS TENON_LIBRARIES)
    if(NOT TARGET Tenon::${library})
      add_library(Tenon::${library} SHARED IMPORTED ${ARGN})
      set_target_properties(Tenon::${library} PROPERTIES
        IMPORTED_LOCATION "${library_dir}/libtenon_${library}.so.${version}"
        IMPORTED_SONAME "libtenon_${library}.so.${TENON_SOVERSION}"
        INTERFACE_INCLUDE_DIRECTORIES "${include_dir}")
      if(NOT library STREQUAL "runtime")
        target_link_libraries(Tenon::${library} INTERFACE Tenon::runtime)
      endif()
      if(CMAKE_CXX_COMPILER_LOADED)
        target_compile_features(Tenon::${library} INTERFACE cxx_std_17)
      endif()
    endif()
  endforeach()
endfunction()

# Finds libtorch by its files, because find_package(Torch) fails on a CUDA build of it without a CUDA toolkit.
function(tenon_import_libtorch)
  # PyTorch gives its prefix path as <root>/share/cmake.
  list(TRANSFORM CMAKE_PREFIX_PATH APPEND "/../.." OUTPUT_VARIABLE above_prefixes)
  find_path(TENON_TORCH_ROOT lib/libtorch_cpu.so HINTS ${CMAKE_PREFIX_PATH} ${above_prefixes} "${Torch_DIR}/../../..")
  if(NOT TENON_TORCH_ROOT)
    return()
  endif()
  set(root "${TENON_TORCH_ROOT}")
  add_library(Tenon::libtorch INTERFACE IMPORTED ${ARGN})
  target_include_directories(Tenon::libtorch INTERFACE "${root}/include" "${root}/include/torch/csrc/api/include")
  target_link_libraries(Tenon::libtorch INTERFACE "${root}/lib/libtorch_cpu.so" "${root}/lib/libc10.so")
  if(EXISTS "${root}/lib/libtorch_cuda.so")
    # It only registers kernels, so --as-needed would drop it.
    target_link_libraries(Tenon::libtorch INTERFACE "-Wl,--push-state,--no-as-needed,${root}/lib/libtorch_cuda.so,--pop-state")
  endif()
  if(EXISTS "${root}/share/cmake/Torch/TorchConfig.cmake")
    file(STRINGS "${root}/share/cmake/Torch/TorchConfig.cmake" old_string_abi REGEX "_GLIBCXX_USE_CXX11_ABI=0")
    file(STRINGS "${root}/share/cmake/Torch/TorchConfig.cmake" needs_cxx_20 REGEX "CXX_STANDARD 20|cxx_std_20")
    if(needs_cxx_20)
      target_compile_features(Tenon::libtorch INTERFACE cxx_std_20)
    endif()
    if(old_string_abi)
      target_compile_definitions(Tenon::libtorch INTERFACE _GLIBCXX_USE_CXX11_ABI=0)
    endif()
  endif()
endfunction()

# The adapter is headers only. It uses the project's own torch target where there is one.
function(tenon_add_torch_targets)
  if(TARGET Tenon::torch)
    return()
  endif()
  if(NOT TARGET torch)
    tenon_import_libtorch(${ARGN})
  endif()
  add_library(Tenon::torch INTERFACE IMPORTED ${ARGN})
  list(REMOVE_ITEM TENON_LIBRARIES runtime network features doctor)
  foreach(library IN LISTS TENON_LIBRARIES)
    add_library(Tenon::torch_${library} INTERFACE IMPORTED ${ARGN})
    target_link_libraries(Tenon::torch_${library} INTERFACE Tenon::${library} ${CMAKE_DL_LIBS}
      "$<IF:$<TARGET_EXISTS:torch>,torch,$<TARGET_NAME_IF_EXISTS:Tenon::libtorch>>")
    # In some releases libtorch's own target names its C++ standard without passing it on.
    set_property(TARGET Tenon::torch_${library} APPEND PROPERTY INTERFACE_COMPILE_FEATURES
      "$<$<TARGET_EXISTS:torch>:$<$<BOOL:$<TARGET_PROPERTY:torch,CXX_STANDARD>>:cxx_std_$<TARGET_PROPERTY:torch,CXX_STANDARD>>>")
    target_link_libraries(Tenon::torch INTERFACE Tenon::torch_${library})
  endforeach()
endfunction()
