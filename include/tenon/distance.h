// Generated from the Rust sources by `make headers`. The conventions are in docs/c-abi.md.

#ifndef TENON_DISTANCE_H
#define TENON_DISTANCE_H

#include <tenon/common.h>

// Remove the points outside the box instead.
#define TENON_DISTANCE_INDEX_OUTSIDE 1

// Remove only from the cloud that the call names.
#define TENON_DISTANCE_INDEX_ONE_CLOUD 2

// Keep only the neighbours within the radius.
#define TENON_DISTANCE_INDEX_RADIUS 4

// `(sum of |t|^p)^(1/p)` over the difference t of two rows. p = 0 counts its non-zeros; infinity takes its largest.
#define TENON_DISTANCE_MINKOWSKI 1

// The sum of the squared differences.
#define TENON_DISTANCE_SQUARED_EUCLIDEAN 2

// One minus the cosine of the angle; 1 for a zero row.
#define TENON_DISTANCE_COSINE 3

// The number of differing bits of uint8 rows. Distances are float32.
#define TENON_DISTANCE_HAMMING 4

// A GPU finds this many neighbours in one pass over all pairs. A larger k takes several.
#define TENON_DISTANCE_MAX_K 128

// A match must also be the best in the other direction.
#define TENON_DISTANCE_MATCH_MUTUAL 1

// A match's distance must be at most `max_distance`.
#define TENON_DISTANCE_MATCH_MAX_DISTANCE 2

// Exact Euclidean searches among a cloud of points, or a batch of clouds. It keeps its own copy of them. The
// n-th row that a cloud was ever given has the index n. A point that is not finite is nobody's neighbour, and has none.
//
// Any number of threads may query it at once, and a change waits for them.
//
// It lives on its points' device. On a GPU its memory is from the allocator of the call that last changed it, and every
// call waits for its stream, except `_knn` and `_points` on the stream of that change. Those two, `_create` and `_add`
// can be captured. An index that is made in a capture serves only that capture, and one that a later capture has
// queried can no longer change.
typedef struct tenon_distance_index tenon_distance_index;

typedef struct tenon_distance_index_create_args {
  // `sizeof(tenon_distance_index_create_args)`.
  size_t struct_size;
  // [N, D] or [clouds, N, D], float32 or float64, with D 2 or 3.
  const tenon_tensor *points;
  // Optional int32: how many rows count, as one number or one for each cloud.
  const tenon_tensor *count;
  // Written.
  struct tenon_distance_index **index;
} tenon_distance_index_create_args;

typedef struct tenon_distance_index_add_args {
  // `sizeof(tenon_distance_index_add_args)`.
  size_t struct_size;
  // The index.
  const struct tenon_distance_index *index;
  // As those that it was made from, with any N.
  const tenon_tensor *points;
  // Optional int32: how many rows count, as one number or one for each cloud.
  const tenon_tensor *count;
} tenon_distance_index_add_args;

typedef struct tenon_distance_index_remove_args {
  // `sizeof(tenon_distance_index_remove_args)`.
  size_t struct_size;
  // The index.
  const struct tenon_distance_index *index;
  // The box's lowest corner. Its faces belong to it, and may be infinite.
  double lower[3];
  // Its highest corner.
  double upper[3];
  // With `TENON_DISTANCE_INDEX_ONE_CLOUD`.
  int64_t cloud;
  // That and `TENON_DISTANCE_INDEX_OUTSIDE`, or 0.
  uint64_t flags;
  // Optional, written: how many points went.
  int64_t *removed;
} tenon_distance_index_remove_args;

typedef struct tenon_distance_index_size_args {
  // `sizeof(tenon_distance_index_size_args)`.
  size_t struct_size;
  // The index.
  const struct tenon_distance_index *index;
  // Written: how many points all its clouds hold.
  int64_t *size;
} tenon_distance_index_size_args;

// Nearest first, with ties to the lower index. A missing neighbour is -1 at infinite distance.
typedef struct tenon_distance_index_knn_args {
  // `sizeof(tenon_distance_index_knn_args)`.
  size_t struct_size;
  // The index.
  const struct tenon_distance_index *index;
  // [P, D] or [clouds, P, D], of the index's type.
  const tenon_tensor *queries;
  // Optional int32: how many rows count, as one number or one for each cloud.
  const tenon_tensor *count;
  // How many neighbours.
  int64_t k;
  // With `TENON_DISTANCE_INDEX_RADIUS`, the largest distance.
  double radius;
  // That, or 0.
  uint64_t flags;
  // Written: [..., P, k], of the index's type.
  tenon_array **distances;
  // Written: int64 [..., P, k].
  tenon_array **indices;
} tenon_distance_index_knn_args;

