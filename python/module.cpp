// `w2v2_kernels.ctc._native`. Its types are declared in _native.pyi.
#include <nanobind/nanobind.h>

void bind_align(nanobind::module_& module);
void bind_dlpack(nanobind::module_& module);
void bind_language_model(nanobind::module_& module);
void bind_search(nanobind::module_& module);
void bind_words(nanobind::module_& module);

NB_MODULE(_native, module) {
  // Other libraries, JAX among them, keep a program's globals alive past its end, and a decoder with them.
  nanobind::set_leak_warnings(false);
  bind_align(module);
  bind_dlpack(module);
  bind_language_model(module);
  bind_search(module);
  bind_words(module);
}
