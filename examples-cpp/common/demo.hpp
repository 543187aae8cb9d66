// What the examples share: finding data and devices, reading files, random values and timing.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <tenon/context.hpp>

namespace demo {

inline std::filesystem::path data_folder() {
  const char* named = std::getenv("TENON_DATA");
  return named ? named : "../shared/data";
}

// With TENON_REQUIRE_GPU set, this is an error.
inline void skip_gpu(const std::string& why) {
  if (std::getenv("TENON_REQUIRE_GPU")) throw std::runtime_error("TENON_REQUIRE_GPU is set, but " + why);
  std::printf("GPU: skipped, %s\n", why.c_str());
}

// The first GPU if the library of `prepare` can use it, and the CPU.
template <class Prepare>
std::vector<tenon::Device> devices(Prepare prepare) {
  if (tenon::best_device(prepare).is_cuda()) return {tenon::Device::cuda(), tenon::Device::cpu()};
  skip_gpu("there is none that this build can use");
  return {tenon::Device::cpu()};
}

inline std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) throw std::runtime_error("cannot read " + path.string());
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void write_file(const std::filesystem::path& path, const std::string& bytes) {
  std::ofstream file(path, std::ios::binary);
  if (!file.write(bytes.data(), static_cast<std::streamsize>(bytes.size())).flush())
    throw std::runtime_error("cannot write " + path.string());
}

// Row-major values on the host.
struct Array {
  tenon::Shape shape;
  std::vector<float> values;

  static Array normal(std::mt19937& random, const tenon::Shape& shape, float deviation) {
    Array array{shape, {}};
    array.values.resize(static_cast<size_t>(tenon::Tensor(nullptr, tenon::DType::float32, shape).numel()));
    std::normal_distribution<float> draw(0, deviation);
    for (float& value : array.values) value = draw(random);
    return array;
  }

  // As raw float32.
  void write(const std::filesystem::path& path) const {
    write_file(path, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
  }

  tenon::Tensor on(const tenon::Context& context, tenon::DType dtype = tenon::DType::float32) const {
    return context.upload(values, shape, dtype);
  }
};

// The wall time of one `work`: the median of a few back-to-back loops, after a warm-up.
template <class Work>
double microseconds(const tenon::Context& context, Work work) {
  const auto loop = [&](int repeats) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) work();
    context.synchronize();
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / repeats;
  };
  loop(1);
  const int repeats = std::clamp(static_cast<int>(2e4 / loop(1)), 1, 200);
  double times[5];
  for (double& time : times) time = loop(repeats);
  std::sort(times, times + 5);
  return times[2];
}

// Runs a program's body, and turns an exception into a message and exit code 1.
template <class Body>
int run(Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

}  // namespace demo
