// A trained sparse network from one file, in C++17. Link Tenon::network.
#pragma once

#include <tenon/network.h>

#include <optional>
#include <tenon/detail/backend.hpp>

namespace tenon {

// How a network file is loaded.
struct NetworkOptions {
  // float32, float16 or bfloat16; by default the file's.
  std::optional<DType> dtype;
  // Capacities are this many times the largest counts seen.
  double margin = 1.25;
};

// One result of a network, dense or sparse.
struct NetworkOutput {
  std::string name;
  // A row for each site, or a dense tensor with the batch first.
  Tensor values;
  // A sparse output's int32 [rows, 1 + D] and its grid, which is empty if that is unbounded.
  Tensor indices;
  Shape spatial_shape;
};

// Copies share the loaded network, and any number of threads may run it.
class Network {
 public:
  using Outputs = std::vector<NetworkOutput>;

  // A frame that outgrows the earlier ones then throws TENON_ERROR_CAPACITY_EXCEEDED, instead of taking longer.
  bool fixed_capacities = false;

  Network(const Context& context, const std::string& path, const NetworkOptions& options = {}) : context_(context) {
    tenon_network* handle = nullptr;
    auto args = detail::sized<tenon_network_load_args>();
    args.path = path.c_str(), args.device = context.device().raw(), args.margin = options.margin,
    args.network = &handle;
    if (options.dtype) args.dtype = to_c(*options.dtype);
    context.run(context.device(), tenon_network_load, args);
    handle_ = {handle, tenon_network_destroy};
  }

  Network(const Context& context, const std::string& path, DType dtype)
      : Network(context, path, NetworkOptions{dtype}) {}

  // The same network on another thread's or stream's context.
  Network on(const Context& context) const {
    Network copy = *this;
    copy.context_ = context;
    return copy;
  }

  tenon_network_info info() const {
    auto filled = detail::sized<tenon_network_info>();
    call(tenon_network_describe, handle_.get(), &filled);
    return filled;
  }

  // One scan [N, channels], if the file stores a voxeliser.
  Outputs run(const Tensor& points) const { return run_batch(points, {}); }

  // Sample b is the points from batch_offsets[b], which starts at 0, up to the next entry.
  Outputs run_batch(const Tensor& points, const std::vector<int32_t>& batch_offsets) const {
    const auto entries = static_cast<int64_t>(batch_offsets.size());
    const Tensor offsets = entries == 0 ? Tensor() : Tensor(batch_offsets.data(), DType::int32, {entries});
    const detail::Argument given[] = {points, offsets};
    auto args = detail::sized<tenon_network_run_args>();
    args.points = given[0], args.batch_offsets = given[1];
    return finish(args);
  }

  // A `batch_size` of 0 is found from the indices, which on a GPU costs a copy to the host.
  Outputs run(const Tensor& features, const Tensor& indices, int64_t batch_size = 0) const {
    const detail::Argument given[] = {features, indices};
    auto args = detail::sized<tenon_network_run_args>();
    args.features = given[0], args.indices = given[1], args.batch_size = batch_size;
    return finish(args);
  }

 private:
  Outputs finish(tenon_network_run_args args) const {
    const detail::Backend backend(context_);
    tenon_network_results* made = nullptr;
    args.network = handle_.get(), args.flags = fixed_capacities ? TENON_NETWORK_FIXED_CAPACITIES : 0,
    args.results = &made;
    backend.run(tenon_network_run, args);
    const std::shared_ptr<tenon_network_results> results(made, tenon_network_results_destroy);

    const tenon_network_info about = info();
    Outputs outputs;
    for (const char* name = about.output_names; static_cast<int64_t>(outputs.size()) < about.output_count;
         name += std::strlen(name) + 1) {
      tenon_array *values = nullptr, *indices = nullptr;
      int64_t shape[4];
      auto get = detail::sized<tenon_network_results_get_args>();
      get.results = made, get.index = static_cast<int64_t>(outputs.size());
      get.values = &values, get.indices = &indices, get.spatial_shape = shape;
      backend.run(tenon_network_results_get, get);
      const auto held_values = detail::held(values), held_indices = detail::held(indices);
      outputs.push_back(
          {name, backend.adopt(held_values), backend.adopt(held_indices), {shape, std::find(shape, shape + 4, 0)}});
    }
    return outputs;
  }

  Context context_;
  std::shared_ptr<tenon_network> handle_;
};

}  // namespace tenon
