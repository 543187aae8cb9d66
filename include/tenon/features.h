// Generated from the Rust sources by `make headers`. The conventions are in docs/c-abi.md.

#ifndef TENON_FEATURES_H
#define TENON_FEATURES_H

#include <tenon/common.h>

// The image's channels are blue, green and red, as OpenCV has them.
#define TENON_FEATURES_BGR 1

// Run every layer, however confident an earlier one is.
#define TENON_FEATURES_NO_EARLY_EXIT 1

// Keep every point to the end, however unlikely to match.
#define TENON_FEATURES_NO_PRUNING 2

// A loaded extractor. Any number of threads may use it at once.
typedef struct tenon_features_aliked tenon_features_aliked;

// A loaded matcher. Any number of threads may use it at once.
typedef struct tenon_features_lightglue tenon_features_lightglue;

// What one extraction takes.
typedef struct tenon_features_costs {
  // Of the encoder, the scores, the keypoints and the descriptors.
  double milliseconds[4];
  // The most that it holds at once, apart from the weights.
  uint64_t peak_bytes;
} tenon_features_costs;

typedef struct tenon_features_extract_args {
  // `sizeof(tenon_features_extract_args)`.
  size_t struct_size;
  // The extractor.
  const struct tenon_features_aliked *model;
  // [H, W], or [H, W, C] with 1, 3 or 4 channels, of which a fourth is ignored. uint8, or of a float type from 0 to 1.
  // It may have any strides.
  const tenon_tensor *image;
  // Optional uint8 [H, W] or [H, W, 1]. No keypoint is kept where it is 0.
  const tenon_tensor *mask;
  // The score that a keypoint must pass. 0 means 0.2. If it is negative, or none passes, the mean score takes its place.
  double threshold;
  // Past this many, only the best are kept, best first; fewer come in row-major order. 0 means 5000.
  int64_t max_keypoints;
  // If not 0, it replaces the last two: the best maxima, however weak, best first.
  int64_t top_k;
  // `TENON_FEATURES_BGR`, or 0.
  uint64_t flags;
  // Written: float32 [N, 2], as (x, y) from the centre of the first pixel.
  tenon_array **keypoints;
  // Written: float32 [N].
  tenon_array **scores;
  // Written: float32 [N, 128], or [N, 64] from t16, each of length 1.
  tenon_array **descriptors;
  // Optional, written. For this the image is run once more, with a wait after each stage.
  struct tenon_features_costs *costs;
} tenon_features_extract_args;

// A `state_dict` from `torch.save`, or safetensors. Nothing in the file is executed.
typedef struct tenon_features_weights {
  // `sizeof(tenon_features_weights)`.
  size_t struct_size;
  // Of the file.
  const char *path;
  // In the place of `path`: the file's bytes, as uint8 [size] on the CPU.
  const tenon_tensor *file;
  // Where the model will run, and its results will be. On a GPU it also takes tensors that are on the host. Each call
  // there replays a graph, which the first call of each size records, and waits for its stream.
  tenon_device device;
  // What it computes in: float32, or on a GPU float16. All zeros means float32. Results are always float32.
  tenon_dtype dtype;
  // Must be 0.
  int32_t reserved;
} tenon_features_weights;

typedef struct tenon_features_aliked_load_args {
  // `sizeof(tenon_features_aliked_load_args)`.
  size_t struct_size;
  // Of t16, n16, n16rot or n32.
  const struct tenon_features_weights *weights;
  // Written.
  struct tenon_features_aliked **model;
} tenon_features_aliked_load_args;

typedef struct tenon_features_lightglue_load_args {
  // `sizeof(tenon_features_lightglue_load_args)`.
  size_t struct_size;
  // For ALIKED, SuperPoint, DISK or SIFT.
  const struct tenon_features_weights *weights;
  // Written.
  struct tenon_features_lightglue **model;
} tenon_features_lightglue_load_args;

// One image's points, from any source. The tensors are of any float type, and have any strides.
typedef struct tenon_features_points {
  // `sizeof(tenon_features_points)`.
  size_t struct_size;
  // [N, 2], as (x, y) in pixels. N is at most 2^16.
  const tenon_tensor *keypoints;
  // [N, the width that the weights were trained on].
  const tenon_tensor *descriptors;
  // [N], in pixels. Only SIFT's weights read it.
  const tenon_tensor *scales;
  // [N], in radians. Only SIFT's weights read it.
  const tenon_tensor *orientations;
  // (width, height). Zeros mean the extent of the keypoints.
  double image_size[2];
} tenon_features_points;

typedef struct tenon_features_match_args {
  // `sizeof(tenon_features_match_args)`.
  size_t struct_size;
  // The matcher.
  const struct tenon_features_lightglue *model;
  // The first image's points.
  const struct tenon_features_points *a;
  // The second image's points.
  const struct tenon_features_points *b;
  // The probability that a match must pass. 0 means 0.1, and a negative value keeps every mutual pair.
  double threshold;
  // `TENON_FEATURES_NO_EARLY_EXIT` and `TENON_FEATURES_NO_PRUNING`.
  uint64_t flags;
  // Written: int32 [M, 2], a row of `a` and a row of `b`, in the order of the first.
  tenon_array **pairs;
  // Written: float32 [M], each pair's probability.
  tenon_array **scores;
  // Optional, written: how many layers ran.
  int64_t *layers;
} tenon_features_match_args;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Finds an image's keypoints and describes them. It needs an allocator.
tenon_status tenon_features_extract(const tenon_exec *exec,
                                    const struct tenon_features_extract_args *args,
                                    tenon_error *error);

// The library's version, such as "0.1.0". The string is static.
const char *tenon_features_version(void);

// The version, the CUDA release and the GPU architectures of this build. The string is static.
const char *tenon_features_build_info(void);

// Loads the models' own kernels on `device` now rather than at their first use. Optional; it may wait for the GPU.
tenon_status tenon_features_prepare(const tenon_exec *exec, tenon_device device, tenon_error *error);

// Checks a tiny LightGlue on `device` against known answers. Unlike other calls, it allocates and waits.
tenon_status tenon_features_self_test(const tenon_exec *exec, tenon_device device, tenon_error *error);

// Reads ALIKED's weights. It takes no memory from `exec`.
tenon_status tenon_features_aliked_load(const tenon_exec *exec,
                                        const struct tenon_features_aliked_load_args *args,
                                        tenon_error *error);

// Its results live on. Null is ignored.
void tenon_features_aliked_destroy(struct tenon_features_aliked *model);

// Reads LightGlue's weights. It takes no memory from `exec`.
tenon_status tenon_features_lightglue_load(const tenon_exec *exec,
                                           const struct tenon_features_lightglue_load_args *args,
                                           tenon_error *error);

// Its results live on. Null is ignored.
void tenon_features_lightglue_destroy(struct tenon_features_lightglue *model);

// Matches two images' points. It needs an allocator.
tenon_status tenon_features_match(const tenon_exec *exec,
                                  const struct tenon_features_match_args *args,
                                  tenon_error *error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TENON_FEATURES_H */
