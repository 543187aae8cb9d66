// `tenon._bridge` turns Python objects into the arguments of Tenon's C calls. It uses Python's stable ABI and links
// neither PyTorch nor Tenon: `tenon._native` hands it the functions of both.
#pragma once

#include <Python.h>
#include <tenon/deform.h>
#include <tenon/sparse.h>

#include <iterator>
#include <memory>

namespace bridge {

// Python's error is set.
struct Raised {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

inline Object own(PyObject* object) { return object ? Object(object) : throw Raised{}; }
inline Object share(PyObject* object) { return Object(Py_NewRef(object)); }

template <class... Arguments>
Object call(PyObject* function, Arguments... arguments) {
  return own(PyObject_CallFunctionObjArgs(function, arguments..., nullptr));
}

inline bool is_true(PyObject* object) {
  const int truth = PyObject_IsTrue(object);
  return truth < 0 ? throw Raised{} : truth != 0;
}

inline int64_t integer(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  return value == -1 && PyErr_Occurred() ? throw Raised{} : value;
}

// What `configure` was given; see `tenon._native`. It is never freed.
struct Host {
  PyObject *tensor, *parameter, *dtypes, *tracers, *any_autocast, *is_grad_enabled, *tangent_level, *settings,
      *exchange_device, *allocate, *release, *from_dlpack, *error, *out_of_memory;
  // OpenMP's GOMP_parallel, or null.
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
};
inline Host host;

[[noreturn]] inline void raise(tenon_status status, const Object& message, int driver_code = 0) {
  const Object error = own(PyObject_CallFunction(host.error, "Oii", message.get(), status, driver_code));
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.get())), error.get());
  throw Raised{};
}

// tensors.cpp
struct Described {
  tenon_tensor raw;
  int64_t shape[8], strides[8];
};
void learn_tensor_attributes();
void describe(PyObject* name, PyObject* tensor, Described& described);
bool try_to_describe(PyObject* tensor, Described& described);
tenon_dtype dtype_of(PyObject* name, PyObject* dtype);
bool is_direct(PyObject* const* arguments, Py_ssize_t count);
bool is_plain(PyObject* const* tensors, Py_ssize_t count);
// Takes the array over.
Object adopt(tenon_array* array);

// exec.cpp: the current settings for a GPU's number, or -1 for the CPU.
tenon_exec exec_for(PyObject* device);

// Makes a C call without the GIL, and raises its error.
template <class Args>
void run(tenon_status (*function)(const tenon_exec*, const Args*, tenon_error*), PyObject* device, const Args* args) {
  const tenon_exec exec = exec_for(device);
  tenon_error error;
  PyThreadState* const thread = PyEval_SaveThread();
  const tenon_status status = function(&exec, args, &error);
  PyEval_RestoreThread(thread);
  if (status != TENON_OK) raise(status, own(PyUnicode_FromString(error.message)), error.driver_code);
}

inline tenon_device device_numbered(int64_t number) {
  return number < 0 ? tenon_device{TENON_DEVICE_CPU, 0} : tenon_device{TENON_DEVICE_CUDA, static_cast<int32_t>(number)};
}

// calls.cpp
Object bind(PyObject* address, PyObject* layout);

// deform.cpp
Object deform_plainly(PyObject* const* arguments, Py_ssize_t count);

// The body of a function that Python calls.
template <class Body>
PyObject* guarded(Body body) {
  try {
    return body().release();
  } catch (const Raised&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

}  // namespace bridge
