cmake_minimum_required(VERSION 3.18)

file(STRINGS Cargo.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(Tenon VERSION ${version} LANGUAGES C)

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
include(cmake/TenonCross.cmake)
include(cmake/TenonNvcc.cmake)
include(cmake/TenonTargets.cmake)

set(TENON_NVCC "" CACHE STRING "nvcc of CUDA 12 or 13; empty to find or fetch it, 'none' for the CPU only")
set(TENON_CUDA_ARCHS "" CACHE STRING "GPU architectures, such as 86,90a,80-ptx; 'native' for this machine's; empty for the usual ones")
foreach(setting TENON_NVCC TENON_CUDA_ARCHS)
  if(NOT ${setting} AND NOT "$ENV{${setting}}" STREQUAL "")
    set_property(CACHE ${setting} PROPERTY VALUE "$ENV{${setting}}")
  endif()
endforeach()
set(TENON_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds")
find_program(TENON_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
if(NOT TENON_CARGO)
  message(FATAL_ERROR "Building Tenon from source needs Rust's cargo. Install Rust, or use an installed Tenon through find_package.")
endif()

set(nvcc "${TENON_NVCC}")
if(NOT nvcc)
  tenon_find_nvcc(nvcc)
endif()
set(triple "")
set(cross_environment "")
set(cross_arguments "")
if(CMAKE_CROSSCOMPILING)
  tenon_cross_settings(triple cross_environment)
  set(cross_arguments --target "${triple}")
endif()
set(cargo_output "${TENON_CARGO_TARGET_DIR}/${triple}/release")

# Cargo knows what is stale, so it always runs. The copies change only when its outputs do.
set(library_dir "${PROJECT_BINARY_DIR}/lib")
foreach(library IN LISTS TENON_LIBRARIES)
  set(name "libtenon_${library}.so")
  list(APPEND packages -p "tenon-${library}-capi")
  list(APPEND files "${library_dir}/${name}.${PROJECT_VERSION}" "${library_dir}/${name}.${TENON_SOVERSION}" "${library_dir}/${name}")
  list(APPEND copies
    COMMAND "${CMAKE_COMMAND}" -E copy_if_different "${cargo_output}/${name}" "${library_dir}/${name}.${PROJECT_VERSION}"
    COMMAND "${CMAKE_COMMAND}" -E create_symlink "${name}.${PROJECT_VERSION}" "${library_dir}/${name}.${TENON_SOVERSION}"
    COMMAND "${CMAKE_COMMAND}" -E create_symlink "${name}.${TENON_SOVERSION}" "${library_dir}/${name}")
endforeach()
file(MAKE_DIRECTORY "${library_dir}")
string(REPLACE ";" "," archs "${TENON_CUDA_ARCHS}")
add_custom_target(tenon_libraries ALL
  COMMAND "${CMAKE_COMMAND}" -E env --unset=MAKEFLAGS "TENON_NVCC=${nvcc}" "TENON_CUDA_ARCHS=${archs}" ${cross_environment}
          "${TENON_CARGO}" build --release --locked ${cross_arguments} --target-dir "${TENON_CARGO_TARGET_DIR}" -p tenon-doctor -p tenon-run ${packages}
  ${copies}
  BYPRODUCTS ${files}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  USES_TERMINAL VERBATIM)

tenon_add_targets("${PROJECT_SOURCE_DIR}/include" "${library_dir}" "${PROJECT_VERSION}" GLOBAL)
tenon_add_torch_targets(GLOBAL)
foreach(library IN LISTS TENON_LIBRARIES)
  add_dependencies(Tenon::${library} tenon_libraries)
endforeach()

set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/Tenon")
configure_package_config_file(cmake/TenonConfig.cmake.in TenonConfig.cmake
  INSTALL_DESTINATION "${config_dir}" PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(TenonConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/TenonConfig.cmake" "${PROJECT_BINARY_DIR}/TenonConfigVersion.cmake" cmake/TenonTargets.cmake
  DESTINATION "${config_dir}")
install(DIRECTORY "${library_dir}/" DESTINATION "${CMAKE_INSTALL_LIBDIR}" USE_SOURCE_PERMISSIONS)
install(PROGRAMS "${cargo_output}/tenon-doctor" "${cargo_output}/tenon-run" TYPE BIN)
install(FILES LICENSE-MIT LICENSE-APACHE package.xml DESTINATION "${CMAKE_INSTALL_DATADIR}/tenon")
install(DIRECTORY include/tenon DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")

file(RELATIVE_PATH pkgconfig_to_include "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
foreach(library IN LISTS TENON_LIBRARIES)
  set(requires "tenon-runtime")
  list(REMOVE_ITEM requires "tenon-${library}")
  configure_file(cmake/tenon.pc.in "tenon-${library}.pc" @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/tenon-${library}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endforeach()
