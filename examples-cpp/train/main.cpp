// Trains a small sparse U-Net to label a scan's voxels as ground or not, and fails unless the loss falls.
//
//   train [SCAN.bin]    four float32 columns; by default the real scan in TENON_DATA, or else a simulated one
#include <torch/nn/modules/batchnorm.h>
#include <torch/optim/adam.h>

#include <tenon/torch/sparse.hpp>

#include "common/scan.hpp"

namespace {

namespace sparse = tenon::ops::sparse;

// A convolution, a batch norm and a ReLU.
struct Block : torch::nn::Module {
  sparse::Conv conv;
  torch::nn::BatchNorm1d norm;

  Block(const sparse::Window& window, int64_t channels, int64_t outputs)
      : conv(window, register_parameter("weight", 0.1 * at::randn({outputs, window.kernel[0], window.kernel[1],
                                                                   window.kernel[2], channels}))),
        norm(register_module("norm", torch::nn::BatchNorm1d(outputs))) {}

  sparse::SparseTensor finish(const sparse::SparseTensor& x) { return x.with_features(norm(x.features).relu()); }
};

class UNet : public torch::nn::Module {
 public:
  // One logit for each voxel.
  at::Tensor forward(const sparse::SparseTensor& input) {
    std::vector<sparse::SparseTensor> skips{stem_->finish(stem_->conv(input))};
    for (const auto& block : down_) skips.push_back(block->finish(block->conv(skips.back())));
    sparse::SparseTensor x = middle_->finish(middle_->conv(skips.back()));
    for (const auto& block : up_) {
      skips.pop_back();
      x = block->finish(block->conv.onto(x, skips.back()));
      x.features = at::cat({x.features, skips.back().features}, 1);
    }
    return head_->conv(x).features.squeeze(1);
  }

 private:
  std::shared_ptr<Block> add(const sparse::Window& window, int64_t channels, int64_t outputs) {
    return register_module("block" + std::to_string(children().size()),
                           std::make_shared<Block>(window, channels, outputs));
  }

  const sparse::Window same_ = sparse::Window::submanifold({3, 3, 3}), halve_ = sparse::Window::regular({2, 2, 2}, {2});
  const std::shared_ptr<Block> stem_ = add(same_, 1, 16), down_[2] = {add(halve_, 16, 32), add(halve_, 32, 32)};
  const std::shared_ptr<Block> middle_ = add(same_, 32, 32),
                               up_[2] = {add(halve_.inverse(), 32, 32), add(halve_.inverse(), 64, 16)};
  const std::shared_ptr<Block> head_ = add(same_, 32, 1);
};

// Ground is whatever lies within 20 cm of the lowest voxel of its square metre, where that is below the sensor.
at::Tensor ground_labels(const at::Tensor& centres) {
  const at::Tensor squares = std::get<1>(at::unique_dim(centres.narrow(1, 0, 2).floor(), 0, true, true)),
                   heights = centres.select(1, 2);
  const at::Tensor lowest =
      at::zeros_like(heights).scatter_reduce(0, squares, heights, "amin", false).index_select(0, squares);
  return ((heights < lowest + 0.2) & (lowest < -1)).to(at::kFloat);
}

bool train(at::Device device, const demo::Array& scan) {
  at::manual_seed(0);
  const at::Tensor points = at::tensor(scan.values).view(scan.shape).to(device);
  const sparse::SparseTensor voxels = sparse::voxelize(sparse::Frame(device), points, {{0.15, 0.15, 0.15}}).tensor;
  if (voxels.count() < 100)
    throw std::runtime_error("the scan has " + std::to_string(voxels.count()) +
                             " voxels, which is too few to learn from");
  const at::Tensor labels = ground_labels(voxels.features);
  // Every voxel has the same input, so the network can only learn from the shape of the scene.
  const sparse::SparseTensor input = voxels.with_features(at::ones({voxels.count(), 1}, points.options()));
  std::printf("%s: %ld voxels, %.0f%% of them ground\n", device.is_cuda() ? "GPU" : "CPU", voxels.count(),
              100 * labels.mean().item<double>());

  UNet network;
  network.to(device);
  torch::optim::Adam optimiser(network.parameters(), 0.01);
  std::vector<double> losses;
  for (int step = 0; step <= 40; ++step) {
    optimiser.zero_grad();
    const at::Tensor logits = network.forward(input), loss = at::binary_cross_entropy_with_logits(logits, labels);
    loss.backward();
    optimiser.step();
    losses.push_back(loss.item<double>());
    if (step % 10 == 0)
      std::printf("  step %2d: loss %.3f, %.1f%% right\n", step, losses.back(),
                  100 * ((logits > 0) == labels).to(at::kFloat).mean().item<double>());
  }
  return losses.back() < losses.front() / 2;
}

}  // namespace

int main(int argc, char** argv) {
  return demo::run([&] {
    if (argc > 2 || (argc == 2 && argv[1][0] == '-')) throw std::runtime_error("usage: train [SCAN.bin]");
    const demo::Array scan = demo::load_scan(argc > 1 ? argv[1] : "", 4);
    for (const tenon::Device device : demo::devices(tenon_sparse_prepare)) {
      if (device.is_cuda() && !at::hasCUDA()) demo::skip_gpu("this libtorch has no CUDA");
      else if (!train(device.is_cuda() ? at::kCUDA : at::kCPU, scan))
        throw std::runtime_error("the loss did not halve");
    }
    return 0;
  });
}
