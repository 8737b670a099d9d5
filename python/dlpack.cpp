// PyTorch has no negative strides, and some of its releases abort on a DLPack capsule that has one.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;
using nb::dlpack::dltensor;

namespace {

// `DLManagedTensorVersioned`. The older `DLManagedTensor` starts with its tensor.
struct Versioned {
  uint32_t major, minor;
  void *context, *deleter;
  uint64_t flags;
  dltensor tensor;
};

dltensor& tensor_in(nb::capsule capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor")) return *static_cast<dltensor*>(capsule.data());
  auto* versioned = static_cast<Versioned*>(capsule.data("dltensor_versioned"));
  if (versioned->major != 1) throw nb::buffer_error("this version of DLPack is not supported");
  return versioned->tensor;
}

// Turns round each axis that runs backwards through memory, and returns those axes.
std::vector<int> turn_forwards(nb::capsule capsule) {
  dltensor& tensor = tensor_in(capsule);
  std::vector<int> turned;
  for (int axis = 0; tensor.strides && axis < tensor.ndim; ++axis) {
    int64_t& stride = tensor.strides[axis];
    if (stride >= 0) continue;
    if (tensor.shape[axis] > 1) {
      tensor.data = static_cast<char*>(tensor.data) + (tensor.shape[axis] - 1) * stride * (tensor.dtype.bits / 8);
      turned.push_back(axis);
    }
    stride = -stride;
  }
  return turned;
}

}  // namespace

void bind_dlpack(nb::module_& module) { module.def("turn_forwards", turn_forwards); }
