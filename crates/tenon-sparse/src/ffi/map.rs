use std::ffi::c_void;

use tenon_core::Problem;
use tenon_core::abi::*;
use tenon_core::ffi::{guard, write_result};
use tenon_core::growable;
use tenon_runtime::export::execute;
use tenon_runtime::export::query;
use tenon_runtime::plan::run;

use crate::check::{FindSites, Geometry, MapBuild, Neighbors, Sites};
use crate::handles::reporting;

/// The active sites of a sparse tensor in D = 1 to 4 dimensions. Features have one row for each row here.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_sites {
    /// `sizeof(tenon_sparse_sites)`.
    pub struct_size: usize,
    /// int32 [capacity, 1 + D]: the batch index, then the axes in the order of `spatial_shape`.
    pub coordinates: *const tenon_tensor,
    /// One int32 on the same device: how many rows are sites. Rows past it are never used, and outputs there are
    /// zero. Null means all rows; a call that makes sites needs it, and writes it.
    pub count: *const tenon_tensor,
    /// At least 1.
    pub batch_size: i64,
    /// D sizes and then zeros. All zeros means an unbounded grid, where coordinates may be negative.
    pub spatial_shape: [i64; 4],
    /// About how many sites there will be; 0 means the capacity. It chooses tiles, and so changes the sizes of
    /// workspaces and maps.
    pub expected_count: i64,
}

/// The output sites are the input sites. The window starts kernel / 2 taps before a site; stride and padding are ignored.
pub const TENON_SPARSE_SUBMANIFOLD: i32 = 1;
/// Through tap k, output o reads input `o * stride - padding + k * dilation`.
pub const TENON_SPARSE_REGULAR: i32 = 2;
/// Through tap k, input i feeds output `i * stride - padding + k * dilation`.
pub const TENON_SPARSE_TRANSPOSED: i32 = 3;
/// Transposed, back onto the sites from which a regular layer with the same window started.
pub const TENON_SPARSE_INVERSE: i32 = 4;

/// A layer's geometry. Only the first D entries of each array are read. Taps are numbered with the last axis fastest.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_window {
    /// `sizeof(tenon_sparse_window)`.
    pub struct_size: usize,
    /// At least 1; at most 8192 taps in all.
    pub kernel: [i64; 4],
    /// At least 1.
    pub stride: [i64; 4],
    pub padding: [i64; 4],
    /// At least 1.
    pub dilation: [i64; 4],
    /// Added to a transposed layer's output shape.
    pub output_padding: [i64; 4],
    /// `TENON_SPARSE_SUBMANIFOLD` or one of its siblings.
    pub kind: i32,
    /// Must be 0.
    pub reserved: i32,
}

/// Which input row each output row reads through each tap. One map serves any number of layers, at once too.
///
/// It is a host descriptor, which may be copied, over bytes that the caller owns. The bytes may be moved on their
/// device, with `data` updated. Neither part is a storage format.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_map {
    /// Memory on the sites' device, aligned to 4 bytes.
    pub data: *mut c_void,
    /// At least what `tenon_sparse_map_bytes` asks for.
    pub bytes: usize,
    /// Private; written by `tenon_sparse_map_build`.
    pub state: [u64; 30],
}

/// The map will serve one convolution, so it is not worth arranging for faster ones.
pub const TENON_SPARSE_MAP_SINGLE_USE: u64 = 1;

/// The output sites of a regular or transposed layer.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_find_sites_args {
    /// `sizeof(tenon_sparse_find_sites_args)`.
    pub struct_size: usize,
    pub input: *const tenon_sparse_sites,
    pub window: *const tenon_sparse_window,
    /// Its coordinates and count are written. Its grid is that from `tenon_sparse_output_shape`, or any other with
    /// the input's batch size; sites outside a bounded grid are left out.
    pub output: *const tenon_sparse_sites,
    /// Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
    pub report: *const tenon_tensor,
}

