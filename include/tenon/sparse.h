// Generated from the Rust sources by `make headers`. The conventions are in docs/c-abi.md.

#ifndef TENON_SPARSE_H
#define TENON_SPARSE_H

#include <tenon/common.h>

// The sum of the values that are there.
#define TENON_SPARSE_REDUCE_SUM 1

// Their mean; empty cells do not count.
#define TENON_SPARSE_REDUCE_MEAN 2

// A true maximum, and NaN if any value is. Like the others it is 0 where there are no values.
#define TENON_SPARSE_REDUCE_MAX 3

// Only for pooling through a map: the input that `winners` names. It is the gradient of an unpooling.
#define TENON_SPARSE_REDUCE_WINNER 4

// The frame never waits, so it can be captured: counts stay on the device, results have their capacity's rows, and
// faults go to its report. Make it inside the capture, so that each replay clears the report.
#define TENON_SPARSE_FRAME_NO_WAIT 1

// The features of the cell that holds the point.
#define TENON_SPARSE_INTERPOLATE_NEAREST 1

// Linear along each axis between the centres of cells, divided by the weights of those that are sites.
#define TENON_SPARSE_INTERPOLATE_LINEAR 2

// The output sites are the input sites. The window starts kernel / 2 taps before a site; stride and padding are ignored.
#define TENON_SPARSE_SUBMANIFOLD 1

// Through tap k, output o reads input `o * stride - padding + k * dilation`.
#define TENON_SPARSE_REGULAR 2

// Through tap k, input i feeds output `i * stride - padding + k * dilation`.
#define TENON_SPARSE_TRANSPOSED 3

// Transposed, back onto the sites from which a regular layer with the same window started.
#define TENON_SPARSE_INVERSE 4

// The map will serve one convolution, so it is not worth arranging for faster ones.
#define TENON_SPARSE_MAP_SINGLE_USE 1

// A key has 48 bits for its cell.
#define TENON_SPARSE_OCTREE_MAX_DEPTH 16

// A key has 15 bits for its sample.
#define TENON_SPARSE_OCTREE_MAX_BATCH 32768

// A level has a row for each non-empty node, rather than for each stored one.
#define TENON_SPARSE_OCTREE_NEMPTY 1

// A report is a contiguous int64 tensor of this size, in which calls record faults that only show in the
// data: a duplicated or out-of-range coordinate, or too small a capacity. The first fault wins. After one, every
// access stays in bounds but the outputs are unspecified. All zeros means no fault; the layout is private.
#define TENON_SPARSE_REPORT_SIZE 16

// The sites are known to be distinct and inside their grid, so a frame that waits does not check them.
#define TENON_SPARSE_SOUND 16

// The map of a deconvolution: the other way round.
#define TENON_SPARSE_OCTREE_TRANSPOSED 2

// The map that copies a depth's stored rows to its non-empty ones; transposed, back. Pool through it with a sum.
#define TENON_SPARSE_OCTREE_DEPAD 4

// spconv's rules: voxels are in the order of their first points, and keep their first `max_points` points.
#define TENON_SPARSE_VOXELIZE_HARD 1

// mmcv's rules: voxels are in the order of their coordinates, and keep all their points.
#define TENON_SPARSE_VOXELIZE_DYNAMIC 2

// One pass through a network. It sizes each list of sites that is made from its sets and trees. Wherever a call takes
// a frame, null is one that waits: results have exactly their own rows, and a fault is returned at once.
typedef struct tenon_sparse_frame tenon_sparse_frame;

// Sites that Tenon owns, with the maps that lead to them. A map is reused on the stream that built it, and one that a
// capture built only in that capture; elsewhere it is built again.
typedef struct tenon_sparse_site_set tenon_sparse_site_set;

// An octree. Its levels and maps are made at first use, and kept as a site set's are.
typedef struct tenon_sparse_tree tenon_sparse_tree;

// Which input row each output row reads through each tap. One map serves any number of layers, at once too.
//
// It is a host descriptor, which may be copied, over bytes that the caller owns. The bytes may be moved on their
// device, with `data` updated. Neither part is a storage format.
typedef struct tenon_sparse_map {
  // Memory on the sites' device, aligned to 4 bytes.
  void *data;
  // At least what `tenon_sparse_map_bytes` asks for.
  size_t bytes;
  // Private; written by `tenon_sparse_map_build`.
  uint64_t state[30];
} tenon_sparse_map;

// A convolution of any kind: the kind is the map's.
typedef struct tenon_sparse_conv_args {
  // `sizeof(tenon_sparse_conv_args)`.
  size_t struct_size;
  const struct tenon_sparse_map *map;
  // [input capacity, C], of a float type.
  const tenon_tensor *features;
  // [Co, the D kernel sizes, C / groups], of the features' type. That is spconv 2's order; strides express any other.
  const tenon_tensor *weight;
  // [output capacity, Co], of the features' type.
  const tenon_tensor *output;
  // The bias and the rest of the epilogue, or null.
  const tenon_epilogue *epilogue;
  // At least 1.
  int64_t groups;
} tenon_sparse_conv_args;

