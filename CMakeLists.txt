cmake_minimum_required(VERSION 3.18)
project(hpu_runner LANGUAGES CXX)

set(HPU_RUNNER_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

include_directories(csrc)
# A fused multiply-add rounds differently, so only the source may ask for one.
add_compile_options(-Wall -ffp-contract=off -fno-math-errno)
if(HPU_RUNNER_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${HPU_RUNNER_SANITIZE} -fno-sanitize-recover=all)
  add_compile_definitions(HPU_RUNNER_SANITIZE)
  add_link_options(-fsanitize=${HPU_RUNNER_SANITIZE})
endif()

nanobind_add_module(_native
  csrc/ops/attend.cc
  csrc/ops/attention.cc
  csrc/ops/experts.cc
  csrc/ops/kv_cache.cc
  csrc/ops/linear.cc
  csrc/ops/linear_tasks.cc
  csrc/ops/logit_row.cc
  csrc/ops/pass.cc
  csrc/ops/sampler.cc
  csrc/ops/stored_matrix.cc
  csrc/python/module.cc
  csrc/runtime/memory.cc
  csrc/runtime/paths.cc
  csrc/runtime/thread_pool.cc
  NOMINSIZE NOSTRIP)
target_link_libraries(_native PRIVATE Threads::Threads)
install(TARGETS _native LIBRARY DESTINATION hpu_runner/ops/cpu)
install(FILES hpu_runner/integrations/hpu_runner_lm_eval.pth DESTINATION .)

# The kernels, once for each instruction set. Nothing else is compiled with these flags.
function(add_path name folder)
  add_library(${name} OBJECT csrc/${folder}/path.cc)
  target_compile_definitions(${name} PRIVATE PATH=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_path(portable kernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT APPLE)
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_path(avx2 kernels ${avx2})
  add_path(avx2_vnni kernels ${avx2} -mavxvnni)
  add_path(avx512 kernels ${avx512})
  add_path(avx512_vnni kernels ${avx512} -mavx512vnni)
  set(bf16 ${avx512} -mavx512vnni -mavx512bf16 -mavx512vbmi)
  add_path(avx512_bf16 kernels ${bf16})
  add_path(amx kernels/amx ${bf16})
  add_path(amx_emulated kernels/amx ${bf16} -DHPU_RUNNER_EMULATE_AMX)
  target_compile_definitions(_native PRIVATE HPU_RUNNER_X86)
endif()
