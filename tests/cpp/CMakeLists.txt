add_test(NAME example
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/check_example.py"
    $<TARGET_FILE:train_step>)
set_tests_properties(example PROPERTIES ENVIRONMENT "PYTHONPATH=${PROJECT_SOURCE_DIR}/python")

find_package(GTest QUIET)
if(GTest_FOUND)
  add_executable(unit_tests
    collect_test.cpp packing_test.cpp scheduler_test.cpp sharding_test.cpp speculation_test.cpp)
  target_precompile_headers(unit_tests PRIVATE "${PROJECT_SOURCE_DIR}/src/core/precompiled.h")
  target_link_libraries(unit_tests PRIVATE inphase GTest::gtest_main)
  target_compile_definitions(unit_tests PRIVATE
    TINY_MODEL="${CMAKE_CURRENT_SOURCE_DIR}/tiny_model"
    TINY_EXPERTS="${CMAKE_CURRENT_SOURCE_DIR}/tiny_experts")
  add_test(NAME unit_tests COMMAND unit_tests)
else()
  set(reason "GoogleTest was not found (Debian: libgtest-dev), so the C++ unit tests are skipped")
  message(STATUS "${reason}")
  add_test(NAME unit_tests_need_googletest COMMAND "${CMAKE_COMMAND}" -E echo "${reason}")
  set_tests_properties(unit_tests_need_googletest PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endif()
