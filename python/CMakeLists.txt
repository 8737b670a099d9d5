find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native module.cpp language_model.cpp search.cpp)
target_link_libraries(_native PRIVATE w2v2)