// The gradients of a convolution and its bias, with the same bits on every run. Each is optional and is overwritten.
// It has the shape and type of what it is the gradient of, and any strides.
typedef struct tenon_sparse_conv_backward_args {
  // `sizeof(tenon_sparse_conv_backward_args)`.
  size_t struct_size;
  // The forward call's arguments, with the same map. Its `output` and `epilogue` are ignored.
  const struct tenon_sparse_conv_args *forward;
  // [output capacity, Co], of the features' type: the gradient of the sum, before any scale or activation.
  const tenon_tensor *grad_output;
  const tenon_tensor *grad_features;
  // May be float32 beside a half type.
  const tenon_tensor *grad_weight;
  // [Co], of the features' type, or float32 beside a half type.
  const tenon_tensor *grad_bias;
} tenon_sparse_conv_backward_args;

// Reduces, for each output row, the input rows that the map gives it.
typedef struct tenon_sparse_pool_args {
  // `sizeof(tenon_sparse_pool_args)`.
  size_t struct_size;
  const struct tenon_sparse_map *map;
  // [input capacity, C], of a float type.
  const tenon_tensor *features;
  // [output capacity, C], of the features' type.
  const tenon_tensor *output;
  // Applied to the result, or null. A ReLU gives spconv's max pool.
  const tenon_epilogue *epilogue;
  // A `TENON_SPARSE_REDUCE_*` value.
  int32_t reduction;
  // Must be 0.
  int32_t reserved;
  // int32 [output capacity, C], a tap or -1. Optional for a maximum, which writes the first tap that gave it.
  const tenon_tensor *winners;
} tenon_sparse_pool_args;

// The gradient of pooling through a map.
typedef struct tenon_sparse_pool_backward_args {
  // `sizeof(tenon_sparse_pool_backward_args)`.
  size_t struct_size;
  // The forward call's arguments; its `epilogue` is ignored. A maximum's gradient goes to its `winners`, which
  // also makes this an unpooling. Without them it goes to every input that equals the maximum, and only then are
  // `features` and `output` read.
  const struct tenon_sparse_pool_args *forward;
  // [output capacity, C], of a float type.
  const tenon_tensor *grad_output;
  // Written: [input capacity, C], of the same type.
  const tenon_tensor *grad_features;
} tenon_sparse_pool_backward_args;

// The gradient of global pooling or of dynamic voxelisation, which both reduce N rows to M.
typedef struct tenon_sparse_reduce_backward_args {
  // `sizeof(tenon_sparse_reduce_backward_args)`.
  size_t struct_size;
  // int32 [N], the output of each row: the first column of the coordinates, or `point_voxels`. A row whose
  // entry is not from 0 to M - 1 gets zeros.
  const tenon_tensor *owners;
  // Optional: one int32, how many of the N rows count.
  const tenon_tensor *count;
  // For a maximum: the forward call's [N, C] and [M, C]. The gradient goes to the first row that equals it.
  const tenon_tensor *features;
  const tenon_tensor *output;
  // [M, C], of a float type.
  const tenon_tensor *grad_output;
  // Written: [N, C], of the same type.
  const tenon_tensor *grad_features;
  // A `TENON_SPARSE_REDUCE_*` value.
  int32_t reduction;
  // Must be 0.
  int32_t reserved;
} tenon_sparse_reduce_backward_args;

// The active sites of a sparse tensor in D = 1 to 4 dimensions. Features have one row for each row here.
typedef struct tenon_sparse_sites {
  // `sizeof(tenon_sparse_sites)`.
  size_t struct_size;
  // int32 [capacity, 1 + D]: the batch index, then the axes in the order of `spatial_shape`.
  const tenon_tensor *coordinates;
  // One int32 on the same device: how many rows are sites. Rows past it are never used, and outputs there are
  // zero. Null means all rows; a call that makes sites needs it, and writes it.
  const tenon_tensor *count;
  // At least 1.
  int64_t batch_size;
  // D sizes and then zeros. All zeros means an unbounded grid, where coordinates may be negative.
  int64_t spatial_shape[4];
  // About how many sites there will be; 0 means the capacity. It chooses tiles, and so changes the sizes of
  // workspaces and maps.
  int64_t expected_count;
} tenon_sparse_sites;

// Reduces the rows of each sample, which may be in any order.
typedef struct tenon_sparse_global_pool_args {
  // `sizeof(tenon_sparse_global_pool_args)`.
  size_t struct_size;
  const struct tenon_sparse_sites *sites;
  // [capacity, C], of a float type.
  const tenon_tensor *features;
  // [batch_size, C], of the features' type.
  const tenon_tensor *output;
  // Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
  const tenon_tensor *report;
  // A `TENON_SPARSE_REDUCE_*` value.
  int32_t reduction;
  // Must be 0.
  int32_t reserved;
} tenon_sparse_global_pool_args;

