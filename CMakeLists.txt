cmake_minimum_required(VERSION 3.18)
project(oddsmith LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use vector extensions: build them with GCC or Clang.")
endif()

option(ODDSMITH_BASELINE_ONLY "A quick x86-64 build for checks, to run with ODDSMITH_ISA=baseline")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cpp)

# Each instruction set is a module of its own. In one module, the linker could keep the AVX-512
# copy of an inline function and hand it to the baseline code.
function(add_kernels isa)
  set(target _kernels_${isa})
  # Symbols stay, for profilers. What depends on Python's version is in nanobind_backend, so one wheel serves all.
  nanobind_add_module(${target} NOMINSIZE NOSTRIP ${sources} BACKEND_MODULE nanobind_backend)
  target_include_directories(${target} PRIVATE csrc)
  target_compile_definitions(${target} PRIVATE ODDSMITH_MODULE=${target})
  # Left free to fuse multiplies and adds, the compiler would round a loop's body and its tail differently.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(${target} PRIVATE Threads::Threads)
  install(TARGETS ${target} LIBRARY DESTINATION oddsmith/backends/native)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(baseline)
  if(NOT ODDSMITH_BASELINE_ONLY)
    add_kernels(avx2 -mavx2 -mfma -mf16c)
    add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon)
else()
  message(FATAL_ERROR "The kernels support x86-64 and 64-bit Arm, not ${CMAKE_SYSTEM_PROCESSOR}.")
endif()
