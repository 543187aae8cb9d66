// A C call as a Python function: `function(device, field=value, ...)` fills the argument struct, and returns a tuple of
// the results that were named, in that order. A dict of more fields may follow the device.
#include <array>
#include <cstring>
#include <vector>

#include "bridge.hpp"

namespace bridge {
namespace {

// The letters are those of `tenon._native`.
enum class Kind : char {
  int32 = 'i',
  int64 = 'q',
  real = 'd',
  device = 'D',
  dtype = 'Y',
  tensor = 'T',
  tensors = 'L',
  map = 'M',
  nested = 'S',
  handle = 'H',
  // Results, which are asked for with True.
  new_handle = 'h',
  array = 'a',
  held_map = 'm',
  numbers = 'n',
};

// As many as an octree has depths.
constexpr size_t kMostEntries = TENON_SPARSE_OCTREE_MAX_DEPTH + 1;

struct Layout {
  struct Field {
    PyObject* name;
    Kind kind;
    size_t offset, count;
    std::unique_ptr<Layout> nested;
    // A handle's destructor, which also tells its type.
    void* destroy;
  };
  size_t size;
  std::vector<Field> fields;

  // From (size, [(name, kind, offset, count, a layout or a destructor)]), with interned names that outlive it.
  explicit Layout(PyObject* layout) : size(static_cast<size_t>(integer(PyTuple_GetItem(layout, 0)))) {
    PyObject* const list = PyTuple_GetItem(layout, 1);
    for (Py_ssize_t index = 0; index < PyList_Size(list); ++index) {
      PyObject *name, *detail;
      int kind;
      Py_ssize_t offset, count;
      if (!PyArg_ParseTuple(PyList_GetItem(list, index), "UCnnO", &name, &kind, &offset, &count, &detail))
        throw Raised{};
      const bool nested = static_cast<Kind>(kind) == Kind::nested;
      fields.push_back({name, static_cast<Kind>(kind), static_cast<size_t>(offset), static_cast<size_t>(count),
                        nested ? std::make_unique<Layout>(detail) : nullptr,
                        nested ? nullptr : PyLong_AsVoidPtr(detail)});
    }
  }

  const Field& named(PyObject* name) const {
    for (const Field& field : fields)
      if (field.name == name) return field;
    for (const Field& field : fields)
      if (PyUnicode_Compare(field.name, name) == 0) return field;
    PyErr_Format(PyExc_TypeError, "the call has no field %R", name);
    throw Raised{};
  }
};
using Field = Layout::Field;

struct Function {
  tenon_status (*address)(const tenon_exec*, const void*, tenon_error*);
  Layout layout;
};

constexpr const char *kHandle = "tenon handle", *kMap = "tenon map";

// The memory of one call's arguments.
class Arguments {
 public:
  char* new_struct(const Layout& layout) {
    char* raw = take<char>(layout.size);
    std::memcpy(raw, &layout.size, sizeof layout.size);
    return raw;
  }

  void set(char* raw, const Field& field, PyObject* value) {
    const auto store = [&](auto stored, size_t index = 0) {
      std::memcpy(raw + field.offset + index * sizeof stored, &stored, sizeof stored);
    };
    const auto numbers = [&](auto convert) {
      if (field.count == 0) return store(convert(value));
      for_each(field, value, field.count, [&](size_t index, PyObject* item) { store(convert(item), index); });
    };
    const auto result = [&](size_t bytes) {
      char* place = is_true(value) ? take<char>(bytes) : nullptr;
      results_.at(result_count_++) = {&field, place, PyUnicode_Check(value) != 0};
      store(place);
    };
    if (value == Py_None) return;
    switch (field.kind) {
      case Kind::int32: return numbers([](PyObject* item) { return static_cast<int32_t>(integer(item)); });
      case Kind::int64: return numbers(integer);
      case Kind::real: return numbers(real);
      case Kind::device: return store(device_numbered(integer(value)));
      case Kind::dtype: return store(dtype_of(field.name, value));
      case Kind::tensor: return store(tensor(field, value));
      case Kind::tensors: return store(tensors(field, value));
      case Kind::map: return store(map(field, value));
      case Kind::nested: return store(nested(*field.nested, value));
      case Kind::handle: return store(handle(field, value));
      case Kind::new_handle:
      case Kind::array: return result(sizeof(void*));
      case Kind::held_map: return result(sizeof(tenon_sparse_held_map));
      case Kind::numbers: return result(kMostEntries * sizeof(int64_t));
    }
  }

