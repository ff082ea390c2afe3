# A project of its own, which uses an installed hopkern. docs/cpp.md has the commands.
cmake_minimum_required(VERSION 3.20)
project(hopkern_example LANGUAGES CXX)

find_package(hopkern 0.1 REQUIRED)
add_executable(attention attention.cpp)
target_link_libraries(attention PRIVATE hopkern::hopkern)

# hopkern needs no CUDA toolkit here. The example uses one to allocate GPU memory.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(attention PRIVATE WITH_CUDA)
  target_link_libraries(attention PRIVATE CUDA::cudart_static)
endif()
