use tenon_core::DType::{I32, I64};
use tenon_core::abi::tenon_tensor;
use tenon_core::ffi::Growable;
use tenon_sparse::ffi::*;
use tenon_testkit::call;

use super::{Call, Entry, entries, epilogue, with_twin};
use crate::scene::{MOST_BYTES, Scene};

const ROWS: i64 = 12;
const GRID: [i64; 4] = [8, 8, 8, 0];

fn report(s: &Scene) -> *const tenon_tensor {
    let report = s.tensor(I64, &[TENON_SPARSE_REPORT_SIZE as i64], &|_| 0.0);
    s.lacks_report.set(s.lacks_report.get() || report.is_null());
    report
}

/// Distinct cells in two samples.
pub fn sites(s: &Scene, rows: i64) -> *const tenon_sparse_sites {
    let coordinates = s.tensor(I32, &[rows, 4], &|at| (at / 4 / [1, 2, 6, 24][at % 4] % [2, 3, 4, 8][at % 4]) as f64);
    let spatial_shape = s.choice([s.int(8), 8, 8, s.int(0)], &[[0; 4]]);
    s.sized(tenon_sparse_sites {
        coordinates,
        count: s.count(rows),
        batch_size: s.int(2),
        spatial_shape,
        expected_count: s.int(0),
        ..Growable::new()
    })
}

pub fn window(s: &Scene, kind: i32, k: i64) -> *const tenon_sparse_window {
    let axes = |usual| [s.int(usual), usual, usual, 0];
    s.sized(tenon_sparse_window {
        kernel: [k, 3, 3, 0],
        stride: axes(2),
        padding: axes(1),
        dilation: axes(1),
        output_padding: axes(0),
        kind: s.code(kind),
        reserved: s.code(0),
        ..Growable::new()
    })
}

/// From `rows[0]` sites to `rows[1]`, with memory for the map but not yet built.
fn map_args(s: &Scene, rows: [i64; 2], k: i64) -> (tenon_sparse_map_args, *mut tenon_sparse_map) {
    let (input, strided) = (sites(s, rows[0]), s.choice(true, &[false]));
    let (window, output) =
        (window(s, if strided { TENON_SPARSE_REGULAR } else { TENON_SPARSE_SUBMANIFOLD }, k), sites(s, rows[1]));
    let mut args = tenon_sparse_map_args {
        input,
        window,
        output: if strided { output } else { std::ptr::null() },
        report: report(s),
        flags: s.code(0) as u64,
        ..Growable::new()
    };
    let mut bytes = 0;
    // SAFETY: the scene keeps what the arguments point at. A refusal leaves the map without memory.
    _ = call(|error| unsafe { tenon_sparse_map_bytes(&args, &mut bytes, error) });
    let bytes = s.choice(bytes, &[bytes.saturating_sub(1), 0]).min(MOST_BYTES);
    let map = s.keep(tenon_sparse_map { data: s.or_null(s.memory(bytes, &[]) as _), bytes, state: [0; 30] });
    args.map = s.or_null(map);
    (args, map)
}

/// A built map, and the rows and first kernel size that a layer takes it to have. A turn makes it another problem's.
fn map(s: &Scene) -> (*const tenon_sparse_map, [i64; 2], i64) {
    let (rows, k) = ([s.size(ROWS), s.size(ROWS)], s.size(3));
    let (args, map) = map_args(s, rows, k);
    let build = with_twin!(s, tenon_sparse_map_build, tenon_sparse_map_build_workspace, args);
    _ = build.prepare(s).and_then(|exec| build.run(&exec));
    // SAFETY: the scene keeps the map.
    unsafe { (*map).state[s.choice(0, &[1, 2, 7, 29])] ^= s.choice(0, &[1, 1 << 40]) };
    (s.or_null(map), rows.map(|rows| s.size(rows)), s.size(k))
}

fn conv(s: &Scene) -> (tenon_sparse_conv_args, tenon_sparse_conv_backward_args) {
    let ((map, [inputs, outputs], k), dtype, c, co, groups) =
        (map(s), s.float_type(), s.size(8), s.size(8), s.choice(1, &[2, 8, 0, 3, -1]));
    let weight = [co, k, 3, 3, c / groups.max(1)];
    let forward = tenon_sparse_conv_args {
        map,
        features: s.input(dtype, &[inputs, c]),
        weight: s.input(dtype, &weight),
        output: s.output(dtype, &[outputs, co]),
        epilogue: epilogue(s, dtype, &[outputs, co]),
        groups,
        ..Growable::new()
    };
    (
        forward,
        tenon_sparse_conv_backward_args {
            forward: s.sized(forward),
            grad_output: forward.output,
            grad_features: s.output(dtype, &[inputs, c]),
            grad_weight: s.output(dtype, &weight),
            grad_bias: s.output(dtype, &[co]),
            ..Growable::new()
        },
    )
}

