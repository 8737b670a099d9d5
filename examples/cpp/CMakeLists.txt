cmake_minimum_required(VERSION 3.25)
set(CMAKE_BUILD_TYPE Release CACHE STRING "Debug, Release, RelWithDebInfo or MinSizeRel")
project(decode LANGUAGES CXX)

add_subdirectory(../../csrc w2v2)

add_executable(decode decode.cpp)
target_link_libraries(decode PRIVATE w2v2)
