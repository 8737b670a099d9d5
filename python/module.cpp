// `w2v2_kernels.ctc._native`. Its types are declared in _native.pyi.
#include <nanobind/nanobind.h>

void bind_align(nanobind::module_& module);
void bind_language_model(nanobind::module_& module);
void bind_search(nanobind::module_& module);

NB_MODULE(_native, module) {
  bind_align(module);
  bind_language_model(module);
  bind_search(module);
}
