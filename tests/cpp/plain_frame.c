/* A sparse frame from C alone: memory, voxels, a strided pool, and on a GPU a graph that is replayed on other points.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/runtime.h>
#include <tenon/sparse.h>

static tenon_error error;
#define TRY(call) ((call) == TENON_OK ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, error.message), exit(1)))

enum { POINTS = 4, CELLS = 2 };
static const tenon_dtype FLOAT32 = {TENON_DTYPE_FLOAT, 32, 1};

/* Sums the points of each pair of cells into `sums`, and returns the frame's report. */
static tenon_array* queue_frame(const tenon_exec* exec, const tenon_tensor* points, const tenon_tensor* sums) {
  const int64_t counts[] = {POINTS, CELLS};
  tenon_sparse_frame* frame;
  tenon_sparse_site_set* voxels;
  tenon_array *report, *features;
  tenon_sparse_held_map map;

  const tenon_sparse_frame_create_args new_frame = {.struct_size = sizeof new_frame,
                                                    .device = points->device,
                                                    .counts = counts,
                                                    .list_count = 2,
                                                    .margin = 1,
                                                    .flags = TENON_SPARSE_FRAME_NO_WAIT,
                                                    .frame = &frame,
                                                    .report = &report};
  TRY(tenon_sparse_frame_create(exec, &new_frame, &error));
  const tenon_sparse_voxelize_args rules = {.struct_size = sizeof rules,
                                            .points = points,
                                            .voxel_size = {1},
                                            .range_max = {8},
                                            .mode = TENON_SPARSE_VOXELIZE_DYNAMIC,
                                            .reduction = TENON_SPARSE_REDUCE_SUM};
  const tenon_sparse_site_set_voxelize_args new_set = {.struct_size = sizeof new_set,
                                                       .frame = frame,
                                                       .settings = &rules,
                                                       .dimensions = 1,
                                                       .feature_dtype = FLOAT32,
                                                       .set = &voxels,
                                                       .features = &features};
  TRY(tenon_sparse_site_set_voxelize(exec, &new_set, &error));
  tenon_sparse_frame_destroy(frame);

  const tenon_sparse_window pairs = {
      .struct_size = sizeof pairs, .kernel = {2}, .stride = {2}, .dilation = {1}, .kind = TENON_SPARSE_REGULAR};
  const tenon_sparse_site_set_through_args through = {
      .struct_size = sizeof through, .input = voxels, .window = &pairs, .map = &map};
  TRY(tenon_sparse_site_set_through(exec, &through, &error));
  tenon_sparse_site_set_destroy(voxels);
  const tenon_sparse_pool_args pool = {.struct_size = sizeof pool,
                                       .map = &map.map,
                                       .features = &features->tensor,
                                       .output = sums,
                                       .reduction = TENON_SPARSE_REDUCE_SUM};
  TRY(tenon_sparse_pool_forward(exec, &pool, &error));
  map.memory->release(map.memory), features->release(features);
  return report;
}

int main(int argc, char** argv) {
  const int on_gpu = argc == 2 && strcmp(argv[1], "gpu") == 0;
  if (on_gpu && tenon_runtime_device_count() == 0) return getenv("TENON_REQUIRE_GPU") ? 1 : 77;
  const tenon_runtime_context_args where = {.struct_size = sizeof where,
                                            .device = {on_gpu ? TENON_DEVICE_CUDA : TENON_DEVICE_CPU, 0}};
  const int64_t point_shape[] = {POINTS, 1}, sum_shape[] = {CELLS, 1};
  tenon_runtime_context* context;
  tenon_runtime_graph* graph = NULL;
  tenon_exec exec = {.struct_size = sizeof exec};
  tenon_memory memory;
  tenon_array* report = NULL;
  TRY(tenon_runtime_context_create(&where, &context, &error));
  TRY(tenon_runtime_context_lend(context, &exec, &error));
  TRY(tenon_runtime_allocate(context, (POINTS + CELLS) * sizeof(float), &memory, &error));
  const tenon_tensor points = {memory.data, where.device, 2, FLOAT32, point_shape, NULL, 0},
                     sums = {(float*)memory.data + POINTS, where.device, 2, FLOAT32, sum_shape, NULL, 0};
  if (on_gpu) {
    TRY(tenon_runtime_capture_begin(context, &error));
    report = queue_frame(&exec, &points, &sums);
    TRY(tenon_runtime_capture_end(context, &graph, &error));
  }

  /* The last scan has more pairs than the frame has room for. */
  const float scans[3][POINTS] = {{0.5f, 1.5f, 4.5f, 4.25f}, {7.5f, 2.5f, 3.5f, 9}, {0.5f, 2.5f, 4.5f, 6.5f}},
              expected[2][CELLS] = {{2, 8.75f}, {6, 7.5f}};
  for (int scan = 0; scan < 3; ++scan) {
    float got[CELLS];
    TRY(tenon_runtime_copy(context, points.data, scans[scan], sizeof scans[scan], TENON_RUNTIME_COPY_WAIT, &error));
    if (on_gpu) {
      TRY(tenon_runtime_graph_replay(graph, &error));
    } else {
      if (report) report->release(report);
      report = queue_frame(&exec, &points, &sums);
    }
    TRY(tenon_runtime_copy(context, got, sums.data, sizeof got, TENON_RUNTIME_COPY_WAIT, &error));
    const tenon_status status = tenon_sparse_report_check(&exec, &report->tensor, &error);
    if (scan == 2 ? status != TENON_ERROR_CAPACITY_EXCEEDED
                  : status != TENON_OK || memcmp(got, expected[scan], sizeof got) != 0)
      return fprintf(stderr, "scan %d gives %g and %g: %s\n", scan, got[0], got[1], error.message), 1;
  }
  tenon_runtime_context_destroy(context);
  tenon_runtime_graph_destroy(graph);
  report->release(report), memory.release(memory.owner);
  return 0;
}