// A sparse tensor on a bounded grid, and its dense form.
typedef struct tenon_sparse_dense_args {
  // `sizeof(tenon_sparse_dense_args)`.
  size_t struct_size;
  const struct tenon_sparse_sites *sites;
  // [capacity, C], of a float type. `tenon_sparse_dense_sites` ignores it.
  const tenon_tensor *features;
  // [batch_size, C, the D sizes of `spatial_shape`], of the features' type.
  const tenon_tensor *dense;
  // Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
  const tenon_tensor *report;
} tenon_sparse_dense_args;

typedef struct tenon_sparse_frame_create_args {
  // `sizeof(tenon_sparse_frame_create_args)`.
  size_t struct_size;
  // With `TENON_SPARSE_FRAME_NO_WAIT`: where the report lives.
  tenon_device device;
  // Likewise: the expected count of each list, in the order in which they are made. A capacity is `margin` times that.
  const int64_t *counts;
  size_t list_count;
  double margin;
  // For calibration, in a frame that waits: is told each list's number and count. It must not throw or call Tenon.
  void (*observe)(void *context, size_t list, int64_t count);
  void *observe_context;
  // `TENON_SPARSE_FRAME_NO_WAIT`, or 0.
  uint64_t flags;
  // Written.
  struct tenon_sparse_frame **frame;
  // Optional, written: for `tenon_sparse_report_check` and the calls that take a report. Null if the frame waits.
  tenon_array **report;
} tenon_sparse_frame_create_args;

// Reads features back at points. A point with no site around it, or that is not finite, gets zeros.
typedef struct tenon_sparse_interpolate_args {
  // `sizeof(tenon_sparse_interpolate_args)`.
  size_t struct_size;
  const struct tenon_sparse_sites *sites;
  // [N, D or more], of a float type, with the axes in the order of the coordinates. Cell i holds the positions
  // `(point - origin) * scale` from i up to i + 1.
  const tenon_tensor *points;
  // int32 [N], each point's sample. Null means that all are in sample 0.
  const tenon_tensor *batch_indices;
  // [capacity, C], of a float type. The backward call writes its gradient here.
  const tenon_tensor *features;
  // [N, C], of the features' type. The backward call reads its gradient from here.
  const tenon_tensor *output;
  // Where faults in the sites are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
  const tenon_tensor *report;
  double origin;
  double scale;
  // A `TENON_SPARSE_INTERPOLATE_*` value.
  int32_t method;
  // Must be 0.
  int32_t reserved;
} tenon_sparse_interpolate_args;

// A layer's geometry. Only the first D entries of each array are read. Taps are numbered with the last axis fastest.
typedef struct tenon_sparse_window {
  // `sizeof(tenon_sparse_window)`.
  size_t struct_size;
  // At least 1; at most 8192 taps in all.
  int64_t kernel[4];
  // At least 1.
  int64_t stride[4];
  int64_t padding[4];
  // At least 1.
  int64_t dilation[4];
  // Added to a transposed layer's output shape.
  int64_t output_padding[4];
  // `TENON_SPARSE_SUBMANIFOLD` or one of its siblings.
  int32_t kind;
  // Must be 0.
  int32_t reserved;
} tenon_sparse_window;

// The output sites of a regular or transposed layer.
typedef struct tenon_sparse_find_sites_args {
  // `sizeof(tenon_sparse_find_sites_args)`.
  size_t struct_size;
  const struct tenon_sparse_sites *input;
  const struct tenon_sparse_window *window;
  // Its coordinates and count are written. Its grid is that from `tenon_sparse_output_shape`, or any other with
  // the input's batch size; sites outside a bounded grid are left out.
  const struct tenon_sparse_sites *output;
  // Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
  const tenon_tensor *report;
} tenon_sparse_find_sites_args;

// The kernel map between two lists of sites.
typedef struct tenon_sparse_map_args {
  // `sizeof(tenon_sparse_map_args)`.
  size_t struct_size;
  const struct tenon_sparse_sites *input;
  const struct tenon_sparse_window *window;
  // Null for a submanifold window. Otherwise any sites, usually those from `tenon_sparse_find_sites`.
  const struct tenon_sparse_sites *output;
  // With `data` and `bytes` set. The size queries ignore it.
  struct tenon_sparse_map *map;
  // Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
  const tenon_tensor *report;
  // `TENON_SPARSE_MAP_*` bits.
  uint64_t flags;
} tenon_sparse_map_args;

// A map's contents.
typedef struct tenon_sparse_neighbors_args {
  // `sizeof(tenon_sparse_neighbors_args)`.
  size_t struct_size;
  const struct tenon_sparse_map *map;
  // Written: int32 [output capacity, taps], the input row that each output reads through each tap, or -1.
  const tenon_tensor *neighbors;
} tenon_sparse_neighbors_args;

