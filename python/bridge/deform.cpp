// The usual deformable inference call, whole. A small layer takes about as long as its arguments would in Python.
#include "bridge.hpp"

namespace bridge {
namespace {

// The positions of the arguments.
enum { kInput, kOffset, kWeight, kMask, kBias, kStride, kPadding, kDilation, kFunction, kArguments };

bool read_pair(PyObject* value, int64_t (&pair)[2]) {
  const bool is_pair = PyTuple_CheckExact(value) && PyTuple_Size(value) == 2;
  for (Py_ssize_t axis = 0; axis < 2; ++axis) {
    PyObject* const item = is_pair ? PyTuple_GetItem(value, axis) : value;
    if (!PyLong_CheckExact(item)) return false;
    pair[axis] = integer(item);
  }
  return true;
}

int64_t groups_in(int64_t channels, int64_t each) { return each > 0 && channels >= each ? channels / each : 1; }

Object empty_beside(PyObject* input, int64_t batch, int64_t channels, int64_t height, int64_t width) {
  static PyObject* const new_empty = own(PyObject_GetAttrString(host.tensor, "new_empty")).release();
  const auto size = [](int64_t value) { return own(PyLong_FromLongLong(value)); };
  return call(new_empty, input, size(batch).get(), size(channels).get(), size(height).get(), size(width).get());
}

}  // namespace

Object deform_plainly(PyObject* const* arguments, Py_ssize_t count) {
  static PyObject* const name = own(PyUnicode_InternFromString("output")).release();
  tenon_deform_conv2d_args args{};
  tenon_epilogue epilogue{};
  args.struct_size = sizeof args, epilogue.struct_size = sizeof epilogue, args.epilogue = &epilogue;
  if (count != kArguments || !is_plain(arguments, kStride) || !read_pair(arguments[kStride], args.stride) ||
      !read_pair(arguments[kPadding], args.pad_begin) || !read_pair(arguments[kPadding], args.pad_end) ||
      !read_pair(arguments[kDilation], args.dilation))
    return share(Py_None);

  Described tensors[kStride], output;
  const tenon_tensor** const fields[] = {&args.input, &args.offset, &args.weight, &args.mask, &epilogue.bias};
  for (int index = 0; index < kStride; ++index) {
    if (index >= kMask && arguments[index] == Py_None) continue;
    if (!try_to_describe(arguments[index], tensors[index]) || (index != kBias && tensors[index].raw.ndim != 4))
      return share(Py_None);
    *fields[index] = &tensors[index].raw;
  }
  const Described &input = tensors[kInput], &offset = tensors[kOffset], &weight = tensors[kWeight];
  // The result then has the channels last too.
  if (input.strides[1] < input.strides[3]) return share(Py_None);
  args.groups = groups_in(input.shape[1], weight.shape[1]);
  args.offset_groups = groups_in(offset.shape[1], 2 * weight.shape[2] * weight.shape[3]);

  Object result = empty_beside(arguments[kInput], input.shape[0], weight.shape[0], offset.shape[2], offset.shape[3]);
  describe(name, result.get(), output), args.output = &output.raw;
  const tenon_device device = input.raw.device;
  run(reinterpret_cast<decltype(&tenon_deform_conv2d_forward)>(PyLong_AsVoidPtr(arguments[kFunction])),
      own(PyLong_FromLong(device.device_type == TENON_DEVICE_CPU ? -1 : device.device_id)).get(), &args);
  return result;
}

}  // namespace bridge