// Each query's results are nearest first, with ties to the lower index.
typedef struct tenon_distance_index_within_args {
  // `sizeof(tenon_distance_index_within_args)`.
  size_t struct_size;
  // The index.
  const struct tenon_distance_index *index;
  // [P, D] or [clouds, P, D], of the index's type.
  const tenon_tensor *queries;
  // Optional int32: how many rows count, as one number or one for each cloud.
  const tenon_tensor *count;
  // The largest distance.
  double radius;
  // Written: int64 [clouds * P + 1]. Query q's results are those from entry q up to entry q + 1.
  tenon_array **offsets;
  // Written: [results], of the index's type.
  tenon_array **distances;
  // Written: int64 [results].
  tenon_array **indices;
} tenon_distance_index_within_args;

typedef struct tenon_distance_index_points_args {
  // `sizeof(tenon_distance_index_points_args)`.
  size_t struct_size;
  // The index.
  const struct tenon_distance_index *index;
  // Contiguous int64 of any shape, which for a batch starts with the clouds.
  const tenon_tensor *indices;
  // Written: [..., D]. A point that the index does not hold is NaN.
  tenon_array **points;
} tenon_distance_index_points_args;

// The distance of every row of `x1` from every row of `x2`. Leading sizes broadcast.
typedef struct tenon_distance_cdist_args {
  // `sizeof(tenon_distance_cdist_args)`.
  size_t struct_size;
  // [..., P, M], of a float type, or uint8, whose distances are float32.
  const tenon_tensor *x1;
  // [..., R, M], of the same type.
  const tenon_tensor *x2;
  // [..., P, R], of that type, or float32 beside a half type.
  const tenon_tensor *output;
  // From 0 to infinity. Only `TENON_DISTANCE_MINKOWSKI` reads it.
  double p;
  // A `TENON_DISTANCE_*` metric.
  int32_t metric;
  // Must be 0.
  int32_t reserved;
} tenon_distance_cdist_args;

// The gradients of `tenon_distance_cdist_forward`. They are zero where two rows are equal.
typedef struct tenon_distance_cdist_backward_args {
  // `sizeof(tenon_distance_cdist_backward_args)`.
  size_t struct_size;
  const tenon_tensor *x1;
  const tenon_tensor *x2;
  // The forward result: float64 beside float64 rows, and otherwise float32.
  const tenon_tensor *distances;
  // Of the shape and type of `distances`.
  const tenon_tensor *grad_distances;
  // Optional, written: of the shape and type of `x1`, summed over the sizes that it was broadcast to.
  const tenon_tensor *grad_x1;
  // Likewise for `x2`.
  const tenon_tensor *grad_x2;
  // From 0 to infinity. Only `TENON_DISTANCE_MINKOWSKI` reads it.
  double p;
  // A `TENON_DISTANCE_*` metric.
  int32_t metric;
  // Must be 0.
  int32_t reserved;
} tenon_distance_cdist_backward_args;

// Each query's k nearest points, nearest first, with ties to the lower index and NaN last. Where there are too few
// points, and in rows past `query_count`, the index is -1 and the distance infinite. Leading sizes broadcast.
typedef struct tenon_distance_knn_args {
  // `sizeof(tenon_distance_knn_args)`.
  size_t struct_size;
  // [..., P, M].
  const tenon_tensor *queries;
  // [..., R, M], of the same type.
  const tenon_tensor *points;
  // Optional: one int32 on the same device, how many rows count. The others are not read. It may
  // instead have the leading sizes of its rows, with a count for each entry.
  const tenon_tensor *query_count;
  const tenon_tensor *point_count;
  // Written: [..., P, k], of the rows' type, or float32 beside a half type.
  const tenon_tensor *distances;
  // Written: [..., P, k], int32 or int64.
  const tenon_tensor *indices;
  // From 0 to infinity. Only `TENON_DISTANCE_MINKOWSKI` reads it.
  double p;
  // A `TENON_DISTANCE_*` metric.
  int32_t metric;
  // Must be 0.
  int32_t reserved;
} tenon_distance_knn_args;