// Finds the occupied nodes of every depth. They are the same on every device, but the leaves' last bits may differ.
//
// Keys are ocnn's: bit j of x, y and z is bit 3j + 2, 3j + 1 and 3j, and the batch index starts at bit 48.
typedef struct tenon_sparse_octree_args {
  // `sizeof(tenon_sparse_octree_args)`.
  size_t struct_size;
  // [N, F], of a float type. The first three columns are (x, y, z), each from -1 to 1; +1 is in the last cell.
  const tenon_tensor *points;
  // int32 [N], each point's sample, in any order. Null means that all are in sample 0.
  const tenon_tensor *batch_indices;
  // Optional: one int32, how many of the points count.
  const tenon_tensor *point_count;
  // Written: int64 [depth + 1, capacity], each depth's occupied keys in ascending order, and then zeros.
  const tenon_tensor *occupied;
  // Written: int32 [depth + 1], how many there are.
  const tenon_tensor *counts;
  // Optional, written: [capacity, F] of any float type, the mean of each leaf's points. Its position is in cells,
  // from 0 to 2^depth.
  const tenon_tensor *leaves;
  // Optional, written: int32 [N], each point's leaf, or -1.
  const tenon_tensor *point_leaves;
  // Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
  const tenon_tensor *report;
  int64_t batch_size;
  int64_t depth;
} tenon_sparse_octree_args;

// The rows of one depth, in ocnn's order, as sites from which `tenon_sparse_map_build` makes any layer's map.
//
// Depths up to `full_depth` store every cell, and those above it count every cell as non-empty. A deeper one stores
// the eight children of each occupied parent. For the keys of an octree that ocnn built, pass them as `occupied`
// with `TENON_SPARSE_OCTREE_NEMPTY` and a `full_depth` of 0.
typedef struct tenon_sparse_octree_level_args {
  // `sizeof(tenon_sparse_octree_level_args)`.
  size_t struct_size;
  // int64 [any], the occupied keys of this depth in ascending order, and optionally one int32 that says how many count.
  const tenon_tensor *occupied;
  const tenon_tensor *occupied_count;
  // The same for the depth above. Needed only for the stored nodes past `full_depth`.
  const tenon_tensor *parents;
  const tenon_tensor *parent_count;
  // Its coordinates (batch, x, y, z) and its count are written. Its `spatial_shape` is 2^depth on three axes.
  const struct tenon_sparse_sites *sites;
  // Optional, written: int64 [capacity].
  const tenon_tensor *keys;
  // Optional, written: int32 [capacity], each row's rank among the non-empty, or -1.
  const tenon_tensor *children;
  // Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
  const tenon_tensor *report;
  int64_t depth;
  int64_t full_depth;
  // `TENON_SPARSE_OCTREE_NEMPTY`, or 0.
  uint64_t flags;
} tenon_sparse_octree_level_args;

typedef struct tenon_sparse_site_set_create_args {
  // `sizeof(tenon_sparse_site_set_create_args)`.
  size_t struct_size;
  const struct tenon_sparse_frame *frame;
  // They are copied, in the stream's order.
  const struct tenon_sparse_sites *sites;
  // Optional: a number that is filled in if it is 0. Sets made with one number count as the same sites.
  uint64_t *origin;
  // `TENON_SPARSE_SOUND`, or 0.
  uint64_t flags;
  // Written.
  struct tenon_sparse_site_set **set;
} tenon_sparse_site_set_create_args;

// Points to voxels in D = 1 to 4 dimensions, with the same result on every device.
//
// A point's cell is `floor((p - range_min) / voxel_size)`, in float32 unless the points are float64. Points outside
// the range, or whose position is not finite, are dropped. Positions are (x, y, z); coordinates are (batch, z, y, x).
typedef struct tenon_sparse_voxelize_args {
  // `sizeof(tenon_sparse_voxelize_args)`.
  size_t struct_size;
  // [N, F], of a float type. The first D columns are the position.
  const tenon_tensor *points;
  // int32 [batch_size + 1] on the same device, from 0 up: sample b is the rows from entry b up to entry b + 1, and
  // rows after the last are not read. Null means one sample of all rows.
  const tenon_tensor *batch_offsets;
  // Written: int32 [capacity, 1 + D].
  const tenon_tensor *coordinates;
  // Written: one int32, the number of voxels. Every output is zero past it.
  const tenon_tensor *count;
  // Optional, written: [capacity, F] of any float type, the `reduction` of each voxel's kept points.
  const tenon_tensor *features;
  // Optional, written, hard only: [capacity, max_points, F] of any float type, the kept points and then zeros.
  const tenon_tensor *voxels;
  // Optional, written: int32 [capacity], how many points each voxel keeps.
  const tenon_tensor *point_counts;
  // Optional, written: int32 [N], each point's voxel, even if that is full; or -1.
  const tenon_tensor *point_voxels;
  // Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
  const tenon_tensor *report;
  // Positive.
  double voxel_size[4];
  // The range is from `range_min` up to but not including `range_max`, and the grid covers it. If both are all zeros
  // there are no bounds: cells may be up to 2^30 from the origin, and a farther point is a fault.
  double range_min[4];
  double range_max[4];
  // Hard only; at least 1.
  int64_t max_points;
  // Hard only: once a sample has this many voxels, its further ones are skipped without a fault. 0 means no limit.
  int64_t max_voxels;
  // A `TENON_SPARSE_VOXELIZE_*` value.
  int32_t mode;
  // A `TENON_SPARSE_REDUCE_*` value, if there are `features`.
  int32_t reduction;
  // Unless all zeros, the grid's cells along (x, y, z), in the place of `range_max`: a point is kept if its cell is
  // one of them. This is spconv's rule.
  int64_t grid_size[4];
} tenon_sparse_voxelize_args;

