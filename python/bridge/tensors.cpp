// PyTorch's tensors, read through DLPack's C table from release 2.10 on, and otherwise through their attributes.
#include <algorithm>

#include "bridge.hpp"

namespace bridge {
namespace {

// Unbound methods of the tensor class, and the names of its attributes.
PyObject *data_ptr, *get_device, *is_neg, *stride, *dtype_name, *is_cpu, *is_cuda, *is_meta, *shape_name,
    *requires_grad;

// The start of version 1 of `DLPackExchangeAPI`.
struct ExchangeTable {
  uint32_t major, minor;
  const void *older, *allocate, *to_managed, *from_managed;
  int (*view)(void* tensor, tenon_tensor* viewed);
};
const ExchangeTable* exchange;

// In the order of `host.dtypes`.
constexpr tenon_dtype kDtypes[] = {{TENON_DTYPE_FLOAT, 32, 1}, {TENON_DTYPE_FLOAT, 16, 1}, {TENON_DTYPE_BFLOAT, 16, 1},
                                   {TENON_DTYPE_FLOAT, 64, 1}, {TENON_DTYPE_UINT, 8, 1},   {TENON_DTYPE_INT, 32, 1},
                                   {TENON_DTYPE_INT, 64, 1}};

Object attribute(PyObject* object, PyObject* name) { return own(PyObject_GetAttr(object, name)); }

bool is_plain_tensor(PyObject* object) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  return type == host.tensor || type == host.parameter;
}

void copy_sizes(const Object& tuple, int32_t count, int64_t* target) {
  for (int32_t axis = 0; axis < count; ++axis) target[axis] = integer(PyTuple_GetItem(tuple.get(), axis));
}

// False for whatever is out of the ordinary, for which the attributes then name the cause.
bool describe_quickly(PyObject* tensor, Described& described) {
  tenon_tensor& raw = described.raw;
  if (!exchange || !is_plain_tensor(tensor)) return false;
  if (exchange->view(tensor, &raw) != 0) return PyErr_Clear(), false;
  const auto is_its_type = [&](tenon_dtype known) {
    return known.code == raw.dtype.code && known.bits == raw.dtype.bits;
  };
  if (raw.ndim > static_cast<int32_t>(std::size(described.shape)) || !raw.strides || !raw.data ||
      (raw.device.device_type != TENON_DEVICE_CPU && raw.device.device_type != TENON_DEVICE_CUDA) ||
      std::none_of(std::begin(kDtypes), std::end(kDtypes), is_its_type))
    return false;
  std::copy_n(raw.shape, raw.ndim, described.shape), std::copy_n(raw.strides, raw.ndim, described.strides);
  raw.shape = described.shape, raw.strides = described.strides;
  if (raw.device.device_type == TENON_DEVICE_CPU) raw.device.device_id = 0;
  return !is_true(call(is_neg, tensor).get());
}

}  // namespace

