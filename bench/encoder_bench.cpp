// Times an encoder from C++ for sparse.py, which writes its weights, voxels and expected result to one file.
// Prints the microseconds of a graph replay, of a no-wait frame and of an exact one, and the relative error.
#include "lidar_encoder/encoder.hpp"

int main(int argc, char** argv) {
  using namespace tenon;
  return demo::run([&] {
    if (argc != 4) throw std::runtime_error("usage: encoder_bench FILE second|centerpoint fp32|tf32|fp16");
    const demo::Safetensors file(argv[1]);
    const std::string network = argv[2], precision = argv[3];
    const DType dtype = precision == "fp16" ? DType::float16 : DType::float32;
    Context context(Device::cuda());
    context.flags = precision == "tf32" ? TENON_FLAG_ALLOW_TF32 : 0;
    const lidar::Encoder encoder(context, network == "second" ? lidar::Network::second : lidar::Network::centerpoint,
                                 dtype, &file, 4, false);

    // The voxels, too, have a quarter more room than they need.
    demo::Array features = file["features"], coordinates = file["coordinates"];
    const int64_t count = features.shape[0],
                  batch_size = static_cast<int64_t>(coordinates.values[coordinates.values.size() - 4]) + 1;
    for (demo::Array* array : {&features, &coordinates})
      array->shape[0] += count / 4, array->values.resize(static_cast<size_t>(4 * array->shape[0]));
    const Tensor values = features.on(context, dtype);
    const sparse::Sites sites{coordinates.on(context, DType::int32),
                              batch_size,
                              {41, 1440, 1440},
                              context.upload<int64_t>({count}, {1}, DType::int32),
                              count};
    std::optional<sparse::SparseTensor> result;
    const auto run = [&](const sparse::Frame& frame) { result = encoder({frame, values, sites}); };

    sparse::Capacities capacities;
    run(sparse::Frame::calibrating(context, capacities));
    const double exact = demo::microseconds(context, [&] { run(sparse::Frame(context)); });
    const double eager = demo::microseconds(context, [&] { run(sparse::Frame::no_wait(context, capacities)); });
    const Graph graph = context.capture([&] { run(sparse::Frame::no_wait(context, capacities)); });
    const double replay = demo::microseconds(context, [&] { graph.replay(); });
    result->frame().check();

    const auto got = context.download<double>(result->features);
    const auto expected = file["expected"].values;
    double error = 0, norm = 0;
    for (size_t i = 0; i < expected.size(); ++i)
      error += std::pow(got.at(i) - expected[i], 2), norm += std::pow(expected[i], 2);
    std::printf("%f %f %f %g\n", replay, eager, exact, std::sqrt(error / norm));
    return 0;
  });
}