typedef struct tenon_sparse_site_set_voxelize_args {
  // `sizeof(tenon_sparse_site_set_voxelize_args)`.
  size_t struct_size;
  const struct tenon_sparse_frame *frame;
  // The points and the rules. Its outputs and its report are ignored.
  const struct tenon_sparse_voxelize_args *settings;
  // From 1 to 4.
  int64_t dimensions;
  // Unless all zeros, replaces the grid's own (z, y, x) shape, as detectors do to make it one cell taller.
  int64_t spatial_shape[4];
  tenon_dtype feature_dtype;
  // Must be 0.
  int32_t reserved;
  // Written.
  struct tenon_sparse_site_set **set;
  // Optional, written: as in `tenon_sparse_voxelize_args`, with a row for each of the set's.
  tenon_array **features;
  tenon_array **voxels;
  tenon_array **point_counts;
  tenon_array **point_voxels;
} tenon_sparse_site_set_voxelize_args;

typedef struct tenon_sparse_site_set_from_dense_args {
  // `sizeof(tenon_sparse_site_set_from_dense_args)`.
  size_t struct_size;
  const struct tenon_sparse_frame *frame;
  // [batch_size, C, 1 to 4 sizes], of a float type.
  const tenon_tensor *dense;
  // Written.
  struct tenon_sparse_site_set **set;
} tenon_sparse_site_set_from_dense_args;

// A map that a set or a tree has built.
typedef struct tenon_sparse_held_map {
  struct tenon_sparse_map map;
  // The map's bytes, as uint8. The map is valid until you release this.
  tenon_array *memory;
  int64_t input_rows;
  int64_t output_rows;
} tenon_sparse_held_map;

typedef struct tenon_sparse_site_set_through_args {
  // `sizeof(tenon_sparse_site_set_through_args)`.
  size_t struct_size;
  const struct tenon_sparse_site_set *input;
  const struct tenon_sparse_window *window;
  // The sites to compute at, or null for those that the window makes. An inverse layer needs them. For a
  // submanifold layer they are a residual's, and must be the input's.
  const struct tenon_sparse_site_set *target;
  // `TENON_SPARSE_MAP_SINGLE_USE` if the map is not worth keeping, or 0.
  uint64_t flags;
  // Optional, written: the layer's output sites, and their four entries of `spatial_shape`.
  struct tenon_sparse_site_set **output;
  int64_t *spatial_shape;
  // Optional, written.
  struct tenon_sparse_held_map *map;
} tenon_sparse_site_set_through_args;

typedef struct tenon_sparse_site_set_view_args {
  // `sizeof(tenon_sparse_site_set_view_args)`.
  size_t struct_size;
  const struct tenon_sparse_site_set *set;
  // Each is optional and written, as in `tenon_sparse_sites`.
  tenon_array **coordinates;
  tenon_array **count;
  int64_t *batch_size;
  int64_t *spatial_shape;
  int64_t *expected_count;
} tenon_sparse_site_set_view_args;

typedef struct tenon_sparse_tree_build_args {
  // `sizeof(tenon_sparse_tree_build_args)`.
  size_t struct_size;
  const struct tenon_sparse_frame *frame;
  // As in `tenon_sparse_octree_args`.
  const tenon_tensor *points;
  const tenon_tensor *batch_indices;
  const tenon_tensor *point_count;
  int64_t depth;
  // Depths up to this one store every cell.
  int64_t full_depth;
  int64_t batch_size;
  // Written.
  struct tenon_sparse_tree **tree;
  // Optional, written: as in `tenon_sparse_octree_args`, the first in at least float32.
  tenon_array **leaves;
  tenon_array **point_leaves;
  // Optional, written: for each of the `depth + 1` depths, the rows of its occupied keys.
  int64_t *counts;
} tenon_sparse_tree_build_args;

typedef struct tenon_sparse_tree_from_keys_args {
  // `sizeof(tenon_sparse_tree_from_keys_args)`.
  size_t struct_size;
  const struct tenon_sparse_frame *frame;
  // `depth + 1` int64 tensors, which are copied: each depth's non-empty keys in ascending order. Null, for one or
  // for all, leaves that depth to `tenon_sparse_tree_set_rows`.
  const tenon_tensor *const *keys;
  tenon_device device;
  int64_t depth;
  int64_t full_depth;
  int64_t batch_size;
  // `TENON_SPARSE_SOUND`, or 0.
  uint64_t flags;
  // Written.
  struct tenon_sparse_tree **tree;
} tenon_sparse_tree_from_keys_args;

