// Reads the float tensors of a .safetensors file: an 8-byte length, a JSON header of that length, and the data.
#pragma once

#include <cctype>
#include <cstring>
#include <map>

#include "demo.hpp"

namespace demo {

class Safetensors {
 public:
  explicit Safetensors(const std::filesystem::path& path) : path_(path.string()), bytes_(read_file(path)) {
    uint64_t length = 0;
    if (bytes_.size() < sizeof length) fail("it is too short");
    std::memcpy(&length, bytes_.data(), sizeof length);
    if (length > bytes_.size() - sizeof length) fail("its header is longer than the file");
    at_ = sizeof length, data_ = at_ + length;
    list('{', '}', [&] { read_entry(); });
  }

  bool has(const std::string& name) const { return entries_.count(name) > 0; }

  Array operator[](const std::string& name) const {
    if (!has(name)) throw std::runtime_error(path_ + " has no tensor named " + name);
    const Entry& entry = entries_.at(name);
    static const std::map<std::string, tenon::DType> kTypes = {
        {"F32", tenon::DType::float32}, {"F16", tenon::DType::float16}, {"BF16", tenon::DType::bfloat16},
        {"F64", tenon::DType::float64}, {"I32", tenon::DType::int32},   {"I64", tenon::DType::int64}};
    if (kTypes.count(entry.dtype) == 0) fail(name + " has the type " + entry.dtype);
    const tenon::DType dtype = kTypes.at(entry.dtype);
    double size = static_cast<double>(tenon::size_of(dtype));
    for (const int64_t extent : entry.shape) size *= static_cast<double>(extent);
    if (entry.range.size() != 2 || size != static_cast<double>(entry.range[1] - entry.range[0]) ||
        static_cast<size_t>(entry.range[1]) > bytes_.size() - data_) {
      fail("the data of " + name + " does not match its shape, or the file is cut short");
    }
    return {entry.shape,
            tenon::Context().download<float>({bytes_.data() + data_ + entry.range[0], dtype, entry.shape})};
  }

 private:
  struct Entry {
    std::string dtype;
    tenon::Shape shape, range;
  };

  [[noreturn]] void fail(const std::string& why) const {
    throw std::runtime_error(path_ + " is not a usable safetensors file: " + why);
  }

  char peek() {
    while (at_ < data_ && std::isspace(static_cast<unsigned char>(bytes_[at_]))) ++at_;
    return at_ < data_ ? bytes_[at_] : '\0';
  }

  void expect(char wanted) {
    if (peek() != wanted) fail(std::string("its header lacks a '") + wanted + "' at byte " + std::to_string(at_));
    ++at_;
  }

  template <class Item>
  void list(char open, char close, Item item) {
    expect(open);
    for (bool first = true; peek() != close; first = false) {
      if (!first) expect(',');
      item();
    }
    ++at_;
  }

  std::string text() {
    expect('"');
    std::string value;
    for (; at_ < data_ && bytes_[at_] != '"'; ++at_) value += bytes_[bytes_[at_] == '\\' ? ++at_ : at_];
    expect('"');
    return value;
  }

  tenon::Shape numbers() {
    tenon::Shape values;
    list('[', ']', [&] {
      if (!std::isdigit(static_cast<unsigned char>(peek())))
        fail("its header lacks a size at byte " + std::to_string(at_));
      char* end = nullptr;
      values.push_back(std::strtoll(&bytes_[at_], &end, 10));
      at_ = static_cast<size_t>(end - bytes_.data());
    });
    return values;
  }

  void read_entry() {
    Entry& entry = entries_[text()];
    expect(':');
    list('{', '}', [&] {
      const std::string key = text();
      expect(':');
      if (peek() == '[') {
        (key == "shape" ? entry.shape : entry.range) = numbers();
      } else if (const std::string value = text(); key == "dtype") {
        entry.dtype = value;
      }
    });
  }

  std::string path_, bytes_;
  size_t at_ = 0, data_ = 0;
  std::map<std::string, Entry> entries_;
};

}  // namespace demo
