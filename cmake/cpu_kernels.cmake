# Adds the CPU's kernels to the target `inphase`, once for each instruction set.
# The engine picks among them when it runs, so nothing else needs an -march flag.

file(GLOB cpu_kernel_sources CONFIGURE_DEPENDS src/ops/cpu/kernels/*.cpp)

function(add_cpu_kernels isa)
  add_library(inphase_${isa} OBJECT ${cpu_kernel_sources})
  target_include_directories(inphase_${isa} PRIVATE src)
  target_compile_definitions(inphase_${isa} PRIVATE INPHASE_ISA=k${isa})
  # Exact mode needs every rounding to be where the source puts it.
  target_compile_options(inphase_${isa} PRIVATE -std=c++20 -O2 -ffp-contract=off -fno-math-errno
    -Wall -Wextra -Wno-missing-field-initializers ${ARGN})
  target_sources(inphase PRIVATE $<TARGET_OBJECTS:inphase_${isa}>)
endfunction()

add_cpu_kernels(Baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(Avx2 -mavx2 -mfma)
  add_cpu_kernels(Avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()

# ATen's parallel_for is inline OpenMP. GCC's joins the thread pool that torch has loaded.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(src/ops/cpu/launch.cpp PROPERTIES
    COMPILE_OPTIONS -fopenmp SKIP_PRECOMPILE_HEADERS ON)
  target_link_libraries(inphase PRIVATE gomp)
else()
  message(WARNING "Without GCC, the CPU's kernels run on one thread")
endif()
