# Defines the targets `libtorch` and `json`, and the variables `torch_dir` and `with_cuda`.
# All libraries come from Python packages. Torch is linked by path, because its own CMake package
# insists on a CUDA toolkit.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

function(find_python_package name result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The package ${name} is not installed for ${Python_EXECUTABLE}")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(nlohmann_json json_dir)
add_library(json INTERFACE)
target_include_directories(json SYSTEM INTERFACE "${json_dir}/include")

# xxHash is one header, which pyarrow ships.
find_python_package(pyarrow pyarrow_dir)
set_source_files_properties(src/checkpoint/checksums.cpp PROPERTIES
  COMPILE_OPTIONS "-isystem;${pyarrow_dir}/include")

find_python_package(torch torch_dir)
add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE
  "${torch_dir}/include" "${torch_dir}/include/torch/csrc/api/include")
target_link_libraries(libtorch INTERFACE
  "${torch_dir}/lib/libtorch_cpu.so" "${torch_dir}/lib/libc10.so")
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 18)
  # Later versions spell the symbols of some templates otherwise than the GCC that built torch.
  target_compile_options(libtorch INTERFACE -fclang-abi-compat=17)
endif()

set(gpu_code ${INPHASE_GPU_CODE})
if(INPHASE_GPU_CODE STREQUAL "native")
  include("${CMAKE_CURRENT_LIST_DIR}/native_gpu_code.cmake")
  native_gpu_code(gpu_code)
endif()

set(with_cuda OFF)
if(NOT INPHASE_CUDA STREQUAL "OFF")
  include(CheckLanguage)
  check_language(CUDA)
  file(STRINGS "${torch_dir}/version.py" torch_cuda REGEX "^cuda")
  string(REGEX MATCH "[0-9]+" torch_cuda_major "${torch_cuda}")
  if(NOT gpu_code)
    set(obstacle "this machine has no card of Ampere or later")
  elseif(NOT CMAKE_CUDA_COMPILER)
    set(obstacle "nvcc was not found")
  elseif(NOT torch_cuda_major)
    set(obstacle "the installed torch has no CUDA support")
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80)
    enable_language(CUDA)
    find_package(CUDAToolkit REQUIRED)
    if(CUDAToolkit_VERSION_MAJOR EQUAL torch_cuda_major)
      set(with_cuda ON)
    else()
      set(obstacle "nvcc is version ${CUDAToolkit_VERSION}, but torch uses CUDA ${torch_cuda_major}")
    endif()
  endif()
  if(obstacle AND INPHASE_CUDA STREQUAL "ON")
    message(FATAL_ERROR "Cannot build for CUDA: ${obstacle}")
  elseif(obstacle)
    message(STATUS "Building for the CPU only: ${obstacle}")
  endif()
endif()

if(with_cuda)
  set(CMAKE_CUDA_ARCHITECTURES ${gpu_code})
  target_link_libraries(libtorch INTERFACE
    "${torch_dir}/lib/libtorch_cuda.so" "${torch_dir}/lib/libc10_cuda.so"
    CUDA::cudart CUDA::cublasLt)
endif()

# For python/inphase/runtime/build_info.py.
file(STRINGS "${torch_dir}/version.py" torch_version REGEX "^__version__")
string(REGEX MATCH "[0-9][^+'\"]*" torch_version "${torch_version}")
string(JSON build_info SET "{}" torch "\"${torch_version}\"")
if(with_cuda)
  list(JOIN gpu_code " " gpu_code_text)
  string(JSON build_info SET "${build_info}" cuda "\"${torch_cuda_major}\"")
  string(JSON build_info SET "${build_info}" gpu_code "\"${gpu_code_text}\"")
endif()
file(CONFIGURE OUTPUT _build.json CONTENT "${build_info}\n")

find_program(ccache ccache)
if(ccache)
  set(launcher "${CMAKE_COMMAND}" -E env
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime "${ccache}")
  set(CMAKE_CXX_COMPILER_LAUNCHER ${launcher})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${launcher})
endif()
