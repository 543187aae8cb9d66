#include <cstdio>
#include <tenon/deform.hpp>

int main() {
  using tenon::DType;
  tenon::Context context(tenon::best_device(tenon_deform_prepare));
  auto input = context.upload<float>({1, 2, 3, 4}, {1, 1, 2, 2}, DType::float32);
  auto offset = context.upload(std::vector<float>(8, 0.5f), {1, 2, 2, 2}, DType::float32);
  auto weight = context.upload<float>({1}, {1, 1, 1, 1}, DType::float32);
  auto output = tenon::deform_conv2d(context, input, offset, weight);
  std::printf("%g on %s\n", context.download<float>(output)[0], context.device().name().c_str());  // 2.5
}
