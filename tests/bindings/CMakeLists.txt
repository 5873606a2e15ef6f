# `inphase._testing` lies beside the engine in a checkout, and is not installed.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
Python_add_library(_testing MODULE WITH_SOABI ${sources}
  "${PROJECT_SOURCE_DIR}/src/bindings/errors.cpp")
target_link_libraries(_testing PRIVATE inphase "${torch_dir}/lib/libtorch_python.so")
set_target_properties(_testing PROPERTIES UNITY_BUILD ${INPHASE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
set_target_properties(_testing PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/inphase")