// Matches each descriptor of `a` to its nearest in `b`, if that passes the tests asked for.
typedef struct tenon_distance_match_args {
  // `sizeof(tenon_distance_match_args)`.
  size_t struct_size;
  // [P, M].
  const tenon_tensor *a;
  // [R, M], of the same type.
  const tenon_tensor *b;
  // Optional, as in `tenon_distance_knn_args`.
  const tenon_tensor *count_a;
  const tenon_tensor *count_b;
  // Optional: [P, 2] of a float type, where each descriptor of `a` is predicted to be in the other image.
  const tenon_tensor *positions_a;
  // With `positions_a`: [R, 2]. Only pairs within `radius` on both axes are candidates, in either direction.
  // Positions are pixels, and are compared in float32.
  const tenon_tensor *positions_b;
  // Written: [P], int32 or int64, the row of `b` or -1.
  const tenon_tensor *matches;
  // Optional, written: [P, 2], the best and second best, whether or not they passed; as from `tenon_distance_knn`.
  const tenon_tensor *distances;
  const tenon_tensor *indices;
  double radius;
  // The best distance must be below this times the second best. 0 means no such test.
  double ratio;
  double max_distance;
  // From 0 to infinity. Only `TENON_DISTANCE_MINKOWSKI` reads it.
  double p;
  // A `TENON_DISTANCE_*` metric.
  int32_t metric;
  // `TENON_DISTANCE_MATCH_*` bits.
  uint32_t flags;
} tenon_distance_match_args;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes an index. On a GPU it needs an allocator, as every call on it does.
tenon_status tenon_distance_index_create(const tenon_exec *exec,
                                         const struct tenon_distance_index_create_args *args,
                                         tenon_error *error);

// Adds points. If it fails, the index is as before.
tenon_status tenon_distance_index_add(const tenon_exec *exec,
                                      const struct tenon_distance_index_add_args *args,
                                      tenon_error *error);

// Removes the points in a box. The others keep their indices.
tenon_status tenon_distance_index_remove(const tenon_exec *exec,
                                         const struct tenon_distance_index_remove_args *args,
                                         tenon_error *error);

// Counts its points.
tenon_status tenon_distance_index_size(const tenon_exec *exec,
                                       const struct tenon_distance_index_size_args *args,
                                       tenon_error *error);

// Finds each query's k nearest points. It needs an allocator.
tenon_status tenon_distance_index_knn(const tenon_exec *exec,
                                      const struct tenon_distance_index_knn_args *args,
                                      tenon_error *error);

// Finds all the points within a radius of each query. It needs an allocator.
tenon_status tenon_distance_index_within(const tenon_exec *exec,
                                         const struct tenon_distance_index_within_args *args,
                                         tenon_error *error);

// Gives the coordinates of points by their indices. It needs an allocator.
tenon_status tenon_distance_index_points(const tenon_exec *exec,
                                         const struct tenon_distance_index_points_args *args,
                                         tenon_error *error);

// Its results live on. Null is ignored.
void tenon_distance_index_destroy(struct tenon_distance_index *index);

// The library's version, such as "0.1.0". The string is static.
const char *tenon_distance_version(void);

// The version, the CUDA release and the GPU architectures of this build. The string is static.
const char *tenon_distance_build_info(void);

// Loads every kernel on `device` now rather than at its first use. Optional; it may wait for the GPU.
tenon_status tenon_distance_prepare(const tenon_exec *exec, tenon_device device, tenon_error *error);

// Checks this library's operators on `device` against known answers. Unlike other calls, it allocates and waits.
tenon_status tenon_distance_self_test(const tenon_exec *exec, tenon_device device, tenon_error *error);

// The workspace that `tenon_distance_cdist_forward` needs.
tenon_status tenon_distance_cdist_forward_workspace(const tenon_exec *exec,
                                                    const struct tenon_distance_cdist_args *args,
                                                    size_t *bytes,
                                                    tenon_error *error);

// Computes `args->output`.
tenon_status tenon_distance_cdist_forward(const tenon_exec *exec,
                                          const struct tenon_distance_cdist_args *args,
                                          tenon_error *error);

// The workspace that `tenon_distance_cdist_backward` needs.
tenon_status tenon_distance_cdist_backward_workspace(const tenon_exec *exec,
                                                     const struct tenon_distance_cdist_backward_args *args,
                                                     size_t *bytes,
                                                     tenon_error *error);

// Computes the gradients, with the same bits on every run.
tenon_status tenon_distance_cdist_backward(const tenon_exec *exec,
                                           const struct tenon_distance_cdist_backward_args *args,
                                           tenon_error *error);

// The workspace that `tenon_distance_knn` needs.
tenon_status tenon_distance_knn_workspace(const tenon_exec *exec,
                                          const struct tenon_distance_knn_args *args,
                                          size_t *bytes,
                                          tenon_error *error);

// Finds the neighbours without storing the matrix of distances.
tenon_status tenon_distance_knn(const tenon_exec *exec, const struct tenon_distance_knn_args *args, tenon_error *error);

// The workspace that `tenon_distance_match` needs.
tenon_status tenon_distance_match_workspace(const tenon_exec *exec,
                                            const struct tenon_distance_match_args *args,
                                            size_t *bytes,
                                            tenon_error *error);

// Computes `args->matches`.
tenon_status tenon_distance_match(const tenon_exec *exec,
                                  const struct tenon_distance_match_args *args,
                                  tenon_error *error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENON_DISTANCE_H */
