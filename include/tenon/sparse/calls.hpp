// The sparse C calls on a backend's tensors, with their results allocated.
#pragma once

#include <tenon/epilogue.hpp>
#include <tenon/sparse/frame.hpp>

namespace tenon::sparse {

// See tenon_sparse_sites.
template <class Tensor>
struct BasicSites {
  Tensor coordinates;
  int64_t batch_size;
  // None means an unbounded grid.
  Shape spatial_shape;
  // Undefined when every row is a site.
  Tensor count;
  int64_t expected_count;

  BasicSites(Tensor rows, int64_t batch, Shape shape = Shape(), Tensor used = Tensor(), int64_t expected = 0)
      : coordinates(std::move(rows)),
        batch_size(batch),
        spatial_shape(std::move(shape)),
        count(std::move(used)),
        expected_count(expected) {}
};

namespace detail {

using tenon::detail::Argument;
using tenon::detail::sized;

template <class Tensor>
int64_t size_or_zero(const Tensor& tensor, int64_t axis) {
  return tensor.defined() && axis >= 0 && axis < tensor.dim() ? tensor.size(axis) : 0;
}

inline Shape without_zeros(const int64_t (&shape)[4]) { return {shape, std::find(shape, shape + 4, 0)}; }

template <class B>
using Sites = BasicSites<typename B::Tensor>;

template <class B>
class SitesArgument {
 public:
  explicit SitesArgument(const Sites<B>& sites)
      : coordinates_(B::describe("coordinates", sites.coordinates)), count_(B::describe("count", sites.count)) {
    const Shape& shape = sites.spatial_shape;
    if (size_or_zero(sites.coordinates, 1) < 2 || sites.coordinates.dim() != 2)
      B::refuse("coordinates must have the shape [rows, 1 + D]");
    dimensions = static_cast<size_t>(sites.coordinates.size(1) - 1);
    if (shape.size() > 4 || std::count(shape.begin(), shape.end(), 0) > 0)
      B::refuse("spatial_shape must have 1 to 4 positive sizes, or none");
    raw_.coordinates = coordinates_, raw_.count = count_, raw_.batch_size = sites.batch_size,
    raw_.expected_count = sites.expected_count;
    std::copy(shape.begin(), shape.end(), raw_.spatial_shape);
  }
  SitesArgument(const SitesArgument&) = delete;
  SitesArgument& operator=(const SitesArgument&) = delete;
  operator const tenon_sparse_sites*() const { return &raw_; }

  size_t dimensions;

