# Two builds of the same sources in csrc/, for development; `pip install .` uses setup.py.
#
#   executor  the host compiler, against the CPU executor in tests/simt. The tests build it themselves.
#   kernels   nvcc, as crowdops/_C. With -DCROWDOPS_RESOURCES=ON it prints each kernel's registers and spills.
cmake_minimum_required(VERSION 3.24)
project(crowdops LANGUAGES CXX)

option(CROWDOPS_CUDA "Build the kernels with nvcc" ON)
option(CROWDOPS_RESOURCES "Print what ptxas reports" OFF)
option(CROWDOPS_SANITIZE "Build the executor with AddressSanitizer" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB_RECURSE bindings CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS csrc/*.cu)

function(add_extension target)
  Python_add_library(${target} MODULE WITH_SOABI ${bindings} ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${target})
  target_compile_definitions(${target} PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
  target_include_directories(${target} PRIVATE csrc)
  target_include_directories(${target} SYSTEM PRIVATE "${torch_root}/include")
  target_link_directories(${target} PRIVATE "${torch_root}/lib")
  target_link_libraries(${target} PRIVATE torch_cpu)
endfunction()

# The host compiler sees each .cu file through a .cpp file that includes it.
file(GLOB_RECURSE twins CONFIGURE_DEPENDS tests/simt/*.cpp)
foreach(kernel ${kernels})
  file(RELATIVE_PATH name "${PROJECT_SOURCE_DIR}/csrc" "${kernel}")
  if(NOT name MATCHES "^platform/")
    file(CONFIGURE OUTPUT "host/${name}.cpp" CONTENT "#include \"${name}\"\n")
    list(APPEND twins "${PROJECT_BINARY_DIR}/host/${name}.cpp")
  endif()
endforeach()
add_extension(executor ${twins})
target_include_directories(executor BEFORE PRIVATE tests/simt)
target_compile_options(executor PRIVATE -O1 -Wall -Wno-unknown-pragmas -Wno-sign-compare -Wno-missing-braces
                                        -Wno-maybe-uninitialized -fno-strict-aliasing)
set_source_files_properties(${bindings} PROPERTIES COMPILE_OPTIONS "$<$<STREQUAL:$<TARGET_PROPERTY:NAME>,executor>:-O0>")
if(CROWDOPS_SANITIZE)
  target_compile_options(executor PRIVATE -fsanitize=address -g1)
  target_link_options(executor PRIVATE -fsanitize=address)
endif()

if(CROWDOPS_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES 90 CACHE STRING "Compute capabilities to build")
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
  add_extension(kernels ${kernels})
  target_compile_definitions(kernels PRIVATE USE_CUDA)
  target_compile_options(kernels PRIVATE -O3
                         "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${CROWDOPS_RESOURCES}>>:--resource-usage>")
  target_link_libraries(kernels PRIVATE torch_cuda)
endif()
