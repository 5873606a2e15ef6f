cmake_minimum_required(VERSION 3.25)
project(inphase LANGUAGES CXX)

set(INPHASE_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (when nvcc is found)")
set(INPHASE_GPU_CODE "80-real;80-virtual;90a-real" CACHE STRING
  "GPU architectures to build for; `native` takes those of this machine's cards, if it has any")
option(INPHASE_DEVELOP "Build in place, with the C++ tests and the example" OFF)
option(INPHASE_UNITY "Compile each folder as one file; OFF rebuilds a small change sooner" ON)
set(INPHASE_SANITIZE "" CACHE STRING "The compiler's sanitizers for the host's code, as a list")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(INPHASE_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -fsanitize=${INPHASE_SANITIZE} -fno-sanitize-recover=all")
endif()

include(cmake/dependencies.cmake)
include(cmake/unity.cmake)

file(GLOB engine_sources CONFIGURE_DEPENDS
  src/core/*.cpp src/ops/*.cpp src/ops/cpu/*.cpp src/parallel/*.cpp src/layers/*.cpp
  src/models/*.cpp src/checkpoint/*.cpp src/train/*.cpp src/sample/*.cpp src/rl/*.cpp
  src/rl/algorithms/*.cpp)
add_library(inphase STATIC ${engine_sources})
target_include_directories(inphase PUBLIC src)
target_link_libraries(inphase PUBLIC libtorch json)
target_compile_options(inphase PUBLIC -std=c++20 -Wall -Wextra -Wno-missing-field-initializers)
target_compile_definitions(inphase PUBLIC INPHASE_WITH_CUDA=$<BOOL:${with_cuda}>)
target_precompile_headers(inphase PRIVATE src/core/precompiled.h)
include(cmake/cpu_kernels.cmake)

if(with_cuda)
  file(GLOB kernel_sources CONFIGURE_DEPENDS src/kernels/*.cu)
  add_library(inphase_kernels STATIC ${kernel_sources})
  target_include_directories(inphase_kernels PUBLIC src)
  target_compile_options(inphase_kernels PRIVATE -std=c++20 -lineinfo --expt-relaxed-constexpr)
  set_target_properties(inphase_kernels PROPERTIES
    CUDA_RUNTIME_LIBRARY Shared CUDA_VISIBILITY_PRESET hidden)

  file(GLOB wrapper_sources CONFIGURE_DEPENDS src/ops/cuda/*.cpp)
  target_sources(inphase PRIVATE ${wrapper_sources})
  target_link_libraries(inphase PUBLIC inphase_kernels)
endif()
compile_by_folder(inphase)

file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
Python_add_library(_engine MODULE WITH_SOABI ${binding_sources})
target_link_libraries(_engine PRIVATE inphase "${torch_dir}/lib/libtorch_python.so")
compile_by_folder(_engine)
install(TARGETS _engine DESTINATION inphase)
install(FILES "${PROJECT_BINARY_DIR}/_build.json" DESTINATION inphase)

if(INPHASE_DEVELOP)
  set_target_properties(_engine PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/inphase")
  # After linking, so that it always describes the engine that lies beside it.
  set_property(TARGET _engine APPEND PROPERTY LINK_DEPENDS "${PROJECT_BINARY_DIR}/_build.json")
  add_custom_command(TARGET _engine POST_BUILD COMMAND "${CMAKE_COMMAND}" -E copy
    "${PROJECT_BINARY_DIR}/_build.json" "${PROJECT_SOURCE_DIR}/python/inphase")

  add_executable(train_step examples/train_step.cpp)
  target_link_libraries(train_step PRIVATE inphase)

  enable_testing()
  add_subdirectory(tests/bindings)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
endif()
