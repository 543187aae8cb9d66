// Runs ALIKED's four deformable layers on the GPU and the CPU, and compares them with the network's own outputs.
// Without those in TENON_DATA it generates layers of the same shapes, and compares with Tenon's float64 result.
#include <cmath>
#include <tenon/deform.hpp>

#include "common/safetensors.hpp"

namespace {

constexpr double kLimit = 1e-4;

struct Layer {
  const char* name;
  int64_t channels, output_channels, height, width;
};

constexpr Layer kLayers[] = {{"block3.conv1", 32, 64, 60, 80},
                             {"block3.conv2", 64, 64, 60, 80},
                             {"block4.conv1", 64, 128, 15, 20},
                             {"block4.conv2", 128, 128, 15, 20}};

struct Values {
  demo::Array input, offset, weight;
  std::vector<float> expected;
  const char* source;
};

tenon::DeformConv2dOptions options() { return tenon::DeformConv2dOptions().padding(1, 1); }

Values load_or_generate(const Layer& layer) {
  const auto path = demo::data_folder() / "aliked/golden" / ("tum_a_" + std::string(layer.name) + ".safetensors");
  if (std::filesystem::exists(path)) {
    const demo::Safetensors golden(path);
    return {golden["input"], golden["offset"], golden["weight"], golden["output"].values, "ALIKED's output"};
  }
  std::mt19937 random(1);
  Values values{demo::Array::normal(random, {1, layer.channels, layer.height, layer.width}, 1),
                demo::Array::normal(random, {1, 18, layer.height, layer.width}, 2),
                demo::Array::normal(random, {layer.output_channels, layer.channels, 3, 3}, 0.05f),
                {},
                "float64, on generated input"};
  const tenon::Context cpu;
  const auto exact = [&](const demo::Array& array) { return array.on(cpu, tenon::DType::float64); };
  values.expected = cpu.download<float>(
      tenon::deform_conv2d(cpu, exact(values.input), exact(values.offset), exact(values.weight), options()));
  return values;
}

bool check(const tenon::Context& context, const Layer& layer) {
  const Values values = load_or_generate(layer);
  const auto input = values.input.on(context), offset = values.offset.on(context), weight = values.weight.on(context);
  tenon::Tensor output;
  const double time =
      demo::microseconds(context, [&] { output = tenon::deform_conv2d(context, input, offset, weight, options()); });

  const auto got = context.download<float>(output);
  double worst = got.size() == values.expected.size() ? 0 : NAN;
  for (size_t i = 0; i < got.size() && !std::isnan(worst); ++i)
    worst = std::max<double>(std::fabs(got[i] - values.expected[i]), worst);
  std::printf("%-5s  %s  %7.1f us  differs by %.1e from %s\n", context.device().name().c_str(), layer.name, time, worst,
              values.source);
  return worst <= kLimit;
}

}  // namespace

int main() {
  return demo::run([] {
    std::puts(tenon_deform_build_info());
    bool all_match = true;
    for (const tenon::Device device : demo::devices(tenon_deform_prepare)) {
      tenon::Context context(device);
      context.flags = TENON_FLAG_LOAD_CUBLAS;  // safe in a program that will never load libtorch
      for (const Layer& layer : kLayers) all_match &= check(context, layer);
    }
    if (!all_match) throw std::runtime_error("a layer differs by more than 1e-4");
    return 0;
  });
}
