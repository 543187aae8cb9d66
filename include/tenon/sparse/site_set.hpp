// The library's site sets, on a backend's tensors.
#pragma once

#include <optional>
#include <tenon/sparse/calls.hpp>

namespace tenon::sparse::detail {

using tenon::detail::held;
using SetHandle = std::shared_ptr<tenon_sparse_site_set>;

inline SetHandle held(tenon_sparse_site_set* set) { return {set, tenon_sparse_site_set_destroy}; }

template <class B>
KernelMap<typename B::Tensor> held(const B& backend, const tenon_sparse_held_map& map) {
  return {backend.adopt(held(map.memory)), map.map, map.input_rows, map.output_rows};
}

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

// The sites of a sparse tensor: a set of the library's, or the caller's own tensors, which each layer reads anew.
template <class B>
class SiteSet {
 public:
  using Shared = std::shared_ptr<SiteSet>;

  SiteSet(BasicFrame<B> of, Sites<B> given, uint64_t flags = 0)
      : frame(std::move(of)),
        sites_(std::move(given)),
        flags_(flags),
        dimensions_(static_cast<size_t>(std::max<int64_t>(size_or_zero(sites_->coordinates, 1) - 1, 0))) {}
  SiteSet(BasicFrame<B> of, SetHandle handle, size_t dimensions)
      : frame(std::move(of)), handle_(std::move(handle)), dimensions_(dimensions) {}

  const BasicFrame<B> frame;

  const Sites<B>& sites() {
    if (sites_) return *sites_;
    tenon_array *coordinates = nullptr, *count = nullptr;
    int64_t batch_size, shape[4], expected;
    frame.backend().run(tenon_sparse_site_set_view,
                        tenon_sparse_site_set_view_args{sizeof(tenon_sparse_site_set_view_args), handle_.get(),
                                                        &coordinates, &count, &batch_size, shape, &expected});
    const auto arrays = std::pair(held(coordinates), held(count));
    return sites_.emplace(frame.backend().adopt(arrays.first), batch_size, Shape(shape, std::find(shape, shape + 4, 0)),
                          frame.backend().adopt(arrays.second), expected);
  }

  // The output sites of a layer, which are `target`'s if there is one, and its map if that is wanted.
  Shared through(const Window& window, SiteSet* target, KernelMap<typename B::Tensor>* map) {
    const SetHandle input = handle(), onto = target == this ? input : target ? target->handle() : nullptr;
    const tenon_sparse_window raw_window = raw_window_of<B>(window, dimensions_);
    tenon_sparse_site_set* output = nullptr;
    tenon_sparse_held_map found;
    auto args = sized<tenon_sparse_site_set_through_args>();
    args.input = input.get(), args.window = &raw_window, args.target = onto.get(), args.output = &output;
    args.map = map ? &found : nullptr;
    frame.backend().run(tenon_sparse_site_set_through, args);
    SetHandle result = held(output);
    if (map) *map = held(frame.backend(), found);
    return std::make_shared<SiteSet>(frame, std::move(result), dimensions_);
  }

 private:
  SetHandle handle() {
    if (handle_) return handle_;
    const SitesArgument<B> raw(*sites_);
    tenon_sparse_site_set* copy = nullptr;
    frame.backend().run(sites_->coordinates, tenon_sparse_site_set_create,
                        tenon_sparse_site_set_create_args{sizeof(tenon_sparse_site_set_create_args), frame.handle(),
                                                          raw, &origin_, flags_, &copy});
    return held(copy);
  }

  SetHandle handle_;
  std::optional<Sites<B>> sites_;
  uint64_t origin_ = 0, flags_ = 0;
  size_t dimensions_;
};

template <class B, class Tensor = typename B::Tensor>
typename SiteSet<B>::Shared dense_sites(const BasicFrame<B>& frame, const Tensor& dense) {
  const Argument raw_dense = B::describe("dense", dense);
  tenon_sparse_site_set* set = nullptr;
  auto args = sized<tenon_sparse_site_set_from_dense_args>();
  args.frame = frame.handle(), args.dense = raw_dense, args.set = &set;
  frame.backend().run(dense, tenon_sparse_site_set_from_dense, args);
  return std::make_shared<SiteSet<B>>(frame, held(set), static_cast<size_t>(dense.dim() - 2));
}

template <class B>
struct RawVoxels {
  typename SiteSet<B>::Shared sites;
  typename B::Tensor features, points, point_counts, point_voxels;
};

template <class B, class Tensor = typename B::Tensor>
RawVoxels<B> make_voxels(const BasicFrame<B>& frame, const Tensor& points, const VoxelOptions& options,
                         const Tensor& batch_offsets) {
  const size_t dimensions = options.voxel_size.size();
  const auto fill = [dimensions](const auto& values, auto& target) {
    if (dimensions > 4 || (!values.empty() && values.size() != dimensions))
      B::refuse("voxelize: voxel_size must have 1 to 4 entries, and the range and the shapes as many or none");
    std::copy(values.begin(), values.end(), target);
  };
  if (options.range_min.size() != options.range_max.size()) B::refuse("voxelize: range_min and range_max go together");
  const Argument raw_points = B::describe("points", points), raw_offsets = B::describe("batch_offsets", batch_offsets);
  auto settings = sized<tenon_sparse_voxelize_args>();
  settings.points = raw_points, settings.batch_offsets = raw_offsets;
  fill(options.voxel_size, settings.voxel_size), fill(options.grid_size, settings.grid_size);
  fill(options.range_min, settings.range_min), fill(options.range_max, settings.range_max);
  settings.max_points = options.max_points, settings.max_voxels = options.max_voxels;
  settings.reduction = static_cast<int32_t>(options.reduction);
  settings.mode = options.max_points != 0 ? TENON_SPARSE_VOXELIZE_HARD : TENON_SPARSE_VOXELIZE_DYNAMIC;

  tenon_sparse_site_set* set = nullptr;
  tenon_array* made[4] = {};
  auto args = sized<tenon_sparse_site_set_voxelize_args>();
  args.frame = frame.handle(), args.settings = &settings, args.dimensions = static_cast<int64_t>(dimensions);
  fill(options.spatial_shape, args.spatial_shape);
  args.feature_dtype = to_c(options.feature_dtype), args.set = &set, args.features = &made[0];
  if (options.with_points && options.max_points > 0) args.voxels = &made[1];
  if (options.with_points) args.point_counts = &made[2];
  if (options.with_point_voxels) args.point_voxels = &made[3];
  const B& backend = frame.backend();
  backend.run(points, tenon_sparse_site_set_voxelize, args);
  const std::shared_ptr<tenon_array> arrays[] = {held(made[0]), held(made[1]), held(made[2]), held(made[3])};
  return {std::make_shared<SiteSet<B>>(frame, held(set), dimensions), backend.adopt(arrays[0]),
          backend.adopt(arrays[1]), backend.adopt(arrays[2]), backend.adopt(arrays[3])};
}

}  // namespace tenon::sparse::detail
