add_test(NAME example
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/check_example.py"
    $<TARGET_FILE:train_step>)
set_tests_properties(example PROPERTIES ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/python")

find_package(GTest QUIET)
if(GTest_FOUND)
  add_executable(unit_tests
    collect_test.cpp decode_step_test.cpp failure_test.cpp offloading_test.cpp packing_test.cpp
    scheduler_test.cpp sharding_test.cpp speculation_test.cpp)
  compile_by_folder(unit_tests)
  target_link_libraries(unit_tests PRIVATE inphase GTest::gtest_main)
  target_compile_definitions(unit_tests PRIVATE
    TINY_MODEL="${CMAKE_CURRENT_SOURCE_DIR}/tiny_model"
    TINY_FAMILY="${CMAKE_CURRENT_SOURCE_DIR}/tiny_"
    TINY_EXPERTS="${CMAKE_CURRENT_SOURCE_DIR}/tiny_experts")
  add_test(NAME unit_tests COMMAND unit_tests)
else()
  set(reason "GoogleTest was not found (Debian: libgtest-dev), so the C++ unit tests are skipped")
  message(STATUS "${reason}")
  add_test(NAME unit_tests_need_googletest COMMAND "${CMAKE_COMMAND}" -E echo "${reason}")
  set_tests_properties(unit_tests_need_googletest PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endif()

if(with_cuda)
  foreach(code 80 90 90a)
    add_executable(gpu_code_${code} gpu_code_test.cu "${PROJECT_SOURCE_DIR}/src/kernels/device.cu")
    set_target_properties(gpu_code_${code} PROPERTIES CUDA_ARCHITECTURES ${code})
    target_include_directories(gpu_code_${code} PRIVATE "${PROJECT_SOURCE_DIR}/src")
    target_compile_options(gpu_code_${code} PRIVATE -std=c++20 --expt-relaxed-constexpr)
    target_compile_definitions(gpu_code_${code} PRIVATE HAS_HOPPER_CODE=$<STREQUAL:${code},90a>)
    add_test(NAME gpu_code_${code} COMMAND gpu_code_${code})
    set_tests_properties(gpu_code_${code} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
endif()