 private:
  Argument coordinates_, count_;
  tenon_sparse_sites raw_ = sized<tenon_sparse_sites>();
};

template <class B>
tenon_sparse_window raw_window_of(const Window& window, size_t dimensions) {
  auto raw = sized<tenon_sparse_window>();
  raw.kind = static_cast<int32_t>(window.kind);
  const auto copy = [dimensions](const char* name, const Shape& values, int64_t(&target)[4], bool may_repeat) {
    if (values.size() != dimensions && !(may_repeat && values.size() == 1)) {
      B::refuse("the window's " + std::string(name) + " has " + std::to_string(values.size()) +
                " entries, but the sites have " + std::to_string(dimensions) + " dimensions");
    }
    for (size_t axis = 0; axis < std::min<size_t>(dimensions, 4); ++axis) target[axis] = values[axis % values.size()];
  };
  copy("kernel", window.kernel, raw.kernel, false);
  copy("stride", window.stride, raw.stride, true);
  copy("padding", window.padding, raw.padding, true);
  copy("dilation", window.dilation, raw.dilation, true);
  copy("output_padding", window.output_padding, raw.output_padding, true);
  return raw;
}

// Room for sites that a call will write.
template <class B>
Sites<B> new_sites(const BasicFrame<B>& frame, int64_t most, size_t dimensions, int64_t batch_size,
                   Shape spatial_shape) {
  const auto [capacity, expected] = frame.next_room(most);
  return {frame.backend().empty({capacity, static_cast<int64_t>(1 + dimensions)}, DType::int32), batch_size,
          std::move(spatial_shape), frame.backend().empty({1}, DType::int32), expected};
}

// In a frame that waits, cuts freshly written sites down to their count.
template <class B>
void settle(const BasicFrame<B>& frame, Sites<B>& sites) {
  if (!frame.waits()) return;
  frame.check_if_waiting();
  const auto count = static_cast<int64_t>(frame.backend().download(sites.count)[0]);
  frame.saw(count);
  sites.coordinates = frame.backend().first_rows(sites.coordinates, count), sites.count = typename B::Tensor();
}

template <class B>
Sites<B> find_sites(const BasicFrame<B>& frame, const Sites<B>& input, const Window& window) {
  const SitesArgument<B> raw_input(input);
  const tenon_sparse_window raw_window = raw_window_of<B>(window, raw_input.dimensions);
  int64_t shape[4], most;
  B::call(tenon_sparse_output_shape, static_cast<const tenon_sparse_sites*>(raw_input), &raw_window, &shape[0], &most);
  Sites<B> output = new_sites(frame, most, raw_input.dimensions, input.batch_size, without_zeros(shape));
  const SitesArgument<B> raw_output(output);
  const Argument report = B::describe("report", frame.report());
  auto args = sized<tenon_sparse_find_sites_args>();
  args.input = raw_input, args.window = &raw_window, args.output = raw_output, args.report = report;
  frame.backend().run(input.coordinates, tenon_sparse_find_sites_workspace, tenon_sparse_find_sites, args);
  settle(frame, output);
  return output;
}

template <class Tensor>
struct KernelMap {
  Tensor memory;
  tenon_sparse_map raw;
  int64_t input_rows, output_rows;
};

// `output` is null for a submanifold window. Faults stay in the frame's report.
template <class B>
KernelMap<typename B::Tensor> build_map(const BasicFrame<B>& frame, const Sites<B>& input, const Window& window,
                                        const Sites<B>* output, bool reused = false) {
  const SitesArgument<B> raw_input(input), raw_output(output ? *output : input);
  const tenon_sparse_window raw_window = raw_window_of<B>(window, raw_input.dimensions);
  const Argument report = B::describe("report", frame.report());
  KernelMap<typename B::Tensor> map{{}, {}, input.coordinates.size(0), (output ? *output : input).coordinates.size(0)};
  auto args = sized<tenon_sparse_map_args>();
  args.input = raw_input, args.window = &raw_window, args.report = report, args.map = &map.raw;
  // Networks stack several submanifold layers on one map, but change level with one layer.
  if (output) args.output = raw_output, args.flags = reused ? 0 : TENON_SPARSE_MAP_SINGLE_USE;
  B::call(tenon_sparse_map_bytes, &args, &map.raw.bytes);
  map.memory = frame.backend().empty({static_cast<int64_t>(map.raw.bytes)}, DType::uint8);
  map.raw.data = B::data(map.memory);
  frame.backend().run(input.coordinates, tenon_sparse_map_build_workspace, tenon_sparse_map_build, args);
  return map;
}

// Fills in the fields that convolution and pooling share, and makes the call.
template <class B, class Query, class Function, class Args, class Tensor = typename B::Tensor>
Tensor gather(const B& backend, Query query, Function function, Args args, const KernelMap<Tensor>& map,
              const Tensor& features, int64_t channels, const BasicEpilogue<Tensor>& epilogue) {
  const Argument raw_features = B::describe("features", features);
  const Tensor output = backend.empty({map.output_rows, channels}, B::dtype(features));
  const Argument raw_output = B::describe("output", output);
  const auto raw_epilogue = B::describe(epilogue);
  args.map = &map.raw, args.features = raw_features, args.output = raw_output, args.epilogue = raw_epilogue;
  backend.run(features, query, function, args);
  return output;
}

// `weight` is [Co, kernel..., C / groups].
template <class Tensor>
int64_t groups_of(const Tensor& features, const Tensor& weight) {
  return std::max<int64_t>(size_or_zero(features, 1) / std::max<int64_t>(size_or_zero(weight, weight.dim() - 1), 1), 1);
}

template <class B, class Tensor = typename B::Tensor>
Tensor convolve(const B& backend, const KernelMap<Tensor>& map, const Tensor& features, const Tensor& weight,
                const BasicEpilogue<Tensor>& epilogue) {
  const Argument raw_weight = B::describe("weight", weight);
  auto args = sized<tenon_sparse_conv_args>();
  args.weight = raw_weight, args.groups = groups_of(features, weight);
  return gather(backend, tenon_sparse_conv_forward_workspace, tenon_sparse_conv_forward, args, map, features,
                size_or_zero(weight, 0), epilogue);
}

// See tenon_sparse_pool_args for `winners`.
template <class B, class Tensor = typename B::Tensor>
Tensor pool(const B& backend, const KernelMap<Tensor>& map, const Tensor& features, Reduction reduction,
            Activation activation, const Tensor& winners = {}) {
  const Argument raw_winners = B::describe("winners", winners);
  auto args = sized<tenon_sparse_pool_args>();
  args.reduction = static_cast<int32_t>(reduction), args.winners = raw_winners;
  return gather(backend, tenon_sparse_pool_forward_workspace, tenon_sparse_pool_forward, args, map, features,
                size_or_zero(features, 1), BasicEpilogue<Tensor>{{}, {}, {}, activation});
}

// The gradient of pooling, and with `winners` an unpooling; see tenon_sparse_pool_backward_args.
template <class B, class Tensor = typename B::Tensor>
Tensor spread(const B& backend, const KernelMap<Tensor>& map, const Tensor& incoming, Reduction reduction,
              const Tensor& features, const Tensor& output, const Tensor& winners) {
  const Tensor result = backend.empty({map.input_rows, size_or_zero(incoming, 1)}, B::dtype(incoming));
  const Argument raw[] = {B::describe("features", features), B::describe("output", output),
                          B::describe("winners", winners), B::describe("grad_output", incoming),
                          B::describe("", result)};
  auto forward = sized<tenon_sparse_pool_args>();
  forward.map = &map.raw, forward.features = raw[0], forward.output = raw[1], forward.winners = raw[2];
  forward.reduction = static_cast<int32_t>(reduction);
  auto args = sized<tenon_sparse_pool_backward_args>();
  args.forward = &forward, args.grad_output = raw[3], args.grad_features = raw[4];
  backend.run(incoming, tenon_sparse_pool_backward_workspace, tenon_sparse_pool_backward, args);
  return result;
}

// int32 [output rows, taps].
template <class B, class Tensor = typename B::Tensor>
Tensor neighbors_in(const B& backend, const KernelMap<Tensor>& map, int64_t taps) {
  const Tensor table = backend.empty({map.output_rows, taps}, DType::int32);
  const Argument raw_table = B::describe("", table);
  auto args = sized<tenon_sparse_neighbors_args>();
  args.map = &map.raw, args.neighbors = raw_table;
  backend.run(table, tenon_sparse_neighbors_workspace, tenon_sparse_neighbors, args);
  return table;
}

// From the sites' values to the points', or for the gradient the other way.
template <class B, class Tensor = typename B::Tensor>
Tensor at_points(const BasicFrame<B>& frame, const Sites<B>& sites, const Tensor& values, const Tensor& points,
                 const Tensor& batch_indices, const Sampling& sampling, bool backward) {
  const Tensor result = frame.backend().empty(
      {size_or_zero(backward ? sites.coordinates : points, 0), size_or_zero(values, 1)}, B::dtype(values));
  const SitesArgument<B> raw_sites(sites);
  const Argument raw[] = {B::describe("points", points), B::describe("batch_indices", batch_indices),
                          B::describe("features", values), B::describe("", result), B::describe("", frame.report())};
  auto args = sized<tenon_sparse_interpolate_args>();
  args.sites = raw_sites, args.points = raw[0], args.batch_indices = raw[1], args.report = raw[4];
  args.features = raw[backward ? 3 : 2], args.output = raw[backward ? 2 : 3];
  args.origin = sampling.origin, args.scale = sampling.scale, args.method = static_cast<int32_t>(sampling.method);
  frame.backend().run(
      values, backward ? tenon_sparse_interpolate_backward_workspace : tenon_sparse_interpolate_forward_workspace,
      backward ? tenon_sparse_interpolate_backward : tenon_sparse_interpolate_forward, args);
  frame.check_if_waiting();
  return result;
}

template <class B, class Tensor = typename B::Tensor>
Tensor global_pool(const BasicFrame<B>& frame, const Sites<B>& sites, const Tensor& features, Reduction reduction) {
  const Tensor output = frame.backend().empty({sites.batch_size, size_or_zero(features, 1)}, B::dtype(features));
  const SitesArgument<B> raw_sites(sites);
  const Argument raw_features = B::describe("features", features), raw_output = B::describe("output", output);
  const Argument report = B::describe("report", frame.report());
  auto args = sized<tenon_sparse_global_pool_args>();
  args.sites = raw_sites, args.features = raw_features, args.output = raw_output, args.report = report;
  args.reduction = static_cast<int32_t>(reduction);
  frame.backend().run(features, tenon_sparse_global_pool_forward_workspace, tenon_sparse_global_pool_forward, args);
  frame.check_if_waiting();
  return output;
}

template <class B, class Query, class Function, class Tensor = typename B::Tensor>
void convert(const BasicFrame<B>& frame, Query query, Function function, const Sites<B>& sites, const Tensor& features,
             const Tensor& dense) {
  const SitesArgument<B> raw_sites(sites);
  const Argument raw_features = B::describe("features", features), raw_dense = B::describe("dense", dense);
  const Argument report = B::describe("report", frame.report());
  auto args = sized<tenon_sparse_dense_args>();
  args.sites = raw_sites, args.features = raw_features, args.dense = raw_dense, args.report = report;
  frame.backend().run(dense, query, function, args);
  frame.check_if_waiting();
}

// [batch, C, spatial_shape...], stored in `layout`.
template <class B, class Tensor = typename B::Tensor>
Tensor to_dense(const BasicFrame<B>& frame, const Sites<B>& sites, const Tensor& features, Layout layout) {
  Shape shape{sites.batch_size, size_or_zero(features, 1)};
  for (const int64_t size : sites.spatial_shape) shape.push_back(size);
  const Tensor dense = frame.backend().empty(shape, B::dtype(features), layout);
  convert(frame, tenon_sparse_to_dense_workspace, tenon_sparse_to_dense, sites, features, dense);
  return dense;
}

template <class B, class Tensor = typename B::Tensor>
Tensor from_dense(const BasicFrame<B>& frame, const Sites<B>& sites, const Tensor& dense) {
  const Tensor features =
      frame.backend().empty({size_or_zero(sites.coordinates, 0), size_or_zero(dense, 1)}, B::dtype(dense));
  convert(frame, tenon_sparse_from_dense_workspace, tenon_sparse_from_dense, sites, features, dense);
  return features;
}

template <class B, class Tensor = typename B::Tensor>
Sites<B> dense_sites(const BasicFrame<B>& frame, const Tensor& dense) {
  if (!dense.defined() || dense.dim() < 3) B::refuse("dense must have the shape [batch, C, 1 to 4 sizes]");
  Shape shape;
  for (int64_t axis = 2; axis < dense.dim(); ++axis) shape.push_back(dense.size(axis));
  const int64_t cells = std::min<int64_t>(dense.numel() / std::max<int64_t>(dense.size(1), 1), INT32_MAX);
  Sites<B> sites = new_sites(frame, cells, shape.size(), dense.size(0), shape);
  convert(frame, tenon_sparse_dense_sites_workspace, tenon_sparse_dense_sites, sites, Tensor{}, dense);
  settle(frame, sites);
  return sites;
}

template <class Tensor>
struct RawVoxels {
  BasicSites<Tensor> sites;
  Tensor features, points, point_counts, point_voxels;
};

template <class B, class Tensor = typename B::Tensor>
RawVoxels<Tensor> make_voxels(const BasicFrame<B>& frame, const Tensor& points, const VoxelOptions& options,
                              const Tensor& batch_offsets) {
  const size_t dimensions = options.voxel_size.size();
  if (dimensions < 1 || dimensions > 4 || options.range_min.size() != options.range_max.size() ||
      (!options.range_min.empty() && options.range_min.size() != dimensions)) {
    B::refuse("voxelize: voxel_size must have 1 to 4 entries, and range_min and range_max as many or none");
  }
  const B& backend = frame.backend();
  const int64_t rows = size_or_zero(points, 0), columns = size_or_zero(points, 1),
                batch = std::max<int64_t>(size_or_zero(batch_offsets, 0) - 1, 1);
  const int64_t most =
      options.max_voxels > 0 && options.max_voxels < rows ? std::min(rows, batch * options.max_voxels) : rows;
  RawVoxels<Tensor> out{new_sites(frame, most, dimensions, batch, options.spatial_shape), {}, {}, {}, {}};
  const int64_t capacity = out.sites.coordinates.size(0);
  out.features = backend.empty({capacity, columns}, options.feature_dtype);
  if (options.with_points) out.point_counts = backend.empty({capacity}, DType::int32);
  if (options.with_points && options.max_points > 0)
    out.points = backend.empty({capacity, options.max_points, columns}, B::dtype(points));
  if (options.with_point_voxels) out.point_voxels = backend.empty({rows}, DType::int32);

  const Argument raw[] = {B::describe("points", points),          B::describe("batch_offsets", batch_offsets),
                          B::describe("", out.sites.coordinates), B::describe("", out.sites.count),
                          B::describe("", out.features),          B::describe("", out.points),
                          B::describe("", out.point_counts),      B::describe("", out.point_voxels),
                          B::describe("", frame.report())};
  auto args = sized<tenon_sparse_voxelize_args>();
  args.points = raw[0], args.batch_offsets = raw[1], args.coordinates = raw[2], args.count = raw[3],
  args.features = raw[4];
  args.voxels = raw[5], args.point_counts = raw[6], args.point_voxels = raw[7], args.report = raw[8];
  std::copy(options.voxel_size.begin(), options.voxel_size.end(), args.voxel_size);
  std::copy(options.range_min.begin(), options.range_min.end(), args.range_min);
  std::copy(options.range_max.begin(), options.range_max.end(), args.range_max);
  args.max_points = options.max_points, args.max_voxels = options.max_voxels,
  args.reduction = static_cast<int32_t>(options.reduction);
  args.mode = options.max_points != 0 ? TENON_SPARSE_VOXELIZE_HARD : TENON_SPARSE_VOXELIZE_DYNAMIC;
  int64_t shape[4];
  B::call(tenon_sparse_voxelize_shape, &args, &shape[0]);
  if (options.spatial_shape.empty()) out.sites.spatial_shape = without_zeros(shape);
  backend.run(points, tenon_sparse_voxelize_workspace, tenon_sparse_voxelize, args);

  settle(frame, out.sites);
  for (Tensor* by_voxel : {&out.features, &out.points, &out.point_counts}) {
    if (frame.waits() && by_voxel->defined()) *by_voxel = backend.first_rows(*by_voxel, out.sites.coordinates.size(0));
  }
  return out;
}

}  // namespace detail
}  // namespace tenon::sparse