void learn_tensor_attributes() {
  const auto method = [](const char* name) { return own(PyObject_GetAttrString(host.tensor, name)).release(); };
  const auto name = [](const char* text) { return own(PyUnicode_InternFromString(text)).release(); };
  data_ptr = method("data_ptr"), get_device = method("get_device"), is_neg = method("is_neg"),
  stride = method("stride");
  dtype_name = name("dtype"), is_cpu = name("is_cpu"), is_cuda = name("is_cuda"), is_meta = name("is_meta"),
  shape_name = name("shape"), requires_grad = name("requires_grad");
  const Object capsule(PyObject_GetAttrString(host.tensor, "__dlpack_c_exchange_api__"));
  const auto* table =
      static_cast<ExchangeTable*>(capsule ? PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api") : nullptr);
  PyErr_Clear();
  if (table && table->major == 1 && table->view) exchange = table;
}

tenon_dtype dtype_of(PyObject* name, PyObject* dtype) {
  for (Py_ssize_t index = 0; index < static_cast<Py_ssize_t>(std::size(kDtypes)); ++index)
    if (PyTuple_GetItem(host.dtypes, index) == dtype) return kDtypes[index];
  raise(TENON_ERROR_UNSUPPORTED,
        own(PyUnicode_FromFormat("%U has the type %S, which Tenon does not take", name, dtype)));
}

void describe(PyObject* name, PyObject* tensor, Described& described) {
  if (describe_quickly(tensor, described)) return;
  if (!is_plain_tensor(tensor) && PyObject_IsInstance(tensor, host.tensor) != 1) {
    PyErr_Format(PyExc_TypeError, "%U must be a tensor, not %S", name, Py_TYPE(tensor));
    throw Raised{};
  }
  const int64_t device = integer(call(get_device, tensor).get());
  if (!is_true(attribute(tensor, device < 0 ? is_cpu : is_cuda).get())) {
    const Object where = own(PyObject_GetAttrString(tensor, "device"));
    raise(TENON_ERROR_UNSUPPORTED,
          own(PyUnicode_FromFormat("%U is on %S; Tenon runs on the CPU and CUDA", name, where.get())));
  }
  const Object shape = attribute(tensor, shape_name), address(PyObject_CallFunctionObjArgs(data_ptr, tensor, nullptr));
  const auto rank = static_cast<int32_t>(PyTuple_Size(shape.get()));
  if (!address) PyErr_Clear();
  if (!address || is_true(call(is_neg, tensor).get()))
    raise(TENON_ERROR_UNSUPPORTED, own(PyUnicode_FromFormat("%U must be a plain strided tensor", name)));
  // The library names a rank past its limit, and reads no sizes then.
  if (rank <= static_cast<int32_t>(std::size(described.shape)))
    copy_sizes(shape, rank, described.shape), copy_sizes(call(stride, tensor), rank, described.strides);
  described.raw = {PyLong_AsVoidPtr(address.get()),
                   device_numbered(device),
                   rank,
                   dtype_of(name, attribute(tensor, dtype_name).get()),
                   described.shape,
                   described.strides,
                   0};
}

bool try_to_describe(PyObject* tensor, Described& described) {
  try {
    return describe(shape_name, tensor, described), true;
  } catch (const Raised&) {
    return PyErr_Clear(), false;
  }
}

bool is_direct(PyObject* const* arguments, Py_ssize_t count) {
  bool has_data = false;
  for (Py_ssize_t index = 0; index < count; ++index) {
    PyObject* const argument = arguments[index];
    if (is_plain_tensor(argument)) {
      // The others must be on its device.
      if (!has_data && is_true(attribute(argument, is_meta).get())) return false;
      has_data = true;
    } else if (argument != Py_None && !PyTuple_Check(argument) && !PyLong_Check(argument) &&
               !PyUnicode_Check(argument) && !PyList_Check(argument) && !PyFloat_Check(argument)) {
      return false;
    }
  }
  for (Py_ssize_t index = 0; index < PyTuple_Size(host.tracers); ++index)
    if (is_true(call(PyTuple_GetItem(host.tracers, index)).get())) return false;
  return has_data;
}

bool is_plain(PyObject* const* tensors, Py_ssize_t count) {
  if (!is_direct(tensors, count) || is_true(call(host.any_autocast).get()) ||
      integer(call(host.tangent_level).get()) >= 0)
    return false;
  if (!is_true(call(host.is_grad_enabled).get())) return true;
  return std::none_of(tensors, tensors + count, [](PyObject* tensor) {
    return is_plain_tensor(tensor) && is_true(attribute(tensor, requires_grad).get());
  });
}

Object adopt(tenon_array* array) {
  if (!array) return share(Py_None);
  // DLPack's consumer renames the capsule when it takes the array.
  const Object capsule(PyCapsule_New(array, "dltensor", [](PyObject* self) {
    if (!PyCapsule_IsValid(self, "dltensor")) return;
    auto* unused = static_cast<tenon_array*>(PyCapsule_GetPointer(self, "dltensor"));
    unused->release(unused);
  }));
  if (!capsule) array->release(array), throw Raised{};
  return call(host.from_dlpack, capsule.get());
}

}  // namespace bridge
