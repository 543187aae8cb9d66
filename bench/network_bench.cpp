// Times a network file from C++ for files.py, which writes the features and indices to one file.
// Prints the microseconds of a frame, with the copies of its input and its outputs.
#include <tenon/network.hpp>

#include "common/demo.hpp"
#include "common/safetensors.hpp"

int main(int argc, char** argv) {
  using namespace tenon;
  return demo::run([&] {
    if (argc != 4) throw std::runtime_error("usage: network_bench NETWORK INPUT BATCH_SIZE");
    const Context context(Device::cuda());
    const Network network(context, argv[1]);
    const demo::Safetensors file(argv[2]);
    const DType dtype = network.info().dtype.bits == 16 ? DType::float16 : DType::float32;
    const Tensor features = file["features"].on(context, dtype), indices = file["indices"].on(context, DType::int32);
    const int64_t batch_size = std::stoll(argv[3]);
    std::printf("%f\n", demo::microseconds(context, [&] { network.run(features, indices, batch_size); }));
    return 0;
  });
}
