// What can happen to a process that uses Tenon. tests/python/test_process.py runs each scenario on the stand-in driver
// or a real one.
#include <functional>
#include <map>
#include <tenon/deform.hpp>
#include <tenon/doctor.hpp>
#include <tenon/sparse.hpp>
#include <thread>

#include "check.hpp"
#include "driver.hpp"

namespace {

using tenon::Context, tenon::Device, tenon::DType;

// Large enough for several threads, and in float64 for cuBLAS. Every output is 1152.
struct Layer {
  Context context;
  tenon::Tensor input = filled({1, 128, 34, 34}, 1), offset = filled({1, 18, 32, 32}, 0),
                weight = filled({256, 128, 3, 3}, 1);

  tenon::Tensor filled(const tenon::Shape& shape, double value) const {
    const tenon::Tensor tensor = context.empty(shape, DType::float64);
    context.upload(std::vector<double>(static_cast<size_t>(tensor.numel()), value), tensor);
    return tensor;
  }
  tenon::Tensor on(const Context& other) const { return tenon::deform_conv2d(other, input, offset, weight); }
  double operator()() const { return context.download<double>(on(context).narrow(1, 0, 1))[0]; }
};

bool fails(tenon_status status, const char* text, const std::function<void()>& work) {
  return throws<tenon::Error>(text, [&] {
    try {
      work();
    } catch (const tenon::Error& error) {
      if (error.status() == status) throw;
      std::fprintf(stderr, "status %d: %s\n", error.status(), error.what());
    }
  });
}

void prepare_gpu() {
  const auto exec = tenon::detail::sized<tenon_exec>();
  tenon::call(tenon_deform_prepare, &exec, Device::cuda().raw());
}

void unavailable() {
  CHECK_THAT(fails(TENON_ERROR_CUDA_UNAVAILABLE, std::getenv("EXPECTED"), prepare_gpu));
  CHECK_THAT(fails(TENON_ERROR_CUDA_UNAVAILABLE, std::getenv("EXPECTED"), [] { Layer{Context(Device::cuda())}(); }));
  CHECK_THAT(Layer{Context()}() == 1152);
  CHECK_THAT(tenon::doctor(TENON_DOCTOR_NO_SELF_TEST).problems == std::atoi(std::getenv("PROBLEMS")));
}

void threads_every_frame() {
  const Layer layer{Context(Device::cuda())};
  const auto extract = [&] {
    Context own(Device::cuda());
    own.flags = TENON_FLAG_LOAD_CUBLAS;
    layer.on(own);
  };
  extract();
  const int before = driver("stand_in_resources") - driver("stand_in_handles");
  for (int frame = 0; frame < 300; ++frame) {
    std::thread left(extract), right(extract);
    left.join(), right.join();
  }
  const int handles = driver("stand_in_handles");
  CHECK_THAT(handles >= 2 && handles <= 3 && driver("stand_in_resources") - handles == before);
}

// A frame, a site set with its map, and an octree.
struct Handles {
  Context context;
  tenon::sparse::Frame frame = tenon::sparse::Frame::no_wait(context, {{2, 2}});
  tenon::Tensor points = context.upload<float>({0, 0, 0, 0.5f, 0.5f, 0.5f}, {2, 3}, DType::float32);
  tenon::sparse::SparseTensor voxels = voxelize(frame, points, {{0.4, 0.4, 0.4}}).tensor;
  tenon::sparse::Octree octree{frame, points, {3}};

  void operator()() const {
    pool(voxels, tenon::sparse::Window::submanifold({3, 3, 3}), tenon::sparse::Reduction::sum);
    octree.neighbors(3, true);
  }
};

template <class Work>
void for_ever(Work work) {
  std::thread([work] {
    while (true) {
      try {
        work();
      } catch (const tenon::Error&) {  // the driver is shutting down
      }
    }
  }).detach();
}

void exit_with_live_threads() {
  for (const Device device : {Device::cpu(), Device::cuda()})
    for_ever(Layer{Context(device)}), for_ever(Handles{Context(device)});
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  std::exit(0);
}

void exit_after_the_driver() {
  static const Layer layer{Context(Device::cuda())};
  static const Handles handles{layer.context};
  static const tenon::Graph graph = layer.context.capture([] { handles(); });
  layer();
  std::atexit([] {
    driver("stand_in_fail_always", 4);
    CHECK_THAT(fails(TENON_ERROR_CUDA_UNAVAILABLE, "has shut down", prepare_gpu));
  });
  std::exit(0);
}

// Someone else's kernel faults.
void ruined() {
  const Layer layer{Context(Device::cuda())};
  const tenon::Tensor output = layer.on(layer.context);
  if (driver_symbol("stand_in_fail_always")) {
    driver("stand_in_fail_always", 700);
  } else {
    void *module = nullptr, *kernel = nullptr, *none = nullptr;
    enter_primary_context();
    driver("cuModuleLoadData", &module, ".version 7.0\n.target sm_60\n.address_size 64\n.entry fault() { trap; }");
    driver("cuModuleGetFunction", &kernel, module, "fault");
    driver("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, none, none, none);
    CHECK_THAT(driver("cuStreamSynchronize", none) != 0);
  }
  CHECK_THAT(fails(TENON_ERROR_CUDA_CONTEXT_RUINED, "a fault in earlier work",
                   [&] { tenon::deform_conv2d(layer.context, layer.input, layer.offset, layer.weight, {}, output); }));
  CHECK_THAT(Layer{Context()}() == 1152);
}

void two_gpus() {
  const Layer first{Context(Device::cuda(0))}, second{Context(Device::cuda(1))};
  enter_primary_context();
  const int found = driver("stand_in_thread_state");
  for (const int gpu : {1, 0, 1}) {
    const Layer& layer = gpu ? second : first;
    for (const Context& context : {layer.context, Context(Device::cuda(gpu), nullptr)}) {
      layer.on(context);
      CHECK_THAT(driver("stand_in_last_gpu") == gpu && driver("stand_in_thread_state") == found);
    }
  }
  CHECK_THAT(fails(TENON_ERROR_INVALID_ARGUMENT, "stream belongs to GPU 0",
                   [&] { second.on(Context(Device::cuda(1), first.context.stream())); }));
  const tenon::Tensor mislabelled(first.input.data(), DType::float64, first.input.shape(), Device::cuda(1));
  CHECK_THAT(fails(TENON_ERROR_INVALID_ARGUMENT, "its memory is on GPU 0",
                   [&] { tenon::deform_conv2d(second.context, mislabelled, second.offset, second.weight); }));
}

void out_of_memory() {
  const Layer layer{Context(Device::cuda())};
  layer(), layer.context.trim();
  const int before = driver("stand_in_resources");
  driver("stand_in_fail_always", 2);
  CHECK_THAT(fails(TENON_ERROR_OUT_OF_MEMORY, "CUDA error 2", layer));
  driver("stand_in_fail_always", 0);
  layer(), layer.context.trim();
  CHECK_THAT(driver("stand_in_resources") == before);
}

void unload() { Layer{Context()}(), Layer{Context(Device::cuda())}(); }

}  // namespace

extern "C" __attribute__((visibility("default"))) void scenario(const char* name) {
  const std::map<std::string, void (*)()> all = {{"unavailable", unavailable},
                                                 {"threads", threads_every_frame},
                                                 {"exit", exit_with_live_threads},
                                                 {"shutdown", exit_after_the_driver},
                                                 {"ruined", ruined},
                                                 {"two-gpus", two_gpus},
                                                 {"out-of-memory", out_of_memory},
                                                 {"unload", unload}};
  all.at(name)();
}
