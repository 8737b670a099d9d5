// A libcuda.so.1 with one GPU, an H100 at ordinal 1. It refuses what the real driver would, and prints each launch
// before it passes it to the emulator.
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>

#include "emulator.h"

namespace {

enum Status { kSuccess = 0, kInvalidValue = 1, kInvalidImage = 200, kInvalidContext = 201, kNotFound = 500 };
enum DeviceAttribute { kMajor = 75, kMinor = 76, kSharedBytesOptIn = 97 };
enum FunctionAttribute { kStaticSharedBytes = 1, kMaxDynamicSharedBytes = 8 };

constexpr int kOrdinal = 1, kDevice = 7, kSharedBytes = 227 * 1024, kStaticBytes = 16;

struct Function {
  const char* name;
  unsigned max_shared_bytes = 48 * 1024;
};

Function functions[] = {{"search_in_shared_memory"}, {"search_in_global_memory"}};
bool initialized;
char context, module;
thread_local int pushed;

Status valid(bool holds) { return holds ? kSuccess : kInvalidValue; }
Status valid_in_context(bool holds) { return pushed == 1 ? valid(holds) : kInvalidContext; }

Status cuInit(unsigned flags) { return valid(initialized = flags == 0); }

Status cuDeviceGet(int* device, int ordinal) {
  *device = kDevice;
  return valid(initialized && ordinal == kOrdinal);
}

Status cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == kMajor ? 9 : attribute == kMinor ? 0 : attribute == kSharedBytesOptIn ? kSharedBytes : -1;
  return valid(device == kDevice && *value >= 0);
}

Status cuDevicePrimaryCtxRetain(void** retained, int device) {
  *retained = &context;
  return valid(device == kDevice);
}

Status cuCtxPushCurrent(void* current) { return valid(current == &context && ++pushed); }

Status cuCtxPopCurrent(void** popped) {
  *popped = &context;
  return valid(pushed-- > 0);
}

Status cuModuleLoadData(void** loaded, const char* image) {
  *loaded = &module;
  return std::memcmp(image, "\177ELF", 4) ? kInvalidImage : valid_in_context(true);
}

Status cuModuleGetFunction(Function** found, void* from, const char* name) {
  for (Function& function : functions) {
    *found = &function;
    if (!std::strcmp(name, function.name)) return valid_in_context(from == &module);
  }
  return kNotFound;
}

Status cuFuncGetAttribute(int* value, int attribute, Function*) {
  *value = kStaticBytes;
  return valid_in_context(attribute == kStaticSharedBytes);
}

Status cuFuncSetAttribute(Function* function, int attribute, int value) {
  function->max_shared_bytes = value;
  return valid_in_context(attribute == kMaxDynamicSharedBytes && value + kStaticBytes <= kSharedBytes);
}

Status cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                      unsigned block_y, unsigned block_z, unsigned shared_bytes, uintptr_t stream, void** arguments,
                      void** extra) {
  const bool flat = grid_y * grid_z * block_y * block_z == 1;
  if (const Status status = valid_in_context(flat && shared_bytes <= function->max_shared_bytes && !extra))
    return status;
  std::printf("%s on stream %ju\n", function->name, uintmax_t(stream));
  emulate(function->name, arguments[0], blocks, threads, shared_bytes);
  return kSuccess;
}

}  // namespace

// cuda.bindings finds every other entry point through this one.
extern "C" Status cuGetProcAddress_v2(const char* name, void** address, int, uint64_t, int*) {
#define ENTRY(function)                          \
  {                                              \
    #function, reinterpret_cast<void*>(function) \
  }
  static std::map<std::string, void*> entries{ENTRY(cuInit),
                                              ENTRY(cuDeviceGet),
                                              ENTRY(cuDeviceGetAttribute),
                                              ENTRY(cuDevicePrimaryCtxRetain),
                                              ENTRY(cuCtxPushCurrent),
                                              ENTRY(cuCtxPopCurrent),
                                              ENTRY(cuModuleLoadData),
                                              ENTRY(cuModuleGetFunction),
                                              ENTRY(cuFuncGetAttribute),
                                              ENTRY(cuFuncSetAttribute),
                                              ENTRY(cuLaunchKernel)};
  *address = entries[name];
  return kSuccess;
}
