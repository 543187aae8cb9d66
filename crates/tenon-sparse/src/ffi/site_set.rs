use std::sync::Arc;

use tenon_core::abi::*;
use tenon_core::ffi::{destroy_handle, new_handle, read_handle, read_struct};
use tenon_core::{DType, growable, require, supported};
use tenon_runtime::Queue;
use tenon_runtime::export::with_handles;

use super::*;
use crate::check::Sites;
use crate::handles::{self, KernelMap, SiteSet, VoxelOutputs};

/// Sites that Tenon owns, with the maps that lead to them. A map is reused on the stream that built it, and one that a
/// capture built only in that capture; elsewhere it is built again.
pub struct tenon_sparse_site_set(Arc<SiteSet>);

impl tenon_sparse_site_set {
    pub(super) unsafe fn offer(target: *mut *mut Self, set: &Arc<SiteSet>) {
        // SAFETY: the C caller's promise.
        unsafe { offer(target, || new_handle(Self(set.clone()))) }
    }
}

/// The sites are known to be distinct and inside their grid, so a frame that waits does not check them.
pub const TENON_SPARSE_SOUND: u64 = 16;

/// A map that a set or a tree has built.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_held_map {
    pub map: tenon_sparse_map,
    /// The map's bytes, as uint8. The map is valid until you release this.
    pub memory: *mut tenon_array,
    pub input_rows: i64,
    pub output_rows: i64,
}