  void set_all(char* raw, const Layout& layout, PyObject* dictionary) {
    if (!PyDict_Check(dictionary)) PyErr_SetString(PyExc_TypeError, "a struct is given as a dict"), throw Raised{};
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dictionary, &at, &name, &value);) set(raw, layout.named(name), value);
  }

  // Every result is taken over, even if one cannot be.
  Object results() const {
    if (result_count_ == 0) return share(Py_None);
    Object tuple(PyTuple_New(static_cast<Py_ssize_t>(result_count_)));
    for (size_t index = 0; index < result_count_; ++index) {
      const Result& result = results_[index];
      Object item(guarded([&] { return result.place ? taken_over(result) : share(Py_None); }));
      if (item && tuple) PyTuple_SetItem(tuple.get(), static_cast<Py_ssize_t>(index), item.release());
      else PyErr_Clear(), tuple = nullptr;
    }
    if (!tuple) raise(TENON_ERROR_OUT_OF_MEMORY, own(PyUnicode_FromString("a result could not be handed to PyTorch")));
    return tuple;
  }

 private:
  struct Result {
    const Field* field;
    char* place;
    bool as_capsule;
  };

  template <class T>
  T* take(size_t count = 1) {
    const size_t bytes = (count * sizeof(T) + 7) / 8 * 8;
    if (bytes > sizeof memory_ - used_) throw std::bad_alloc();
    used_ += bytes;
    return static_cast<T*>(std::memset(memory_ + used_ - bytes, 0, bytes));
  }

  static double real(PyObject* item) {
    const double value = PyFloat_AsDouble(item);
    return value == -1 && PyErr_Occurred() ? throw Raised{} : value;
  }

  // The items stay alive through the caller's sequence.
  template <class Visit>
  static void for_each(const Field& field, PyObject* sequence, size_t most, Visit visit) {
    const Object items = own(PySequence_Tuple(sequence));
    const auto count = static_cast<size_t>(PyTuple_Size(items.get()));
    if (count > most)
      raise(TENON_ERROR_INVALID_ARGUMENT,
            own(PyUnicode_FromFormat("%U has %zu entries; the limit is %zu", field.name, count, most)));
    for (size_t index = 0; index < count; ++index)
      visit(index, PyTuple_GetItem(items.get(), static_cast<Py_ssize_t>(index)));
  }

  const tenon_tensor* tensor(const Field& field, PyObject* value) {
    if (value == Py_None) return nullptr;
    Described* described = take<Described>();
    describe(field.name, value, *described);
    return &described->raw;
  }

  const tenon_tensor** tensors(const Field& field, PyObject* value) {
    auto** all = take<const tenon_tensor*>(kMostEntries);
    for_each(field, value, kMostEntries, [&](size_t index, PyObject* item) { all[index] = tensor(field, item); });
    return all;
  }

  // From a capsule, or from (memory, descriptor). A descriptor is the input and output rows, and then the state.
  const tenon_sparse_map* map(const Field& field, PyObject* value) {
    if (PyCapsule_IsValid(value, kMap))
      return &static_cast<tenon_sparse_held_map*>(PyCapsule_GetPointer(value, kMap))->map;
    PyObject *memory, *descriptor;
    if (!PyArg_ParseTuple(value, "OO", &memory, &descriptor)) throw Raised{};
    auto* raw = take<tenon_sparse_map>();
    const tenon_tensor* bytes = tensor(field, memory);
    if (!bytes || bytes->ndim != 1 || bytes->strides[0] != 1)
      raise(TENON_ERROR_INVALID_ARGUMENT, own(PyUnicode_FromString("the map is not one that Tenon returned")));
    raw->data = bytes->data, raw->bytes = static_cast<size_t>(bytes->shape[0]) * bytes->dtype.bits / 8;
    for_each(field, descriptor, 2 + std::size(raw->state), [&](size_t index, PyObject* item) {
      if (index >= 2) raw->state[index - 2] = static_cast<uint64_t>(integer(item));
    });
    return raw;
  }

  const char* nested(const Layout& layout, PyObject* dictionary) {
    char* raw = new_struct(layout);
    set_all(raw, layout, dictionary);
    return raw;
  }

