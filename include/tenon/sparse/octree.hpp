// Octrees with ocnn's conventions, and their layers. Features are [rows, C] at one depth: with `nempty` there is a row
// for each non-empty node, and otherwise for each stored one.
#pragma once

#include <map>
#include <tenon/sparse/layers.hpp>
#include <tenon/sparse/octree_calls.hpp>

namespace tenon::sparse {

// Copies share one tree and its maps, which are made at first use. It is for one thread at a time.
template <class B>
class BasicOctree {
 public:
  using Tensor = typename B::Tensor;

  // See tenon_sparse_octree_args.
  BasicOctree(BasicFrame<B> frame, const Tensor& points, const OctreeOptions& options, const Tensor& batch_indices = {},
              const Tensor& point_count = {})
      : BasicOctree(std::move(frame), options) {
    const BasicFrame<B>& own = state_->frame;
    const auto raw = detail::find_nodes(own, points, batch_indices, point_count, options,
                                        own.next_room(detail::size_or_zero(points, 0)).first);
    const std::vector<double> counts = own.waits() ? own.backend().download(raw.counts) : std::vector<double>();
    const int64_t capacity = raw.occupied.size(1),
                  leaves = own.waits() ? static_cast<int64_t>(counts.back()) : capacity;
    own.saw(leaves);
    for (int64_t depth = 0; depth <= options.depth; ++depth) {
      // No depth has more nodes than the leaves, so their capacity serves all.
      const int64_t cells = depth < 11 ? std::min(capacity, options.batch_size << 3 * depth) : capacity;
      const int64_t rows = own.waits() ? static_cast<int64_t>(counts[static_cast<size_t>(depth)]) : cells;
      state_->occupied.push_back({raw.occupied.narrow(0, depth, 1).view({capacity}).narrow(0, 0, rows),
                                  own.waits() ? Tensor() : raw.counts.narrow(0, depth, 1)});
    }
    state_->leaves = raw.leaves.narrow(0, 0, leaves), state_->point_leaves = raw.point_leaves;
  }

  // From the non-empty int64 keys of each depth from 0 on, in ascending order, as in an octree that ocnn built.
  static BasicOctree from_keys(BasicFrame<B> frame, const std::vector<Tensor>& keys, int64_t full_depth,
                               int64_t batch_size) {
    BasicOctree tree(std::move(frame), {static_cast<int64_t>(keys.size()) - 1, full_depth, batch_size});
    for (const Tensor& of_depth : keys) tree.state_->occupied.push_back({of_depth, Tensor()});
    tree.state_->trusted = false;
    return tree;
  }

  const OctreeOptions& options() const { return state_->options; }
  const BasicFrame<B>& frame() const { return state_->frame; }
  // [leaves, F] in at least float32: the mean of each leaf's points, with the position in cells.
  const Tensor& leaves() const { return state_->leaves; }
  // int32 [N].
  const Tensor& point_leaves() const { return state_->point_leaves; }
  const Tensor& keys(int64_t depth, bool nempty) const { return level(depth, nempty).keys; }
  // int32: each stored node's rank among the non-empty, or -1.
  const Tensor& children(int64_t depth) const { return level(depth, false).children; }
  // The same features for the voxel layers, at (batch, x, y, z).
  BasicSparseTensor<B> sparse(const Tensor& features, int64_t depth, bool nempty) const {
    return {features, level(depth, nempty).sites};
  }

  // int32 [rows, taps], with -1 for none. At stride 2 the rows are the non-empty parents.
  Tensor neighbors(int64_t depth, bool nempty, const std::string& kernel = "333", int64_t stride = 1) const {
    const Shape sizes = window(kernel, stride).kernel;
    return detail::neighbors_in(frame().backend(), map(depth, nempty, kernel, stride), sizes[0] * sizes[1] * sizes[2]);
  }

  // From the non-empty rows to the stored ones, with zeros for the empty; and back.
  Tensor pad(const Tensor& features, int64_t depth) const { return copy(features, depth, true); }
  Tensor depad(const Tensor& features, int64_t depth) const { return copy(features, depth, false); }

  Tensor average_pool(const Tensor& features, int64_t depth, bool nempty, const std::string& kernel = "222",
                      int64_t stride = 2) const {
    return B::pool(frame().backend(), map(depth, nempty, kernel, stride), features, Reduction::mean, Activation::none);
  }

  // To depth - 1: the result, and for each non-empty parent the child that won.
  std::pair<Tensor, Tensor> max_pool(const Tensor& features, int64_t depth, bool nempty) const {
    const auto pooled = B::pool_with_winners(frame().backend(), map(depth, nempty, "222", 2), features);
    return {nempty ? pooled.first : pad(pooled.first, depth - 1), pooled.second};
  }

  // To depth + 1.
  Tensor max_unpool(const Tensor& features, const Tensor& winners, int64_t depth, bool nempty) const {
    return B::unpool(frame().backend(), map(depth + 1, nempty, "222", 2), nempty ? features : depad(features, depth),
                     winners);
  }

  // [batch_size, C]: each sample's mean.
  Tensor global_pool(const Tensor& features, int64_t depth, bool nempty) const {
    return tenon::sparse::global_pool(sparse(features, depth, nempty), Reduction::mean);
  }

  // [N, C] at points whose coordinates are from -1 to 1.
  Tensor at_points(const Tensor& features, int64_t depth, bool nempty, const Tensor& points, Interpolation method,
                   const Tensor& batch_indices = {}) const {
    return interpolate(sparse(features, depth, nempty), points, {method, -1, std::ldexp(0.5, static_cast<int>(depth))},
                       batch_indices);
  }

 private:
  template <class>
  friend class BasicOctreeConv;
  using Map = detail::KernelMap<Tensor>;