fn pool(s: &Scene) -> (tenon_sparse_pool_args, tenon_sparse_pool_backward_args) {
    let ((map, [inputs, outputs], _), dtype, c, reduction) =
        (map(s), s.float_type(), s.size(5), s.code(TENON_SPARSE_REDUCE_MAX));
    let winners = s.tensor(I32, &[outputs, c], &|at| (at % 27) as f64);
    let forward = tenon_sparse_pool_args {
        map,
        features: s.input(dtype, &[inputs, c]),
        output: s.output(dtype, &[outputs, c]),
        epilogue: epilogue(s, dtype, &[outputs, c]),
        reduction,
        reserved: s.code(0),
        winners: if reduction < TENON_SPARSE_REDUCE_MAX { std::ptr::null() } else { winners },
        ..Growable::new()
    };
    (
        forward,
        tenon_sparse_pool_backward_args {
            forward: s.sized(forward),
            grad_output: s.input(dtype, &[outputs, c]),
            grad_features: s.output(dtype, &[inputs, c]),
            ..Growable::new()
        },
    )
}

fn reduce_backward(s: &Scene) -> tenon_sparse_reduce_backward_args {
    let (dtype, n, m, c) = (s.float_type(), s.size(ROWS), s.size(3), s.size(5));
    tenon_sparse_reduce_backward_args {
        owners: s.tensor(I32, &[n], &|at| (at % 3) as f64),
        count: s.count(n),
        features: s.input(dtype, &[n, c]),
        output: s.input(dtype, &[m, c]),
        grad_output: s.input(dtype, &[m, c]),
        grad_features: s.output(dtype, &[n, c]),
        reduction: s.code(TENON_SPARSE_REDUCE_MAX),
        reserved: s.code(0),
        ..Growable::new()
    }
}

fn global_pool(s: &Scene) -> tenon_sparse_global_pool_args {
    let (dtype, rows, c) = (s.float_type(), s.size(ROWS), s.size(5));
    tenon_sparse_global_pool_args {
        sites: sites(s, rows),
        features: s.input(dtype, &[rows, c]),
        output: s.output(dtype, &[2, c]),
        report: report(s),
        reduction: s.code(TENON_SPARSE_REDUCE_MEAN),
        reserved: s.code(0),
        ..Growable::new()
    }
}

fn dense(s: &Scene) -> tenon_sparse_dense_args {
    let (dtype, rows, c) = (s.float_type(), s.size(ROWS), s.size(3));
    let dense = s.tensor(dtype, &[2, c, GRID[0], GRID[1], GRID[2]], &|at| f64::from(at % 512 == 9));
    tenon_sparse_dense_args {
        sites: sites(s, rows),
        features: s.input(dtype, &[rows, c]),
        dense,
        report: report(s),
        ..Growable::new()
    }
}

fn interpolate(s: &Scene) -> tenon_sparse_interpolate_args {
    let (dtype, rows, n, c) = (s.float_type(), s.size(ROWS), s.size(20), s.size(5));
    tenon_sparse_interpolate_args {
        sites: sites(s, rows),
        points: s.input(s.float_type(), &[n, 3]),
        batch_indices: s.tensor(I32, &[n], &|at| (at % 2) as f64),
        features: s.input(dtype, &[rows, c]),
        output: s.input(dtype, &[n, c]),
        report: report(s),
        origin: s.real(-1.0),
        scale: s.real(1.5),
        method: s.code(TENON_SPARSE_INTERPOLATE_LINEAR),
        reserved: s.code(0),
        ..Growable::new()
    }
}

fn find_sites(s: &Scene) -> tenon_sparse_find_sites_args {
    tenon_sparse_find_sites_args {
        input: sites(s, s.size(ROWS)),
        window: window(s, TENON_SPARSE_REGULAR, s.int(3)),
        output: sites(s, s.size(40)),
        report: report(s),
        ..Growable::new()
    }
}

fn neighbors(s: &Scene) -> tenon_sparse_neighbors_args {
    let (map, [_, outputs], k) = map(s);
    tenon_sparse_neighbors_args { map, neighbors: s.output(I32, &[outputs, k.wrapping_mul(9)]), ..Growable::new() }
}

pub fn octree(s: &Scene) -> tenon_sparse_octree_args {
    let (n, f, capacity, depth) = (s.size(30), s.size(4), s.size(30), s.int(4));
    tenon_sparse_octree_args {
        points: s.input(s.float_type(), &[n, f]),
        batch_indices: s.tensor(I32, &[n], &|at| (at % 2) as f64),
        point_count: s.count(n),
        occupied: s.output(I64, &[depth.wrapping_add(1), capacity]),
        counts: s.output(I32, &[depth.wrapping_add(1)]),
        leaves: s.output(s.float_type(), &[capacity, f]),
        point_leaves: s.output(I32, &[n]),
        report: report(s),
        batch_size: s.int(2),
        depth,
        ..Growable::new()
    }
}