typedef struct tenon_sparse_tree_set_rows_args {
  // `sizeof(tenon_sparse_tree_set_rows_args)`.
  size_t struct_size;
  const struct tenon_sparse_tree *tree;
  // int64, the key of each row.
  const tenon_tensor *keys;
  int64_t depth;
  // `TENON_SPARSE_OCTREE_NEMPTY`, or 0.
  uint64_t flags;
} tenon_sparse_tree_set_rows_args;

typedef struct tenon_sparse_tree_level_args {
  // `sizeof(tenon_sparse_tree_level_args)`.
  size_t struct_size;
  const struct tenon_sparse_tree *tree;
  int64_t depth;
  // `TENON_SPARSE_OCTREE_NEMPTY`, or 0.
  uint64_t flags;
  // Each is optional and written: the rows as sites at (batch, x, y, z), and the rest as in
  // `tenon_sparse_octree_level_args`.
  struct tenon_sparse_site_set **set;
  tenon_array **keys;
  tenon_array **children;
  tenon_array **occupied;
} tenon_sparse_tree_level_args;

typedef struct tenon_sparse_tree_map_args {
  // `sizeof(tenon_sparse_tree_map_args)`.
  size_t struct_size;
  const struct tenon_sparse_tree *tree;
  // The finer of the two.
  int64_t depth;
  // The extents along x, y and z, from 1 to 3. 3 is the offsets -1 to 1, and 2 is 0 and 1.
  int64_t kernel[3];
  // 1 maps the depth to itself, and 2 to its non-empty parents.
  int64_t stride;
  // `TENON_SPARSE_OCTREE_NEMPTY`, `_TRANSPOSED` and `_DEPAD` bits. The last ignores the kernel and the stride.
  uint64_t flags;
  // Written.
  struct tenon_sparse_held_map *map;
} tenon_sparse_tree_map_args;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The workspace that `tenon_sparse_conv_backward` needs.
tenon_status tenon_sparse_conv_backward_workspace(const tenon_exec *exec,
                                                  const struct tenon_sparse_conv_backward_args *args,
                                                  size_t *bytes,
                                                  tenon_error *error);

// Computes the gradients that are not null.
tenon_status tenon_sparse_conv_backward(const tenon_exec *exec,
                                        const struct tenon_sparse_conv_backward_args *args,
                                        tenon_error *error);

// The workspace that `tenon_sparse_pool_backward` needs.
tenon_status tenon_sparse_pool_backward_workspace(const tenon_exec *exec,
                                                  const struct tenon_sparse_pool_backward_args *args,
                                                  size_t *bytes,
                                                  tenon_error *error);

// Computes `args->grad_features`.
tenon_status tenon_sparse_pool_backward(const tenon_exec *exec,
                                        const struct tenon_sparse_pool_backward_args *args,
                                        tenon_error *error);

// The workspace that `tenon_sparse_reduce_backward` needs.
tenon_status tenon_sparse_reduce_backward_workspace(const tenon_exec *exec,
                                                    const struct tenon_sparse_reduce_backward_args *args,
                                                    size_t *bytes,
                                                    tenon_error *error);

// Computes `args->grad_features`.
tenon_status tenon_sparse_reduce_backward(const tenon_exec *exec,
                                          const struct tenon_sparse_reduce_backward_args *args,
                                          tenon_error *error);

// The workspace that `tenon_sparse_conv_forward` needs.
tenon_status tenon_sparse_conv_forward_workspace(const tenon_exec *exec,
                                                 const struct tenon_sparse_conv_args *args,
                                                 size_t *bytes,
                                                 tenon_error *error);

// Computes `args->output`.
tenon_status tenon_sparse_conv_forward(const tenon_exec *exec,
                                       const struct tenon_sparse_conv_args *args,
                                       tenon_error *error);

// The workspace that `tenon_sparse_pool_forward` needs.
tenon_status tenon_sparse_pool_forward_workspace(const tenon_exec *exec,
                                                 const struct tenon_sparse_pool_args *args,
                                                 size_t *bytes,
                                                 tenon_error *error);

// Computes `args->output`.
tenon_status tenon_sparse_pool_forward(const tenon_exec *exec,
                                       const struct tenon_sparse_pool_args *args,
                                       tenon_error *error);

// The workspace that `tenon_sparse_global_pool_forward` needs.
tenon_status tenon_sparse_global_pool_forward_workspace(const tenon_exec *exec,
                                                        const struct tenon_sparse_global_pool_args *args,
                                                        size_t *bytes,
                                                        tenon_error *error);

// Computes `args->output`.
tenon_status tenon_sparse_global_pool_forward(const tenon_exec *exec,
                                              const struct tenon_sparse_global_pool_args *args,
                                              tenon_error *error);

// The workspace that `tenon_sparse_to_dense` needs.
tenon_status tenon_sparse_to_dense_workspace(const tenon_exec *exec,
                                             const struct tenon_sparse_dense_args *args,
                                             size_t *bytes,
                                             tenon_error *error);

