// The module's functions, which `tenon/_bridge.pyi` declares.
#include "bridge.hpp"

namespace {

using namespace bridge;

PyObject* configure(PyObject*, PyObject* arguments) {
  return guarded([&] {
    PyObject* parallel;
    if (!PyArg_ParseTuple(Py_NewRef(arguments), "OOOOOOOOOOO", &host.tensor, &host.parameter, &host.dtypes,
                          &host.tracers, &host.settings, &host.allocate, &host.release, &host.from_dlpack, &host.error,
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

PyObject* are_direct(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return guarded([&] { return share(is_direct(arguments, count) ? Py_True : Py_False); });
}

PyMethodDef functions[] = {
    {"configure", configure, METH_VARARGS, nullptr},
    {"bind", bind_function, METH_VARARGS, nullptr},
    {"is_direct", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(are_direct)), METH_FASTCALL, nullptr},
    {}};

PyModuleDef definition{
    PyModuleDef_HEAD_INIT, "tenon._bridge", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__bridge() { return PyModule_Create(&definition); }
