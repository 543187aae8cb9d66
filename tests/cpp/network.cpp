// Network files from C++. The Python tests check the values.
#include <tenon/network.hpp>
#include <thread>

#include "check.hpp"

using namespace tenon;

int main(int argc, char** argv) {
  const Device device = wants_gpu(argc, argv, cuda_device_count() > 0) ? Device::cuda() : Device::cpu();
  const Context context(device);
  Network network(context, "tests/formats/network-v1.onnx", DType::float16);
  CHECK_THAT(network.info().takes_points == 1 && network.info().channels == 3 && *network.info().notes == 0);

  // Each point has a voxel of its own, so it is that voxel's features.
  const std::vector<float> values = {-1.75f, -1.75f, -1.75f, -1.25f, -1.75f, -1.75f, 1.75f, 0.25f, -0.25f};
  const Tensor points = context.upload(values, {3, 3}, DType::float32);
  const Tensor indices = context.upload<int>({0, 0, 0, 0, 0, 0, 0, 1, 0, 3, 4, 7}, {3, 4}, DType::int32);
  const auto first = network.run(points);
  CHECK_THAT(first.size() == 4 && first[0].name == "scores" && first[3].name == "overall");
  CHECK_THAT(first[0].values.shape() == Shape{3, 2} && first[0].values.dtype() == DType::float16);
  CHECK_THAT(!first[0].indices.defined() && first[1].indices.shape() == Shape{4, 4});
  CHECK_THAT(first[1].spatial_shape == Shape{4, 4, 8} && first[2].values.shape() == Shape{1, 16, 4, 4});
  const auto map = context.download<float>(first[2].values);
  CHECK_THAT(*std::max_element(map.begin(), map.end()) > 0);
  CHECK_THAT(context.download<float>(network.run(points, indices)[2].values) == map);
  CHECK_THAT(context.download<float>(network.run_batch(points, {0, 0, 3})[2].values.narrow(0, 1, 1)) == map);

  std::vector<std::thread> threads;
  for (int thread = 0; thread < 3; ++thread) {
    threads.emplace_back([&] {
      const Context own(device);
      for (int frame = 0; frame < 5; ++frame)
        CHECK_THAT(own.download<float>(network.on(own).run(points)[2].values) == map);
    });
  }
  for (std::thread& thread : threads) thread.join();

  network.fixed_capacities = true;
  const Tensor more = context.upload(std::vector<float>(300), {100, 3}, DType::float32);
  CHECK_THAT(throws<Error>("the input has 100 rows; the capacity is 4", [&] { network.run(more); }));
  CHECK_THAT(throws<Error>("missing.onnx: it cannot be read", [&] { Network(context, "missing.onnx"); }));
  CHECK_THAT(throws<Error>("it is not a file", [&] { Network(context, "tests"); }));
}