// Writes `dense`: the features at the sites, and zeros elsewhere. It and `tenon_sparse_from_dense` are each other's
// gradients. With an allocator and no report, rows at one site are summed.
tenon_status tenon_sparse_to_dense(const tenon_exec *exec,
                                   const struct tenon_sparse_dense_args *args,
                                   tenon_error *error);

// The workspace that `tenon_sparse_from_dense` needs.
tenon_status tenon_sparse_from_dense_workspace(const tenon_exec *exec,
                                               const struct tenon_sparse_dense_args *args,
                                               size_t *bytes,
                                               tenon_error *error);

// Writes `features`: the values of `dense` at the sites.
tenon_status tenon_sparse_from_dense(const tenon_exec *exec,
                                     const struct tenon_sparse_dense_args *args,
                                     tenon_error *error);

// The workspace that `tenon_sparse_dense_sites` needs.
tenon_status tenon_sparse_dense_sites_workspace(const tenon_exec *exec,
                                                const struct tenon_sparse_dense_args *args,
                                                size_t *bytes,
                                                tenon_error *error);

// Writes `sites`: the cells of `dense` where some channel is not zero, in row-major order.
tenon_status tenon_sparse_dense_sites(const tenon_exec *exec,
                                      const struct tenon_sparse_dense_args *args,
                                      tenon_error *error);

// Makes a frame.
tenon_status tenon_sparse_frame_create(const tenon_exec *exec,
                                       const struct tenon_sparse_frame_create_args *args,
                                       tenon_error *error);

// Its sets and trees go on working. Null is ignored.
void tenon_sparse_frame_destroy(struct tenon_sparse_frame *frame);

// The workspace that `tenon_sparse_interpolate_forward` needs.
tenon_status tenon_sparse_interpolate_forward_workspace(const tenon_exec *exec,
                                                        const struct tenon_sparse_interpolate_args *args,
                                                        size_t *bytes,
                                                        tenon_error *error);

// Computes `args->output`.
tenon_status tenon_sparse_interpolate_forward(const tenon_exec *exec,
                                              const struct tenon_sparse_interpolate_args *args,
                                              tenon_error *error);

// The workspace that `tenon_sparse_interpolate_backward` needs.
tenon_status tenon_sparse_interpolate_backward_workspace(const tenon_exec *exec,
                                                         const struct tenon_sparse_interpolate_args *args,
                                                         size_t *bytes,
                                                         tenon_error *error);

// Computes the gradient of the features, with the same bits on every run.
tenon_status tenon_sparse_interpolate_backward(const tenon_exec *exec,
                                               const struct tenon_sparse_interpolate_args *args,
                                               tenon_error *error);

// The library's version, such as "0.1.0". The string is static.
const char *tenon_sparse_version(void);

// The version, the CUDA release and the GPU architectures of this build. The string is static.
const char *tenon_sparse_build_info(void);

// Loads every kernel on `device` now rather than at its first use. Optional; it may wait for the GPU.
tenon_status tenon_sparse_prepare(const tenon_exec *exec, tenon_device device, tenon_error *error);

// Checks this library's operators on `device` against known answers. Unlike other calls, it allocates and waits.
tenon_status tenon_sparse_self_test(const tenon_exec *exec, tenon_device device, tenon_error *error);

// Writes the four entries of a layer's output `spatial_shape`, by spconv's rules, and the most output sites that
// `input`'s capacity can give. Data pointers are ignored.
tenon_status tenon_sparse_output_shape(const struct tenon_sparse_sites *input,
                                       const struct tenon_sparse_window *window,
                                       int64_t *spatial_shape,
                                       int64_t *max_count,
                                       tenon_error *error);

// The workspace that `tenon_sparse_find_sites` needs.
tenon_status tenon_sparse_find_sites_workspace(const tenon_exec *exec,
                                               const struct tenon_sparse_find_sites_args *args,
                                               size_t *bytes,
                                               tenon_error *error);

// Lists every site that some input reaches, in the order first reached: by input row, then by tap.
tenon_status tenon_sparse_find_sites(const tenon_exec *exec,
                                     const struct tenon_sparse_find_sites_args *args,
                                     tenon_error *error);

// Writes how many bytes the map needs.
tenon_status tenon_sparse_map_bytes(const struct tenon_sparse_map_args *args, size_t *bytes, tenon_error *error);

// The workspace that `tenon_sparse_map_build` needs.
tenon_status tenon_sparse_map_build_workspace(const tenon_exec *exec,
                                              const struct tenon_sparse_map_args *args,
                                              size_t *bytes,
                                              tenon_error *error);

// Fills the map's bytes and its descriptor, and checks both lists of sites. The map does not need them afterwards.
tenon_status tenon_sparse_map_build(const tenon_exec *exec,
                                    const struct tenon_sparse_map_args *args,
                                    tenon_error *error);

// The workspace that `tenon_sparse_neighbors` needs.
tenon_status tenon_sparse_neighbors_workspace(const tenon_exec *exec,
                                              const struct tenon_sparse_neighbors_args *args,
                                              size_t *bytes,
                                              tenon_error *error);

