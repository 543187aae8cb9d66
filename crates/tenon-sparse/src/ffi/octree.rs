use tenon_core::abi::*;
use tenon_core::growable;
use tenon_runtime::export::query;
use tenon_runtime::plan::run;

use super::tenon_sparse_sites;
use crate::check::{OctreeBuild, OctreeLevel};
use crate::handles::reporting;

/// A key has 48 bits for its cell.
pub const TENON_SPARSE_OCTREE_MAX_DEPTH: i32 = 16;
/// A key has 15 bits for its sample.
pub const TENON_SPARSE_OCTREE_MAX_BATCH: i64 = 32768;

/// Finds the occupied nodes of every depth. They are the same on every device, but the leaves' last bits may differ.
///
/// Keys are ocnn's: bit j of x, y and z is bit 3j + 2, 3j + 1 and 3j, and the batch index starts at bit 48.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_octree_args {
    /// `sizeof(tenon_sparse_octree_args)`.
    pub struct_size: usize,
    /// [N, F], of a float type. The first three columns are (x, y, z), each from -1 to 1; +1 is in the last cell.
    pub points: *const tenon_tensor,
    /// int32 [N], each point's sample, in any order. Null means that all are in sample 0.
    pub batch_indices: *const tenon_tensor,
    /// Optional: one int32, how many of the points count.
    pub point_count: *const tenon_tensor,
    /// Written: int64 [depth + 1, capacity], each depth's occupied keys in ascending order, and then zeros.
    pub occupied: *const tenon_tensor,
    /// Written: int32 [depth + 1], how many there are.
    pub counts: *const tenon_tensor,
    /// Optional, written: [capacity, F] of any float type, the mean of each leaf's points. Its position is in cells,
    /// from 0 to 2^depth.
    pub leaves: *const tenon_tensor,
    /// Optional, written: int32 [N], each point's leaf, or -1.
    pub point_leaves: *const tenon_tensor,
    /// Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
    pub report: *const tenon_tensor,
    pub batch_size: i64,
    pub depth: i64,
}

/// A level has a row for each non-empty node, rather than for each stored one.
pub const TENON_SPARSE_OCTREE_NEMPTY: u64 = 1;

/// The rows of one depth, in ocnn's order, as sites from which `tenon_sparse_map_build` makes any layer's map.
///
/// Depths up to `full_depth` store every cell, and those above it count every cell as non-empty. A deeper one stores
/// the eight children of each occupied parent. For the keys of an octree that ocnn built, pass them as `occupied`
/// with `TENON_SPARSE_OCTREE_NEMPTY` and a `full_depth` of 0.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_octree_level_args {
    /// `sizeof(tenon_sparse_octree_level_args)`.
    pub struct_size: usize,
    /// int64 [any], the occupied keys of this depth in ascending order, and optionally one int32 that says how many count.
    pub occupied: *const tenon_tensor,
    pub occupied_count: *const tenon_tensor,
    /// The same for the depth above. Needed only for the stored nodes past `full_depth`.
    pub parents: *const tenon_tensor,
    pub parent_count: *const tenon_tensor,
    /// Its coordinates (batch, x, y, z) and its count are written. Its `spatial_shape` is 2^depth on three axes.
    pub sites: *const tenon_sparse_sites,
    /// Optional, written: int64 [capacity].
    pub keys: *const tenon_tensor,
    /// Optional, written: int32 [capacity], each row's rank among the non-empty, or -1.
    pub children: *const tenon_tensor,
    /// Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
    pub report: *const tenon_tensor,
    pub depth: i64,
    pub full_depth: i64,
    /// `TENON_SPARSE_OCTREE_NEMPTY`, or 0.
    pub flags: u64,
}

growable!(tenon_sparse_octree_args => 88, tenon_sparse_octree_level_args => 96);

/// The workspace that `tenon_sparse_octree_build` needs.
pub unsafe extern "C" fn tenon_sparse_octree_build_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_octree_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<OctreeBuild>(exec, args, bytes, error) }
}

/// Writes the occupied nodes and the leaves.
pub unsafe extern "C" fn tenon_sparse_octree_build(
    exec: *const tenon_exec,
    args: *const tenon_sparse_octree_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { reporting::<OctreeBuild>(exec, args, error, |args| &mut args.report, run) }
}

/// The workspace that `tenon_sparse_octree_level` needs.
pub unsafe extern "C" fn tenon_sparse_octree_level_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_octree_level_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<OctreeLevel>(exec, args, bytes, error) }
}

/// Writes the level.
pub unsafe extern "C" fn tenon_sparse_octree_level(
    exec: *const tenon_exec,
    args: *const tenon_sparse_octree_level_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { reporting::<OctreeLevel>(exec, args, error, |args| &mut args.report, run) }
}
