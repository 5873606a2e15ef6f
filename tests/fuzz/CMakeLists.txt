foreach(name folder_fuzzer safetensors_fuzzer)
  # They link only under clang's sanitizers. Elsewhere they are declared for the linter's sake.
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(${name} PRIVATE inphase)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
