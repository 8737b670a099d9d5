# The decoder as a library, with no Python, PyTorch or CUDA toolkit.
find_package(Threads REQUIRED)

# The kernel goes into the library as source, so that every build has it, and it always matches the host's structs.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.h)
foreach(name cuda/kernel.cu ${headers})
  file(READ ${name} text HEX)
  string(REGEX REPLACE "(..)" "'\\\\x\\1'," text "${text}")
  string(MAKE_C_IDENTIFIER ${name} array)
  string(APPEND arrays "static const char ${array}[] = {${text}};\n")
  string(APPEND entries "{\"${name}\", {${array}, sizeof ${array}}},")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name})
endforeach()
file(CONFIGURE OUTPUT kernel_sources.cpp @ONLY CONTENT [[
#include "cuda/search.h"
@arrays@
std::vector<w2v2::SourceFile> w2v2::kernel_sources() { return {@entries@}; }
]])

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(w2v2 STATIC ${sources} ${CMAKE_CURRENT_BINARY_DIR}/kernel_sources.cpp)
target_compile_features(w2v2 PUBLIC cxx_std_17)
target_include_directories(w2v2 PUBLIC .)
target_link_libraries(w2v2 PUBLIC Threads::Threads)
if(NOT MSVC)
  # See search/arithmetic.h for the first. The second lets loops with comparisons become vector code.
  target_compile_options(w2v2 PRIVATE -ffp-contract=off -fno-trapping-math)
endif()