  // The map from `depth` to itself, or at stride 2 to its non-empty parents; `transposed` reverses that.
  Map map(int64_t depth, bool nempty, const std::string& kernel, int64_t stride, bool transposed = false) const {
    Window geometry = window(kernel, stride);
    const auto &fine = level(depth, nempty).sites, &coarse = stride == 1 ? fine : level(depth - 1, true).sites;
    if (transposed) geometry.kind = Kind::transposed;
    return transposed ? fine->map_from(coarse, geometry) : coarse->map_from(fine, geometry);
  }

  // `kernel` lists the extents along x, y and z. 3 is the offsets -1 to 1, and 2 is 0 and 1.
  static Window window(const std::string& kernel, int64_t stride) {
    if (kernel.size() != 3 || kernel.find_first_not_of("123") != std::string::npos)
      B::refuse("the kernel is '" + kernel + "'; it must be three extents from 1 to 3, such as '333'");
    if (stride != 1 && stride != 2) B::refuse("the stride is " + std::to_string(stride) + "; it must be 1 or 2");
    Window geometry = Window::regular({}, {stride}, {});
    for (const char extent : kernel) geometry.kernel.push_back(extent - '0'), geometry.padding.push_back(extent == '3');
    if (stride == 1 && kernel.find('2') == std::string::npos) geometry.kind = Kind::submanifold;
    return geometry;
  }

  struct Level {
    std::shared_ptr<detail::Level<B>> sites;
    Tensor keys, children;
  };
  struct State {
    BasicFrame<B> frame;
    OctreeOptions options;
    bool trusted = true;
    std::vector<detail::Occupied<Tensor>> occupied{};
    Tensor leaves{}, point_leaves{};
    std::map<std::pair<int64_t, bool>, Level> levels{};
  };

  BasicOctree(BasicFrame<B> frame, const OctreeOptions& options)
      : state_(std::make_shared<State>(State{std::move(frame), options})) {
    if (options.full_depth < 0 || options.full_depth > std::max<int64_t>(options.depth, 2))
      B::refuse("full_depth is " + std::to_string(options.full_depth) + "; it must be from 0 to the depth");
  }

  const Level& level(int64_t depth, bool nempty) const {
    if (depth < 0 || depth > options().depth)
      B::refuse("depth is " + std::to_string(depth) + "; this octree has depths 0 to " +
                std::to_string(options().depth));
    auto found = state_->levels.find({depth, nempty});
    if (found != state_->levels.end()) return found->second;
    const auto occupied = [&](int64_t of) { return state_->occupied[static_cast<size_t>(std::max<int64_t>(of, 0))]; };
    const auto raw = detail::find_level(frame(), occupied(depth), occupied(depth - 1),
                                        {depth, options().full_depth, options().batch_size}, nempty);
    return state_->levels
        .emplace(std::pair(depth, nempty),
                 Level{detail::Level<B>::make(frame(), raw.sites, state_->trusted), raw.keys, raw.children})
        .first->second;
  }

  Tensor copy(const Tensor& features, int64_t depth, bool from_nempty) const {
    const Map& same_cells =
        level(depth, !from_nempty).sites->map_from(level(depth, from_nempty).sites, Window::regular({1, 1, 1}, {1}));
    return B::pool(frame().backend(), same_cells, features, Reduction::sum, Activation::none);
  }

  std::shared_ptr<State> state_;
};

// ocnn's OctreeConv, OctreeDWConv and OctreeDeconv. At stride 2 a convolution goes to depth - 1, and a deconvolution to
// depth + 1.
template <class B>
class BasicOctreeConv {
 public:
  using Tensor = typename B::Tensor;

  // Set its bias, activation and batch norm here.
  BasicConv<B> conv;

  // `weights` is [taps, C / groups, Co]. A depthwise layer's is [taps, 1, C], with C groups.
  BasicOctreeConv(const std::string& kernel, int64_t stride, bool nempty, const Tensor& weights, int64_t groups = 1)
      : conv(BasicOctree<B>::window(kernel, stride), weights, WeightLayout::ocnn, groups),
        kernel_(kernel),
        stride_(stride),
        nempty_(nempty) {}

  // `weights` is [taps, Co, C].
  static BasicOctreeConv deconvolution(const std::string& kernel, int64_t stride, bool nempty, const Tensor& weights) {
    BasicOctreeConv layer(kernel, stride, nempty, weights);
    layer.conv.layout = WeightLayout::ocnn_transposed, layer.transposed_ = true;
    return layer;
  }

  // `residual` is added before the activation. At stride 2 without `nempty` a convolution's has the non-empty rows.
  Tensor operator()(const Tensor& features, const BasicOctree<B>& octree, int64_t depth,
                    const Tensor& residual = {}) const {
    const bool has_empty_parents = stride_ == 2 && !nempty_;
    // Empty parents get zeros after the epilogue, where ocnn's batch norm would shift them.
    if (has_empty_parents && !transposed_ && conv.epilogue.scale.defined())
      B::refuse(
          "at stride 2 without nempty, a batch norm cannot be folded; give it to a depthwise '111' layer of ones");
    const auto map = octree.map(transposed_ ? depth + stride_ - 1 : depth, nempty_, kernel_, stride_, transposed_);
    BasicEpilogue<Tensor> epilogue = conv.epilogue;
    epilogue.residual = residual;
    const Tensor result =
        conv.convolve(octree.frame().backend(), map,
                      transposed_ && has_empty_parents ? octree.depad(features, depth) : features, epilogue);
    return !transposed_ && has_empty_parents ? octree.pad(result, depth - 1) : result;
  }

 private:
  std::string kernel_;
  int64_t stride_;
  bool nempty_, transposed_ = false;
};

}  // namespace tenon::sparse