fn octree_level(s: &Scene) -> tenon_sparse_octree_level_args {
    let (nodes, rows) = (s.size(5), s.size(40));
    tenon_sparse_octree_level_args {
        occupied: s.tensor(I64, &[nodes], &|at| 8.0 * at as f64),
        occupied_count: s.count(nodes),
        parents: s.tensor(I64, &[nodes], &|at| at as f64),
        parent_count: s.count(nodes),
        sites: sites(s, rows),
        keys: s.output(I64, &[rows]),
        children: s.output(I32, &[rows]),
        report: report(s),
        depth: s.int(3),
        full_depth: s.int(2),
        flags: s.code(0) as u64,
        ..Growable::new()
    }
}

pub fn voxelize(s: &Scene) -> tenon_sparse_voxelize_args {
    let (n, f, capacity, kept, mode) =
        (s.size(30), s.size(4), s.size(30), s.size(3), s.code(TENON_SPARSE_VOXELIZE_HARD));
    let (axes, hard, bounded) =
        (|usual| [s.real(usual), usual, usual, 0.0], mode == TENON_SPARSE_VOXELIZE_HARD, s.choice(1.0, &[0.0]));
    let voxels = s.output(s.float_type(), &[capacity, kept, f]);
    tenon_sparse_voxelize_args {
        points: s.input(s.float_type(), &[n, f]),
        batch_offsets: s.tensor(I32, &[s.size(3)], &|at| 15.0 * at as f64),
        coordinates: s.output(I32, &[capacity, s.size(4)]),
        count: s.count(0),
        features: s.output(s.float_type(), &[capacity, f]),
        voxels: if hard { voxels } else { std::ptr::null() },
        point_counts: s.output(I32, &[capacity]),
        point_voxels: s.output(I32, &[n]),
        report: report(s),
        voxel_size: axes(0.5),
        range_min: axes(-bounded),
        range_max: axes(bounded),
        max_points: s.int(kept * i64::from(hard)),
        max_voxels: s.int(0),
        mode,
        reduction: s.code(TENON_SPARSE_REDUCE_MEAN),
        ..Growable::new()
    }
}

/// Those without a `_workspace` twin.
fn plain_entries() -> [Entry; 5] {
    macro_rules! plain {
        ($s:ident, $exec:pat, $export:ident($($argument:expr),+), $names:pat = $values:expr) => {
            Entry { name: stringify!($export), build: |$s| {
                let $names = $values;
                // SAFETY: the scene keeps what the arguments point at.
                Call::plain(move |$exec, error| unsafe { $export($($argument),+, error) })
            } }
        };
    }
    [
        plain!(s, exec, tenon_sparse_report_clear(exec, words), words = report(s)),
        plain!(s, exec, tenon_sparse_report_check(exec, words), words = report(s)),
        plain!(
            s,
            _,
            tenon_sparse_map_bytes(args, bytes),
            (args, bytes) = (s.sized(map_args(s, [s.size(ROWS); 2], s.int(3)).0), s.or_null(s.keep(0)))
        ),
        plain!(
            s,
            _,
            tenon_sparse_voxelize_shape(args, shape.cast()),
            (args, shape) = (s.sized(voxelize(s)), s.or_null(s.keep(GRID)))
        ),
        plain!(
            s,
            _,
            tenon_sparse_output_shape(args.input, args.window, shape.cast(), most),
            (args, shape, most) = (find_sites(s), s.or_null(s.keep(GRID)), s.or_null(s.keep(0)))
        ),
    ]
}

pub fn entries() -> Vec<Entry> {
    let with_twins = entries! {
        tenon_sparse_voxelize, tenon_sparse_voxelize_workspace: voxelize;
        tenon_sparse_find_sites, tenon_sparse_find_sites_workspace: find_sites;
        tenon_sparse_map_build, tenon_sparse_map_build_workspace: |s| map_args(s, [s.size(ROWS), s.size(ROWS)], s.int(3)).0;
        tenon_sparse_neighbors, tenon_sparse_neighbors_workspace: neighbors;
        tenon_sparse_conv_forward, tenon_sparse_conv_forward_workspace: |s| conv(s).0;
        tenon_sparse_conv_backward, tenon_sparse_conv_backward_workspace: |s| conv(s).1;
        tenon_sparse_pool_forward, tenon_sparse_pool_forward_workspace: |s| pool(s).0;
        tenon_sparse_pool_backward, tenon_sparse_pool_backward_workspace: |s| pool(s).1;
        tenon_sparse_reduce_backward, tenon_sparse_reduce_backward_workspace: reduce_backward;
        tenon_sparse_global_pool_forward, tenon_sparse_global_pool_forward_workspace: global_pool;
        tenon_sparse_to_dense, tenon_sparse_to_dense_workspace: dense;
        tenon_sparse_from_dense, tenon_sparse_from_dense_workspace: dense;
        tenon_sparse_dense_sites, tenon_sparse_dense_sites_workspace: dense;
        tenon_sparse_interpolate_forward, tenon_sparse_interpolate_forward_workspace: interpolate;
        tenon_sparse_interpolate_backward, tenon_sparse_interpolate_backward_workspace: interpolate;
        tenon_sparse_octree_build, tenon_sparse_octree_build_workspace: octree;
        tenon_sparse_octree_level, tenon_sparse_octree_level_workspace: octree_level;
    };
    with_twins.into_iter().chain(plain_entries()).collect()
}
