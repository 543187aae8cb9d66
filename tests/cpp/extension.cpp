// What a PyTorch extension, or a C++ host, does with the adapter. tests/python/test_adapter.py loads it.
#include <torch/csrc/jit/serialization/import.h>

#include <tenon/compat/torchvision.hpp>
#include <tenon/torch.hpp>

extern "C" void register_ops() { tenon::register_ops(); }

extern "C" void register_torchvision_ops() { tenon::register_torchvision_ops(); }

// The sum of a scripted deformable layer's result on inputs of ones.
extern "C" double run_script(const char* path) {
  return torch::jit::load(path)
      .forward({at::ones({1, 4, 5, 6}), at::ones({1, 18, 5, 6})})
      .toTensor()
      .sum()
      .item<double>();
}
