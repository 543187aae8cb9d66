// Extracts ALIKED features from two images and matches them.
#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <tenon/torch/distance.hpp>

#include "common/options.hpp"
#include "common/pictures.hpp"
#include "common/safetensors.hpp"
#include "extractor.hpp"

namespace {

constexpr const char* kUsage = R"(usage: aliked_match WEIGHTS.safetensors A.png B.png [options]
  The images are PNG or JPEG, grey or colour. With no files, it takes those in TENON_DATA.
  --device NAME     cpu or gpu; by default the GPU if there is one
  --features FILE   safetensors with keypoints, scores and descriptors under a. and b., and matches
  --picture FILE    a PNG of the matches
  --repeats N       runs to take the median time of (default 1))";

using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// The most memory that libtorch's tensors hold at once while this is installed.
struct PeakMemory : c10::MemoryReportingInfoBase {
  int64_t held = 0, peak = 0;
  c10::Device device = at::kCPU;

  bool memoryProfilingEnabled() const override { return true; }
  void reportMemoryUsage(void*, int64_t bytes, size_t, size_t, c10::Device where) override {
    if (where.type() == device.type()) peak = std::max(peak, held += bytes);
  }
};

void report_costs(aliked::Extractor extractor, const at::Tensor& image, int repeats) {
  const c10::impl::VirtualGuardImpl backend(image.device().type());
  const auto wait = [&] {
    if (image.is_cuda()) backend.synchronizeStream(backend.getStream(image.device()));
  };
  std::vector<double> totals;
  for (int run = 0; run < repeats; ++run) {
    const auto start = Clock::now();
    extractor(image), wait();
    totals.push_back(milliseconds_since(start));
  }
  std::sort(totals.begin(), totals.end());
  auto start = Clock::now();
  extractor.after_stage = [&](const char* name) {
    wait();
    std::printf("%-12s %9.3f ms\n", name, milliseconds_since(std::exchange(start, Clock::now())));
  };
  extractor(image);
  extractor.after_stage = nullptr;
  const auto memory = std::make_shared<PeakMemory>();
  memory->device = image.device();
  const c10::DebugInfoGuard watching(c10::DebugInfoKind::PROFILER_STATE, memory);
  extractor(image);
  std::printf("%-12s %9.3f ms, %.1f MiB at the peak\n", "one image", totals[totals.size() / 2],
              static_cast<double>(memory->peak) / (1 << 20));
}

void write_features(const std::string& path, const std::vector<std::pair<std::string, at::Tensor>>& tensors) {
  std::string header, data;
  for (const auto& [name, tensor] : tensors) {
    const at::Tensor plain = tensor.cpu().contiguous();
    header += c10::str(header.empty() ? "{\"" : ",\"", name, R"(":{"dtype":")",
                       plain.is_floating_point() ? "F32" : "I64", R"(","shape":)", plain.sizes(),
                       R"(,"data_offsets":[)", data.size(), ",", data.size() + plain.nbytes(), "]}");
    data.append(static_cast<const char*>(plain.data_ptr()), plain.nbytes());
  }
  header += "}";
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const uint64_t length = header.size();
  demo::write_file(path, std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data);
}

int run(int argc, char** argv) {
  const demo::Options options(
      argc, argv, kUsage, {"weights", "a", "b"},
      {{"weights", ""},
       {"a", ""},
       {"b", ""},
       {"--device", at::hasCUDA() && tenon::best_device(tenon_deform_prepare).is_cuda() ? "gpu" : "cpu"},
       {"--features", ""},
       {"--picture", ""},
       {"--repeats", "1"}});
  const std::vector<std::string> files = demo::weights_and_images(options, "weights");
  if (files.empty()) return std::printf("skipped: TENON_DATA has no ALIKED weights\n%s\n", kUsage) < 0;
  const at::Device device = options.one_of("--device", {"cpu", "gpu"}) == "gpu" ? at::kCUDA : at::kCPU;
  if (device.is_cuda() && !at::hasCUDA()) throw std::runtime_error("libtorch has no GPU to use; try --device cpu");
  const int repeats = options.number("--repeats", 1, 10000);
  // TF32 moves descriptors by about 1e-3.
  at::globalContext().setAllowTF32CuDNN(false);

  const demo::Safetensors weights(files[0]);
  const aliked::Extractor extractor([&](const std::string& name) {
    const demo::Array array = weights[name];
    return at::tensor(array.values).view(array.shape).to(device);
  });
  demo::Picture pictures[] = {demo::read_picture(files[1]), demo::read_picture(files[2])};
  const auto image = [&](int index) {
    auto& [height, width, pixels] = pictures[index];
    return at::from_blob(pixels.data(), {height, width, 3}, at::kByte)
        .permute({2, 0, 1})
        .contiguous()
        .div(255)
        .to(device);
  };
  const aliked::Features a = extractor(image(0)), b = extractor(image(1));

  tenon::ops::MatchOptions rules;
  rules.mutual = true;
  const auto match = [&] { return tenon::ops::match(a.descriptors, b.descriptors, rules).matches.cpu(); };
  const at::Tensor partners = match(), in_a = (partners >= 0).nonzero().flatten(),
                   in_b = partners.index_select(0, in_a);
  std::printf("keypoints: %lld %lld\nmatches: %lld\n", static_cast<long long>(a.scores.numel()),
              static_cast<long long>(b.scores.numel()), static_cast<long long>(in_a.numel()));

  report_costs(extractor, image(0), repeats);
  const auto start = Clock::now();
  match();
  std::printf("%-12s %9.3f ms\n", "matching", milliseconds_since(start));

  if (!options["--features"].empty()) {
    write_features(options["--features"], {{"matches", at::stack({in_a, in_b}, 1)},
                                           {"a.keypoints", a.keypoints},
                                           {"a.scores", a.scores},
                                           {"a.descriptors", a.descriptors},
                                           {"b.keypoints", b.keypoints},
                                           {"b.scores", b.scores},
                                           {"b.descriptors", b.descriptors}});
  }
  if (!options["--picture"].empty()) {
    const at::Tensor lines =
        at::cat({a.keypoints.cpu().index_select(0, in_a), b.keypoints.cpu().index_select(0, in_b)}, 1);
    const float* first = lines.data_ptr<float>();
    demo::write_matches(options["--picture"], pictures[0], pictures[1], {first, first + lines.numel()});
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return demo::run([&] { return run(argc, argv); });
}