impl From<KernelMap> for tenon_sparse_held_map {
    fn from(KernelMap { memory, state, rows }: KernelMap) -> Self {
        let map = tenon_sparse_map { data: memory.address() as _, bytes: memory.tensor().count(), state };
        Self { map, memory: memory.export(), input_rows: rows[0] as i64, output_rows: rows[1] as i64 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_site_set_create_args {
    /// `sizeof(tenon_sparse_site_set_create_args)`.
    pub struct_size: usize,
    pub frame: *const tenon_sparse_frame,
    /// They are copied, in the stream's order.
    pub sites: *const tenon_sparse_sites,
    /// Optional: a number that is filled in if it is 0. Sets made with one number count as the same sites.
    pub origin: *mut u64,
    /// `TENON_SPARSE_SOUND`, or 0.
    pub flags: u64,
    /// Written.
    pub set: *mut *mut tenon_sparse_site_set,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_site_set_voxelize_args {
    /// `sizeof(tenon_sparse_site_set_voxelize_args)`.
    pub struct_size: usize,
    pub frame: *const tenon_sparse_frame,
    /// The points and the rules. Its outputs and its report are ignored.
    pub settings: *const tenon_sparse_voxelize_args,
    /// From 1 to 4.
    pub dimensions: i64,
    /// Unless all zeros, replaces the grid's own (z, y, x) shape, as detectors do to make it one cell taller.
    pub spatial_shape: [i64; 4],
    pub feature_dtype: tenon_dtype,
    /// Must be 0.
    pub reserved: i32,
    /// Written.
    pub set: *mut *mut tenon_sparse_site_set,
    /// Optional, written: as in `tenon_sparse_voxelize_args`, with a row for each of the set's.
    pub features: *mut *mut tenon_array,
    pub voxels: *mut *mut tenon_array,
    pub point_counts: *mut *mut tenon_array,
    pub point_voxels: *mut *mut tenon_array,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_site_set_from_dense_args {
    /// `sizeof(tenon_sparse_site_set_from_dense_args)`.
    pub struct_size: usize,
    pub frame: *const tenon_sparse_frame,
    /// [batch_size, C, 1 to 4 sizes], of a float type.
    pub dense: *const tenon_tensor,
    /// Written.
    pub set: *mut *mut tenon_sparse_site_set,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_site_set_through_args {
    /// `sizeof(tenon_sparse_site_set_through_args)`.
    pub struct_size: usize,
    pub input: *const tenon_sparse_site_set,
    pub window: *const tenon_sparse_window,
    /// The sites to compute at, or null for those that the window makes. An inverse layer needs them. For a
    /// submanifold layer they are a residual's, and must be the input's.
    pub target: *const tenon_sparse_site_set,
    /// `TENON_SPARSE_MAP_SINGLE_USE` if the map is not worth keeping, or 0.
    pub flags: u64,
    /// Optional, written: the layer's output sites, and their four entries of `spatial_shape`.
    pub output: *mut *mut tenon_sparse_site_set,
    pub spatial_shape: *mut i64,
    /// Optional, written.
    pub map: *mut tenon_sparse_held_map,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_site_set_view_args {
    /// `sizeof(tenon_sparse_site_set_view_args)`.
    pub struct_size: usize,
    pub set: *const tenon_sparse_site_set,
    /// Each is optional and written, as in `tenon_sparse_sites`.
    pub coordinates: *mut *mut tenon_array,
    pub count: *mut *mut tenon_array,
    pub batch_size: *mut i64,
    pub spatial_shape: *mut i64,
    pub expected_count: *mut i64,
}

growable!(
    tenon_sparse_site_set_create_args => 48,
    tenon_sparse_site_set_voxelize_args => 112,
    tenon_sparse_site_set_from_dense_args => 32,
    tenon_sparse_site_set_through_args => 64,
    tenon_sparse_site_set_view_args => 56,
);

/// Makes a set from your sites as they are now.
pub unsafe extern "C" fn tenon_sparse_site_set_create(
    exec: *const tenon_exec,
    args: *const tenon_sparse_site_set_create_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("sparse_site_set_create", exec, args, error, |exec, args| {
            supported!(
                args.flags & !TENON_SPARSE_SOUND == 0,
                "args.flags is {:#x}, which has unknown bits",
                args.flags
            );
            require!(!args.set.is_null(), "set is null");
            let (frame, sites) = (tenon_sparse_frame::or_waiting(args.frame), Sites::read(Sites::ONLY, args.sites)?);
            let given = (!args.origin.is_null()).then(|| args.origin.read_unaligned()).filter(|&origin| origin != 0);
            let origin = given.unwrap_or_else(SiteSet::new_origin);
            tenon_sparse_site_set::offer(args.set, &SiteSet::copy_of(frame, exec, &sites, args.flags != 0, origin)?);
            offer(args.origin, || origin);
            Ok(())
        })
    }
}

/// Makes a set of the voxels of some points.
pub unsafe extern "C" fn tenon_sparse_site_set_voxelize(
    exec: *const tenon_exec,
    args: *const tenon_sparse_site_set_voxelize_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("sparse_site_set_voxelize", exec, args, error, |exec, args| {
            require!(args.reserved == 0, "args.reserved is {}; it must be 0", args.reserved);
            require!((1..=4).contains(&args.dimensions), "dimensions is {}; it must be from 1 to 4", args.dimensions);
            require!(!args.set.is_null(), "set is null");
            let wanted = VoxelOutputs {
                features: (!args.features.is_null())
                    .then(|| DType::from_abi("features", args.feature_dtype))
                    .transpose()?,
                voxels: !args.voxels.is_null(),
                point_counts: !args.point_counts.is_null(),
                point_voxels: !args.point_voxels.is_null(),
            };
            let (frame, settings) =
                (tenon_sparse_frame::or_waiting(args.frame), read_struct("settings", args.settings)?);
            let made = handles::voxelize(frame, exec, &settings, args.dimensions as usize, args.spatial_shape, wanted)?;
            tenon_sparse_site_set::offer(args.set, &made.sites);
            offer_array(args.features, made.features.as_ref());
            offer_array(args.voxels, made.voxels.as_ref());
            offer_array(args.point_counts, made.point_counts.as_ref());
            offer_array(args.point_voxels, made.point_voxels.as_ref());
            Ok(())
        })
    }
}

/// Makes a set of the cells of `dense` where some channel is not zero, in row-major order.
pub unsafe extern "C" fn tenon_sparse_site_set_from_dense(
    exec: *const tenon_exec,
    args: *const tenon_sparse_site_set_from_dense_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("sparse_site_set_from_dense", exec, args, error, |exec, args| {
            require!(!args.set.is_null(), "set is null");
            let set = handles::dense_sites(tenon_sparse_frame::or_waiting(args.frame), exec, args.dense)?;
            tenon_sparse_site_set::offer(args.set, &set);
            Ok(())
        })
    }
}

/// Finds a layer's output sites and its map, which `tenon_sparse_conv_forward` and its siblings take. In a frame that
/// waits, rows may share a site: those calls then sum them, give each the site's output, and need an allocator.
pub unsafe extern "C" fn tenon_sparse_site_set_through(
    exec: *const tenon_exec,
    args: *const tenon_sparse_site_set_through_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("sparse_site_set_through", exec, args, error, |exec, args| {
            supported!(
                args.flags <= TENON_SPARSE_MAP_SINGLE_USE,
                "args.flags is {:#x}, which has unknown bits",
                args.flags
            );
            let (input, window) = (&read_handle("input", args.input)?.0, read_struct("window", args.window)?);
            let queue = Queue::new(exec, input.device())?;
            let output = input.after(&queue, &window, args.target.as_ref().map(|target| &target.0))?;
            if !args.map.is_null() {
                args.map.write_unaligned(output.map_from(input, &queue, &window, args.flags == 0)?.into());
            }
            tenon_sparse_site_set::offer(args.output, &output);
            offer(args.spatial_shape.cast(), || output.list.spatial_shape);
            Ok(())
        })
    }
}

/// Describes a set's sites, without a copy.
pub unsafe extern "C" fn tenon_sparse_site_set_view(
    exec: *const tenon_exec,
    args: *const tenon_sparse_site_set_view_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("sparse_site_set_view", exec, args, error, |_, args| {
            let list = &read_handle("set", args.set)?.0.list;
            offer_array(args.coordinates, Some(&list.coordinates));
            offer_array(args.count, list.count.as_ref());
            offer(args.batch_size, || list.batch_size);
            offer(args.spatial_shape.cast(), || list.spatial_shape);
            offer(args.expected_count, || list.expected as i64);
            Ok(())
        })
    }
}

/// Sets that were made from it, and arrays and maps that came from it, stay valid. Null is ignored.
pub unsafe extern "C" fn tenon_sparse_site_set_destroy(set: *mut tenon_sparse_site_set) {
    // SAFETY: the C caller's promise.
    unsafe { destroy_handle(set) }
}