  static void* handle(const Field& field, PyObject* value) {
    if (PyCapsule_IsValid(value, kHandle) && PyCapsule_GetContext(value) == field.destroy)
      return PyCapsule_GetPointer(value, kHandle);
    PyErr_Format(PyExc_TypeError, "%U is not that kind of handle", field.name);
    throw Raised{};
  }

  template <class Number>
  static Object tuple_of(const Number* numbers, size_t count) {
    Object tuple = own(PyTuple_New(static_cast<Py_ssize_t>(count)));
    for (size_t index = 0; index < count; ++index)
      PyTuple_SetItem(tuple.get(), static_cast<Py_ssize_t>(index),
                      own(PyLong_FromLongLong(static_cast<int64_t>(numbers[index]))).release());
    return tuple;
  }

  // With its output rows. It costs a tenth of a tensor and a descriptor, but only a direct call can take it.
  static Object map_capsule(const tenon_sparse_held_map& held) {
    auto* kept = new (std::nothrow) tenon_sparse_held_map(held);
    const auto destroy = [](PyObject* self) {
      auto* map = static_cast<tenon_sparse_held_map*>(PyCapsule_GetPointer(self, kMap));
      map->memory->release(map->memory), delete map;
    };
    const Object capsule(kept ? PyCapsule_New(kept, kMap, destroy) : nullptr);
    if (!capsule) held.memory->release(held.memory), delete kept, throw std::bad_alloc();
    return own(PyTuple_Pack(2, capsule.get(), own(PyLong_FromLongLong(held.output_rows)).get()));
  }

  static Object taken_over(const Result& result) {
    const Field& field = *result.field;
    char* const place = result.place;
    if (field.kind == Kind::array) return adopt(*reinterpret_cast<tenon_array**>(place));
    if (field.kind == Kind::numbers) return tuple_of(reinterpret_cast<int64_t*>(place), kMostEntries);
    if (field.kind == Kind::held_map) {
      const auto& held = *reinterpret_cast<tenon_sparse_held_map*>(place);
      if (result.as_capsule) return map_capsule(held);
      const Object memory = adopt(held.memory);
      uint64_t descriptor[2 + std::size(tenon_sparse_map{}.state)] = {static_cast<uint64_t>(held.input_rows),
                                                                      static_cast<uint64_t>(held.output_rows)};
      std::memcpy(descriptor + 2, held.map.state, sizeof held.map.state);
      return own(PyTuple_Pack(2, memory.get(), tuple_of(descriptor, std::size(descriptor)).get()));
    }
    using Destroy = void (*)(void*);
    void* const made = *reinterpret_cast<void**>(place);
    Object capsule(PyCapsule_New(made, kHandle, [](PyObject* self) {
      reinterpret_cast<Destroy>(PyCapsule_GetContext(self))(PyCapsule_GetPointer(self, kHandle));
    }));
    if (!capsule) reinterpret_cast<Destroy>(field.destroy)(made), throw Raised{};
    PyCapsule_SetContext(capsule.get(), field.destroy);
    return capsule;
  }

  alignas(8) char memory_[8192];
  size_t used_ = 0, result_count_ = 0;
  std::array<Result, 8> results_;
};

PyObject* invoke(PyObject* self, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
  return guarded([&] {
    if (positional < 1 || positional > 2 || !names)
      PyErr_SetString(PyExc_TypeError, "a call takes a device and then named fields"), throw Raised{};
    const auto& function = *static_cast<const Function*>(PyCapsule_GetPointer(self, nullptr));
    Arguments arguments;
    char* const raw = arguments.new_struct(function.layout);
    if (positional == 2) arguments.set_all(raw, function.layout, values[1]);
    for (Py_ssize_t index = 0, count = PyTuple_Size(names); index < count; ++index)
      arguments.set(raw, function.layout.named(PyTuple_GetItem(names, index)), values[positional + index]);
    run<void>(function.address, values[0], raw);
    return arguments.results();
  });
}

}  // namespace

Object bind(PyObject* address, PyObject* layout) {
  static PyMethodDef method{"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(invoke)),
                            METH_FASTCALL | METH_KEYWORDS, nullptr};
  // Both stay for good.
  auto* function =
      new Function{reinterpret_cast<decltype(Function::address)>(PyLong_AsVoidPtr(address)), Layout(Py_NewRef(layout))};
  return own(PyCFunction_New(&method, own(PyCapsule_New(function, nullptr, nullptr)).get()));
}

}  // namespace bridge