/// The kernel map between two lists of sites.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_map_args {
    /// `sizeof(tenon_sparse_map_args)`.
    pub struct_size: usize,
    pub input: *const tenon_sparse_sites,
    pub window: *const tenon_sparse_window,
    /// Null for a submanifold window. Otherwise any sites, usually those from `tenon_sparse_find_sites`.
    pub output: *const tenon_sparse_sites,
    /// With `data` and `bytes` set. The size queries ignore it.
    pub map: *mut tenon_sparse_map,
    /// Where faults in the data are recorded. If null, the call returns them: on a GPU it then needs an allocator, and waits.
    pub report: *const tenon_tensor,
    /// `TENON_SPARSE_MAP_*` bits.
    pub flags: u64,
}

/// A map's contents.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_neighbors_args {
    /// `sizeof(tenon_sparse_neighbors_args)`.
    pub struct_size: usize,
    pub map: *const tenon_sparse_map,
    /// Written: int32 [output capacity, taps], the input row that each output reads through each tap, or -1.
    pub neighbors: *const tenon_tensor,
}

growable!(tenon_sparse_sites => 72, tenon_sparse_window => 176, tenon_sparse_find_sites_args => 40, tenon_sparse_map_args => 56, tenon_sparse_neighbors_args => 24);

/// Writes the four entries of a layer's output `spatial_shape`, by spconv's rules, and the most output sites that
/// `input`'s capacity can give. Data pointers are ignored.
pub unsafe extern "C" fn tenon_sparse_output_shape(
    input: *const tenon_sparse_sites,
    window: *const tenon_sparse_window,
    spatial_shape: *mut i64,
    max_count: *mut i64,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        guard("sparse_output_shape", error, || {
            let input = Sites::read(Sites::INPUT, input)?;
            let (shape, most) = Geometry::read(window, &input.grid)?.output_shape(&input)?;
            tenon_core::require!(!max_count.is_null(), "max_count is null");
            write_result("spatial_shape", spatial_shape.cast(), shape)?;
            write_result("max_count", max_count, most as i64)
        })
    }
}

/// The workspace that `tenon_sparse_find_sites` needs.
pub unsafe extern "C" fn tenon_sparse_find_sites_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_find_sites_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<FindSites>(exec, args, bytes, error) }
}

/// Lists every site that some input reaches, in the order first reached: by input row, then by tap.
pub unsafe extern "C" fn tenon_sparse_find_sites(
    exec: *const tenon_exec,
    args: *const tenon_sparse_find_sites_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { reporting::<FindSites>(exec, args, error, |args| &mut args.report, run) }
}

/// Writes how many bytes the map needs.
pub unsafe extern "C" fn tenon_sparse_map_bytes(
    args: *const tenon_sparse_map_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { guard(MapBuild::NAME, error, || write_result("bytes", bytes, MapBuild::check(args)?.map.bytes())) }
}

/// The workspace that `tenon_sparse_map_build` needs.
pub unsafe extern "C" fn tenon_sparse_map_build_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_map_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<MapBuild>(exec, args, bytes, error) }
}

/// Fills the map's bytes and its descriptor, and checks both lists of sites. The map does not need them afterwards.
pub unsafe extern "C" fn tenon_sparse_map_build(
    exec: *const tenon_exec,
    args: *const tenon_sparse_map_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        reporting(
            exec,
            args,
            error,
            |args: &mut tenon_sparse_map_args| &mut args.report,
            |build: MapBuild, exec| build.build(exec),
        )
    }
}

/// The workspace that `tenon_sparse_neighbors` needs.
pub unsafe extern "C" fn tenon_sparse_neighbors_workspace(
    exec: *const tenon_exec,
    args: *const tenon_sparse_neighbors_args,
    bytes: *mut usize,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { query::<Neighbors>(exec, args, bytes, error) }
}

/// Writes `args->neighbors`.
pub unsafe extern "C" fn tenon_sparse_neighbors(
    exec: *const tenon_exec,
    args: *const tenon_sparse_neighbors_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe { execute::<Neighbors>(exec, args, error) }
}
