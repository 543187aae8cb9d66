// A SLAM program's threads sharing Tenon, without libtorch. Tracking, mapping and loop closing each have a thread and a
// stream, and each frame starts two more threads for its stereo pair. The program fails unless every result has the
// bits that one thread gets, and memory stays flat.
#include <unistd.h>

#include <atomic>
#include <future>
#include <tenon/deform.hpp>
#include <tenon/distance.hpp>
#include <tenon/sparse.hpp>

#include "common/options.hpp"

namespace {

namespace sparse = tenon::sparse;
using tenon::Context;

constexpr const char* kUsage = R"(usage: slam_threads [options]
  --frames N       default 1000
  --device NAME    cpu or gpu; by default both)";

constexpr int kScenes = 5;
constexpr int64_t kKeypoints = 200, kChannels = 16;
constexpr double kAllowedGrowthMiB = 8;

// What the camera and the LiDAR give. The frames cycle through a few of these.
struct Scene {
  demo::Array images[2], offsets, keypoints, cloud;
};

struct World {
  std::vector<Scene> scenes;
  demo::Array weight, voxel_weight, places;

  World() {
    std::mt19937 random(1);
    const auto normal = [&](const tenon::Shape& shape, float deviation) {
      return demo::Array::normal(random, shape, deviation);
    };
    weight = normal({kChannels, 8, 3, 3}, 0.1f), voxel_weight = normal({16, 3, 3, 3, 4}, 0.1f),
    places = normal({2000, 16}, 1);
    for (int index = 0; index < kScenes; ++index) {
      scenes.push_back({{normal({1, 8, 30, 40}, 1), normal({1, 8, 30, 40}, 1)},
                        normal({1, 18, 30, 40}, 2),
                        normal({1, kKeypoints, 2}, 5),
                        normal({1000 + 100 * index, 4}, 1)});
      for (float& value : scenes.back().keypoints.values) value += 15;
    }
  }

  const Scene& at(int frame) const { return scenes[static_cast<size_t>(frame % kScenes)]; }
};

using Result = std::vector<float>;

// A descriptor for each keypoint.
Result extract(const Context& context, const World& world, int frame, int side) {
  const Scene& scene = world.at(frame);
  const auto map = tenon::deform_conv2d(context, scene.images[side].on(context), scene.offsets.on(context),
                                        world.weight.on(context), tenon::DeformConv2dOptions().padding(1, 1));
  return context.download<float>(tenon::sample_points(context, map, scene.keypoints.on(context)));
}

Result track(const Context& context, const World& world, int frame, std::launch policy) {
  const auto on_own_stream = [&](int side) { return extract(Context(context.device()), world, frame, side); };
  auto left = std::async(policy, on_own_stream, 0), right = std::async(policy, on_own_stream, 1);
  const auto descriptors = [&](std::future<Result>& side) {
    return demo::Array{{kKeypoints, kChannels}, side.get()}.on(context);
  };
  return context.download<float>(tenon::match(context, descriptors(left), descriptors(right)).distances);
}

Result update_map(const Context& context, const World& world, int frame, std::launch) {
  const auto voxels =
      voxelize(sparse::Frame(context), world.at(frame).cloud.on(context), {{0.3, 0.3, 0.3}, {-5, -5, -5}, {5, 5, 5}})
          .tensor;
  return context.download<float>(
      sparse::Conv(sparse::Window::submanifold({3, 3, 3}), world.voxel_weight.on(context))(voxels).features);
}

Result close_loop(const Context& context, const World& world, int frame, std::launch) {
  const tenon::Tensor places = world.places.on(context), query = places.narrow(0, frame % kScenes, 20);
  if (frame == 3) {
    try {
      tenon::knn(context, query.narrow(1, 0, 15), places, 5);
      throw std::runtime_error("descriptors of two widths were accepted");
    } catch (const tenon::Error& refusal) {
      if (refusal.status() != TENON_ERROR_INVALID_ARGUMENT) throw;
      std::printf("       recovered from: %s\n", refusal.what());
    }
  }
  return context.download<float>(tenon::knn(context, query, places, 5).distances);
}

double resident_mib() {
  double all_pages = 0, resident_pages = 0;
  std::ifstream("/proc/self/statm") >> all_pages >> resident_pages;
  return resident_pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / (1 << 20);
}

void run(tenon::Device device, const World& world, int frames) {
  const decltype(&track) jobs[] = {track, update_map, close_loop};
  const Context contexts[] = {Context(device), Context(device), Context(device)};
  std::vector<Result> expected[3];
  for (int job = 0; job < 3; ++job) {
    for (int scene = 0; scene < kScenes; ++scene)
      expected[job].push_back(jobs[job](contexts[0], world, kScenes + scene, std::launch::deferred));
  }
  std::atomic<double> settled{0};
  std::vector<std::future<void>> threads;
  for (int job = 0; job < 3; ++job) {
    threads.push_back(std::async(std::launch::async, [&, job] {
      for (int frame = 0; frame < frames; ++frame) {
        if (jobs[job](contexts[job], world, frame, std::launch::async) !=
            expected[job][static_cast<size_t>(frame % kScenes)])
          throw std::runtime_error("frame " + std::to_string(frame) + " differs from the single-threaded result");
        if (job == 0 && frame == frames / 5) settled = resident_mib();
      }
    }));
  }
  for (auto& thread : threads) thread.get();
  const double growth = resident_mib() - settled;
  std::printf("%-5s  %d frames equal the single-threaded ones; memory changed by %+.1f MiB after the first fifth\n",
              device.name().c_str(), frames, growth);
  if (growth > kAllowedGrowthMiB) throw std::runtime_error("memory is not flat");
}

}  // namespace

int main(int argc, char** argv) {
  return demo::run([&] {
    const demo::Options options(argc, argv, kUsage, {}, {{"--frames", "1000"}, {"--device", "both"}});
    const int frames = options.number("--frames", 100, 100000000);
    for (const auto device : options.devices(tenon_distance_prepare)) run(device, World(), frames);
    return 0;
  });
}
