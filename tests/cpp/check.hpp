// Assertions, and the choice of device, for the C++ test programs.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

#define CHECK_THAT(...)   \
  ((__VA_ARGS__) ? void() \
                 : (std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__), std::exit(1)))

// Whether `work` throws an Exception whose message has `text`.
template <class Exception, class Work>
bool throws(const std::string& text, Work work) {
  try {
    work();
  } catch (const Exception& error) {
    if (std::string(error.what()).find(text) != std::string::npos) return true;
    std::fprintf(stderr, "threw: %s\n", error.what());
  }
  return false;
}

// Whether the program was asked to test the GPU. If there is none, ends it as skipped, or as failed when
// TENON_REQUIRE_GPU is set.
inline bool wants_gpu(int argc, char** argv, bool has_gpu) {
  CHECK_THAT(argc == 2 && (argv[1] == std::string("cpu") || argv[1] == std::string("gpu")));
  const bool wanted = argv[1] == std::string("gpu");
  if (wanted && !has_gpu) {
    std::puts("there is no GPU");
    std::exit(std::getenv("TENON_REQUIRE_GPU") ? 1 : 77);
  }
  return wanted;
}
