# Each backend is a module of its own, <CHARCNN_OUTPUT>/<backend>/kernels.*.so, and the package
# picks one at run time. setup.py drives this file.
cmake_minimum_required(VERSION 3.24)
project(charcnn LANGUAGES CXX)

set(CHARCNN_OUTPUT "${PROJECT_SOURCE_DIR}/charcnn_ext/_native" CACHE PATH "Where the modules go")
option(CHARCNN_OPENMP "Thread the CPU kernels" ON)
option(CHARCNN_AVX512 "Build the AVX-512 kernels on x86" ON)
option(CHARCNN_CUDA "Build the CUDA kernels" OFF)
set(CHARCNN_CUDA_ARCH_LIST "" CACHE STRING "As TORCH_CUDA_ARCH_LIST; empty for the default")
option(CHARCNN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include(CheckCXXCompilerFlag)
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wno-unknown-pragmas;-Wno-psabi>")

if(CHARCNN_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-Og;-g1>")
  add_link_options(${sanitizers})
endif()

# torch's wheels load libgomp on Linux, and only that runtime can share their thread pool. A second
# one would compete for the cores, or abort, so other compilers build without threads.
if(CHARCNN_OPENMP AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP COMPONENTS CXX)
endif()

# Hidden visibility is not enough: GCC still exports some templates' constants, and the loader would
# then give every backend those of the first, such as its vector width.
set(exports "${PROJECT_BINARY_DIR}/exports.map")
file(CONFIGURE OUTPUT "${exports}" CONTENT "{ global: PyInit_kernels; local: *; };")

function(add_backend name)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  set_target_properties(${name} PROPERTIES
    OUTPUT_NAME kernels LIBRARY_OUTPUT_DIRECTORY "${CHARCNN_OUTPUT}/${name}")
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_link_options(${name} PRIVATE "LINKER:--version-script=${exports}")
  endif()
endfunction()

function(add_bindings name)
  add_library(${name} OBJECT csrc/bindings.cpp)
  target_link_libraries(${name} PRIVATE pybind11::headers Python::Module)
endfunction()

# These are slow to compile, and spend their time in calls to Python.
set_source_files_properties(csrc/bindings.cpp csrc/ngram/bindings.cpp
  PROPERTIES COMPILE_OPTIONS $<IF:$<BOOL:${CHARCNN_SANITIZE}>,-O0,-O1>)

add_bindings(cpu_bindings)

function(add_cpu_backend name)
  add_backend(${name} $<TARGET_OBJECTS:cpu_bindings>
    csrc/cpu/char_conv.cpp
    csrc/cpu/cluster_distribution.cpp
    csrc/cpu/cluster_softmax.cpp
    csrc/cpu/draw.cpp
    csrc/cpu/dropout.cpp
    csrc/cpu/full_softmax.cpp
    csrc/cpu/gemm.cpp
    csrc/cpu/hierarchical_softmax.cpp
    csrc/cpu/highway.cpp
    csrc/cpu/linear.cpp
    csrc/cpu/lstm.cpp
    csrc/cpu/lstm_stack.cpp
    csrc/cpu/machine.cpp
    csrc/cpu/projection.cpp
    csrc/cpu/rows.cpp
    csrc/cpu/scoring.cpp
    csrc/cpu/sgd.cpp
    csrc/cpu/sparse.cpp
    csrc/cpu/topk.cpp)
  target_compile_options(${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_precompile_headers(${name} PRIVATE csrc/cpu/parallel.h)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
endfunction()

add_cpu_backend(baseline)
check_cxx_compiler_flag(-mavx2 HAS_AVX2)
if(HAS_AVX2 AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_backend(avx2 -mavx2 -mfma -mf16c)  # every processor with AVX2 has F16C
endif()
if(TARGET avx2 AND CHARCNN_AVX512)
  # Only intrinsics emit the bf16 instructions, and those run behind a check of the processor.
  check_cxx_compiler_flag(-mavx512bf16 HAS_BF16)
  add_cpu_backend(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma
    $<$<BOOL:${HAS_BF16}>:-mavx512bf16>)
endif()

# ARPA text conversion, which n-gram commands load without torch.
add_backend(arpa csrc/ngram/arpa.cpp csrc/ngram/bindings.cpp)
target_link_libraries(arpa PRIVATE pybind11::headers)

# TORCH_CUDA_ARCH_LIST ("8.0;9.0+PTX", "Hopper") in CMake's terms ("80-real;90-real;90-virtual").
function(cuda_architectures result list)
  foreach(pair "Turing=7.5+PTX" "Ampere=8.0 8.6+PTX" "Ada=8.9+PTX" "Hopper=9.0+PTX"
               "Blackwell=10.0 12.0+PTX")
    string(REPLACE "=" ";" pair "${pair}")
    string(REPLACE ${pair} list "${list}")
  endforeach()
  string(REGEX MATCHALL "[^ ,;]+" entries "${list}")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)*$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST: expected 8.0, 9.0+PTX or such, received ${entry}")
    endif()
    list(APPEND architectures ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real)
    if(CMAKE_MATCH_3)
      list(APPEND architectures ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-virtual)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()

if(CHARCNN_CUDA)
  enable_language(CUDA)
  # Code for 8.0 also runs on 8.6 and 8.9. The driver compiles the PTX for any later card.
  if(NOT CHARCNN_CUDA_ARCH_LIST)
    set(CHARCNN_CUDA_ARCH_LIST "7.5 8.0 9.0+PTX")
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      string(APPEND CHARCNN_CUDA_ARCH_LIST " 10.0 12.0")
    endif()
  endif()
  cuda_architectures(architectures "${CHARCNN_CUDA_ARCH_LIST}")
  list(TRANSFORM architectures REPLACE "(.*)-real" "sm_\\1" OUTPUT_VARIABLE names)
  list(TRANSFORM names REPLACE "(.*)-virtual" "compute_\\1")
  list(JOIN names " " names)

  add_bindings(cuda_bindings)
  target_compile_definitions(cuda_bindings PRIVATE
    CHARCNN_CUDA CHARCNN_DEVICE_ATTRIBUTE="is_cuda" CHARCNN_ARCHITECTURES="${names}")
  add_backend(cuda $<TARGET_OBJECTS:cuda_bindings>
    csrc/cuda/char_conv.cu
    csrc/cuda/cluster_softmax.cu
    csrc/cuda/cross_entropy.cu
    csrc/cuda/highway.cu
    csrc/cuda/padding.cu
    csrc/cuda/resident_lstm.cu
    csrc/cuda/sgd.cu)
  # These take only half-precision data, whose rounding is larger than that of the fast functions.
  set_source_files_properties(csrc/cuda/cross_entropy.cu csrc/cuda/resident_lstm.cu
    PROPERTIES COMPILE_OPTIONS --use_fast_math)
  target_compile_definitions(cuda PRIVATE CHARCNN_CUDA)
  target_compile_options(cuda PRIVATE --threads=0)  # the architectures in parallel
  # The runtime is static and private, so the module loads without a driver and beside any torch.
  set_target_properties(cuda PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 17
    CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
endif()