// Writes `args->neighbors`.
tenon_status tenon_sparse_neighbors(const tenon_exec *exec,
                                    const struct tenon_sparse_neighbors_args *args,
                                    tenon_error *error);

// The workspace that `tenon_sparse_octree_build` needs.
tenon_status tenon_sparse_octree_build_workspace(const tenon_exec *exec,
                                                 const struct tenon_sparse_octree_args *args,
                                                 size_t *bytes,
                                                 tenon_error *error);

// Writes the occupied nodes and the leaves.
tenon_status tenon_sparse_octree_build(const tenon_exec *exec,
                                       const struct tenon_sparse_octree_args *args,
                                       tenon_error *error);

// The workspace that `tenon_sparse_octree_level` needs.
tenon_status tenon_sparse_octree_level_workspace(const tenon_exec *exec,
                                                 const struct tenon_sparse_octree_level_args *args,
                                                 size_t *bytes,
                                                 tenon_error *error);

// Writes the level.
tenon_status tenon_sparse_octree_level(const tenon_exec *exec,
                                       const struct tenon_sparse_octree_level_args *args,
                                       tenon_error *error);

// Zeroes a report, in stream order.
tenon_status tenon_sparse_report_clear(const tenon_exec *exec, const tenon_tensor *report, tenon_error *error);

// Waits for the stream, and returns the report's fault as a status and a message. It does not clear the report.
tenon_status tenon_sparse_report_check(const tenon_exec *exec, const tenon_tensor *report, tenon_error *error);

// Makes a set from your sites as they are now.
tenon_status tenon_sparse_site_set_create(const tenon_exec *exec,
                                          const struct tenon_sparse_site_set_create_args *args,
                                          tenon_error *error);

// Makes a set of the voxels of some points.
tenon_status tenon_sparse_site_set_voxelize(const tenon_exec *exec,
                                            const struct tenon_sparse_site_set_voxelize_args *args,
                                            tenon_error *error);

// Makes a set of the cells of `dense` where some channel is not zero, in row-major order.
tenon_status tenon_sparse_site_set_from_dense(const tenon_exec *exec,
                                              const struct tenon_sparse_site_set_from_dense_args *args,
                                              tenon_error *error);

// Finds a layer's output sites and its map, which `tenon_sparse_conv_forward` and its siblings take. In a frame that
// waits, rows may share a site: those calls then sum them, give each the site's output, and need an allocator.
tenon_status tenon_sparse_site_set_through(const tenon_exec *exec,
                                           const struct tenon_sparse_site_set_through_args *args,
                                           tenon_error *error);

// Describes a set's sites, without a copy.
tenon_status tenon_sparse_site_set_view(const tenon_exec *exec,
                                        const struct tenon_sparse_site_set_view_args *args,
                                        tenon_error *error);

// Sets that were made from it, and arrays and maps that came from it, stay valid. Null is ignored.
void tenon_sparse_site_set_destroy(struct tenon_sparse_site_set *set);

// Makes the tree of some points.
tenon_status tenon_sparse_tree_build(const tenon_exec *exec,
                                     const struct tenon_sparse_tree_build_args *args,
                                     tenon_error *error);

// Makes a tree that was built elsewhere.
tenon_status tenon_sparse_tree_from_keys(const tenon_exec *exec,
                                         const struct tenon_sparse_tree_from_keys_args *args,
                                         tenon_error *error);

// Replaces the rows of one level, for a tree that grows elsewhere.
tenon_status tenon_sparse_tree_set_rows(const tenon_exec *exec,
                                        const struct tenon_sparse_tree_set_rows_args *args,
                                        tenon_error *error);

// Describes one level, without a copy.
tenon_status tenon_sparse_tree_level(const tenon_exec *exec,
                                     const struct tenon_sparse_tree_level_args *args,
                                     tenon_error *error);

// Finds a layer's map.
tenon_status tenon_sparse_tree_map(const tenon_exec *exec,
                                   const struct tenon_sparse_tree_map_args *args,
                                   tenon_error *error);

// Sets, arrays and maps that came from it stay valid. Null is ignored.
void tenon_sparse_tree_destroy(struct tenon_sparse_tree *tree);

// Writes the four entries of the grid's `spatial_shape`, (z, y, x) and then zeros. Data pointers are ignored.
tenon_status tenon_sparse_voxelize_shape(const struct tenon_sparse_voxelize_args *args,
                                         int64_t *spatial_shape,
                                         tenon_error *error);

// The workspace that `tenon_sparse_voxelize` needs.
tenon_status tenon_sparse_voxelize_workspace(const tenon_exec *exec,
                                             const struct tenon_sparse_voxelize_args *args,
                                             size_t *bytes,
                                             tenon_error *error);

// Writes the voxels.
tenon_status tenon_sparse_voxelize(const tenon_exec *exec,
                                   const struct tenon_sparse_voxelize_args *args,
                                   tenon_error *error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENON_SPARSE_H */
