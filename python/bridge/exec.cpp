// A `tenon_exec` with PyTorch's stream, settings, memory and threads. Calls run without the GIL.
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "bridge.hpp"

namespace bridge {
namespace {

// Holds the GIL, and sets aside an exception that is under way.
class InPython {
 public:
  InPython() : state_(PyGILState_Ensure()) { PyErr_Fetch(&type_, &value_, &traceback_); }
  InPython(const InPython&) = delete;
  InPython& operator=(const InPython&) = delete;
  ~InPython() { PyErr_Restore(type_, value_, traceback_), PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
  PyObject *type_, *value_, *traceback_;
};

void release_on_gpu(void* address) {
  if (!Py_IsInitialized()) return;
  const InPython python;
  const Object boxed(static_cast<PyObject*>(address));
  Py_XDECREF(PyObject_CallFunctionObjArgs(host.release, boxed.get(), nullptr));
}

// PyTorch allocates on its current device.
Object allocate_on_gpu(int32_t device, void* stream, size_t bytes) {
  struct Restore {
    Object before;
    ~Restore() {
      if (!before) return;
      const InPython keeps_the_exception;
      Py_XDECREF(PyObject_CallFunctionObjArgs(host.exchange_device, before.get(), nullptr));
    }
  } restore{call(host.exchange_device, own(PyLong_FromLong(device)).get())};
  if (integer(restore.before.get()) == device) restore.before = nullptr;
  return call(host.allocate, own(PyLong_FromSize_t(bytes)).get(), own(PyLong_FromVoidPtr(stream)).get());
}

tenon_status allocate(void*, tenon_device device, void* stream, size_t bytes, tenon_memory* memory,
                      tenon_error* error) noexcept {
  if (device.device_type == TENON_DEVICE_CPU) {
    // This is all that PyTorch's allocator for the CPU does.
    if (posix_memalign(&memory->data, TENON_WORKSPACE_ALIGNMENT, bytes) != 0) {
      std::snprintf(error->message, sizeof error->message, "%zu bytes of host memory cannot be allocated", bytes);
      return TENON_ERROR_OUT_OF_MEMORY;
    }
    memory->owner = memory->data, memory->release = std::free;
    return TENON_OK;
  }
  const InPython python;
  if (PyObject* address = guarded([&] { return allocate_on_gpu(device.device_id, stream, bytes); })) {
    *memory = {PyLong_AsVoidPtr(address), address, release_on_gpu};
    return TENON_OK;
  }
  const bool no_memory = PyErr_ExceptionMatches(host.out_of_memory);
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  const Object fetched[] = {Object(type), Object(value), Object(traceback)}, text(PyObject_Str(value ? value : type));
  const char* message = text ? PyUnicode_AsUTF8AndSize(text.get(), nullptr) : nullptr;
  std::snprintf(error->message, sizeof error->message, "%s", message ? message : "PyTorch's allocator failed");
  return no_memory ? TENON_ERROR_OUT_OF_MEMORY : TENON_ERROR_CUDA;
}

// On PyTorch's OpenMP threads, so that two pools do not fight. `context` is how many there are.
void parallel_for(void* context, int64_t count, tenon_task task, void* task_context) {
  struct Job {
    std::atomic<int64_t> next;
    int64_t count;
    tenon_task task;
    void* context;
  } job{0, count, task, task_context};
  const auto work = [](void* shared) {
    Job& own = *static_cast<Job*>(shared);
    for (int64_t index; (index = own.next++) < own.count;) own.task(own.context, index);
  };
  host.parallel(work, &job, static_cast<unsigned>(reinterpret_cast<uintptr_t>(context)), 0);
}

}  // namespace

tenon_exec exec_for(PyObject* device) {
  static constexpr tenon_allocator kAllocator{sizeof(tenon_allocator), allocate, nullptr};
  const Object settings = call(host.settings, device);
  tenon_exec exec{};
  exec.struct_size = sizeof exec, exec.allocator = &kAllocator;
  exec.stream = PyLong_AsVoidPtr(PyTuple_GetItem(settings.get(), 0));
  exec.threads = static_cast<int32_t>(integer(PyTuple_GetItem(settings.get(), 1)));
  exec.flags = static_cast<uint32_t>(integer(PyTuple_GetItem(settings.get(), 2)));
  if (host.parallel)
    exec.parallel_for = parallel_for, exec.parallel_for_context = reinterpret_cast<void*>(intptr_t{exec.threads});
  return exec;
}

}  // namespace bridge
