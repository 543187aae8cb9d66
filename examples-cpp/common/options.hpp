// A command line of plain words and `--name value` pairs.
#pragma once

#include <map>
#include <sstream>

#include "demo.hpp"

namespace demo {

class Options {
 public:
  // Plain words take the names in `plain`, in order. `defaults` lists every name.
  Options(int argc, char** argv, std::string usage, const std::vector<std::string>& plain,
          std::map<std::string, std::string> defaults)
      : usage_(std::move(usage)), values_(std::move(defaults)) {
    size_t words = 0;
    for (int i = 1; i < argc; ++i) {
      const std::string word = argv[i];
      if (word == "--help") std::exit(std::puts(usage_.c_str()) < 0);
      if (word[0] != '-' && words == plain.size()) fail("unexpected argument " + word);
      const std::string name = word[0] == '-' ? word : plain[words++];
      if (values_.count(name) == 0) fail("unknown option " + word);
      if (word[0] == '-' && ++i == argc) fail(word + " needs a value");
      values_[name] = argv[i];
    }
  }

  const std::string& operator[](const std::string& name) const { return values_.at(name); }

  const std::string& one_of(const std::string& name, const std::vector<std::string>& choices) const {
    if (std::count(choices.begin(), choices.end(), values_.at(name)) == 0)
      fail(name + " cannot be " + values_.at(name));
    return values_.at(name);
  }

  template <class Number>
  Number number(const std::string& name, Number lowest, Number highest) const {
    std::istringstream text(values_.at(name));
    Number value{};
    if (text >> value && text.eof() && value >= lowest && value <= highest) return value;
    std::ostringstream message;
    message << name << " is " << values_.at(name) << "; it must be from " << lowest << " to " << highest;
    throw std::runtime_error(message.str());
  }

  // What --device names.
  template <class Prepare>
  std::vector<tenon::Device> devices(Prepare prepare) const {
    const std::string& chosen = one_of("--device", {"both", "cpu", "gpu"});
    return chosen == "both" ? demo::devices(prepare)
                            : std::vector{chosen == "gpu" ? tenon::Device::cuda() : tenon::Device::cpu()};
  }

  [[noreturn]] void fail(const std::string& why) const { throw std::runtime_error(why + "\n" + usage_); }

 private:
  std::string usage_;
  std::map<std::string, std::string> values_;
};

}  // namespace demo
