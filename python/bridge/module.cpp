// The module's functions, which `tenon/_bridge.pyi` declares.
#include "bridge.hpp"

namespace {

using namespace bridge;

PyObject* configure(PyObject*, PyObject* arguments) {
  return guarded([&] {
    PyObject* parallel;
    if (!PyArg_ParseTuple(Py_NewRef(arguments), "OOOOOOOOOOOOOOO", &host.tensor, &host.parameter, &host.dtypes,
                          &host.tracers, &host.any_autocast, &host.is_grad_enabled, &host.tangent_level, &host.settings,
                          &host.exchange_device, &host.allocate, &host.release, &host.from_dlpack, &host.error,
                          &host.out_of_memory, &parallel))
      throw Raised{};
    host.parallel = reinterpret_cast<decltype(host.parallel)>(PyLong_AsVoidPtr(parallel));
    learn_tensor_attributes();
    return share(Py_None);
  });
}

PyObject* bind_function(PyObject*, PyObject* arguments) {
  PyObject *address, *layout;
  return PyArg_ParseTuple(arguments, "OO", &address, &layout) ? guarded([&] { return bind(address, layout); })
                                                              : nullptr;
}

template <bool (*kTest)(PyObject* const*, Py_ssize_t)>
Object as_boolean(PyObject* const* arguments, Py_ssize_t count) {
  return share(kTest(arguments, count) ? Py_True : Py_False);
}

template <Object (*kBody)(PyObject* const*, Py_ssize_t)>
PyMethodDef positional(const char* name) {
  const auto function = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    return guarded([&] { return kBody(arguments, count); });
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL, nullptr};
}

PyMethodDef functions[] = {
    {"configure", configure, METH_VARARGS, nullptr}, {"bind", bind_function, METH_VARARGS, nullptr},
    positional<as_boolean<is_direct>>("is_direct"),  positional<as_boolean<is_plain>>("is_plain"),
    positional<deform_plainly>("deform_plainly"),    {}};

PyModuleDef definition{
    PyModuleDef_HEAD_INIT, "tenon._bridge", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__bridge() { return PyModule_Create(&definition); }
