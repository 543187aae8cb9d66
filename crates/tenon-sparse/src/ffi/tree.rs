use tenon_core::abi::*;
use tenon_core::ffi::{destroy_handle, new_handle, read_handle, write_result};
use tenon_core::{Device, Result, Tensor, growable, require, supported};
use tenon_runtime::Queue;
use tenon_runtime::export::with_handles;

use super::*;
use crate::handles::{Link, Tree, TreeShape};

/// An octree. Its levels and maps are made at first use, and kept as a site set's are.
pub struct tenon_sparse_tree(Tree);

/// The map of a deconvolution: the other way round.
pub const TENON_SPARSE_OCTREE_TRANSPOSED: u64 = 2;
/// The map that copies a depth's stored rows to its non-empty ones; transposed, back. Pool through it with a sum.
pub const TENON_SPARSE_OCTREE_DEPAD: u64 = 4;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_tree_build_args {
    /// `sizeof(tenon_sparse_tree_build_args)`.
    pub struct_size: usize,
    pub frame: *const tenon_sparse_frame,
    /// As in `tenon_sparse_octree_args`.
    pub points: *const tenon_tensor,
    pub batch_indices: *const tenon_tensor,
    pub point_count: *const tenon_tensor,
    pub depth: i64,
    /// Depths up to this one store every cell.
    pub full_depth: i64,
    pub batch_size: i64,
    /// Written.
    pub tree: *mut *mut tenon_sparse_tree,
    /// Optional, written: as in `tenon_sparse_octree_args`, the first in at least float32.
    pub leaves: *mut *mut tenon_array,
    pub point_leaves: *mut *mut tenon_array,
    /// Optional, written: for each of the `depth + 1` depths, the rows of its occupied keys.
    pub counts: *mut i64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_tree_from_keys_args {
    /// `sizeof(tenon_sparse_tree_from_keys_args)`.
    pub struct_size: usize,
    pub frame: *const tenon_sparse_frame,
    /// `depth + 1` int64 tensors, which are copied: each depth's non-empty keys in ascending order. Null, for one or
    /// for all, leaves that depth to `tenon_sparse_tree_set_rows`.
    pub keys: *const *const tenon_tensor,
    pub device: tenon_device,
    pub depth: i64,
    pub full_depth: i64,
    pub batch_size: i64,
    /// `TENON_SPARSE_SOUND`, or 0.
    pub flags: u64,
    /// Written.
    pub tree: *mut *mut tenon_sparse_tree,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_tree_set_rows_args {
    /// `sizeof(tenon_sparse_tree_set_rows_args)`.
    pub struct_size: usize,
    pub tree: *const tenon_sparse_tree,
    /// int64, the key of each row.
    pub keys: *const tenon_tensor,
    pub depth: i64,
    /// `TENON_SPARSE_OCTREE_NEMPTY`, or 0.
    pub flags: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_tree_level_args {
    /// `sizeof(tenon_sparse_tree_level_args)`.
    pub struct_size: usize,
    pub tree: *const tenon_sparse_tree,
    pub depth: i64,
    /// `TENON_SPARSE_OCTREE_NEMPTY`, or 0.
    pub flags: u64,
    /// Each is optional and written: the rows as sites at (batch, x, y, z), and the rest as in
    /// `tenon_sparse_octree_level_args`.
    pub set: *mut *mut tenon_sparse_site_set,
    pub keys: *mut *mut tenon_array,
    pub children: *mut *mut tenon_array,
    pub occupied: *mut *mut tenon_array,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_tree_map_args {
    /// `sizeof(tenon_sparse_tree_map_args)`.
    pub struct_size: usize,
    pub tree: *const tenon_sparse_tree,
    /// The finer of the two.
    pub depth: i64,
    /// The extents along x, y and z, from 1 to 3. 3 is the offsets -1 to 1, and 2 is 0 and 1.
    pub kernel: [i64; 3],
    /// 1 maps the depth to itself, and 2 to its non-empty parents.
    pub stride: i64,
    /// `TENON_SPARSE_OCTREE_NEMPTY`, `_TRANSPOSED` and `_DEPAD` bits. The last ignores the kernel and the stride.
    pub flags: u64,
    /// Written.
    pub map: *mut tenon_sparse_held_map,
}

growable!(
    tenon_sparse_tree_build_args => 96,
    tenon_sparse_tree_from_keys_args => 72,
    tenon_sparse_tree_set_rows_args => 40,
    tenon_sparse_tree_level_args => 64,
    tenon_sparse_tree_map_args => 72,
);

fn is_nempty(flags: u64, others: u64) -> Result<bool> {
    supported!(flags & !(TENON_SPARSE_OCTREE_NEMPTY | others) == 0, "args.flags is {flags:#x}, which has unknown bits");
    Ok(flags & TENON_SPARSE_OCTREE_NEMPTY != 0)
}

/// Makes the tree of some points.
pub unsafe extern "C" fn tenon_sparse_tree_build(
    exec: *const tenon_exec,
    args: *const tenon_sparse_tree_build_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("sparse_tree_build", exec, args, error, |exec, args| {
            require!(!args.tree.is_null(), "tree is null");
            let (frame, shape) = (
                tenon_sparse_frame::or_waiting(args.frame),
                TreeShape::new(args.depth, args.full_depth, args.batch_size)?,
            );
            let (tree, nodes) = Tree::build(frame, exec, shape, [args.points, args.batch_indices, args.point_count])?;
            for depth in (0..=shape.depth).filter(|_| !args.counts.is_null()) {
                args.counts.add(depth).write_unaligned(tree.occupied(depth)?.0.tensor().count() as i64);
            }
            offer_array(args.leaves, Some(&nodes.leaves));
            offer_array(args.point_leaves, Some(&nodes.point_leaves));
            write_result("tree", args.tree, new_handle(tenon_sparse_tree(tree)))
        })
    }
}

/// Makes a tree that was built elsewhere.
pub unsafe extern "C" fn tenon_sparse_tree_from_keys(
    exec: *const tenon_exec,
    args: *const tenon_sparse_tree_from_keys_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("sparse_tree_from_keys", exec, args, error, |exec, args| {
            supported!(
                args.flags & !TENON_SPARSE_SOUND == 0,
                "args.flags is {:#x}, which has unknown bits",
                args.flags
            );
            require!(!args.tree.is_null(), "tree is null");
            let (frame, shape) = (
                tenon_sparse_frame::or_waiting(args.frame),
                TreeShape::new(args.depth, args.full_depth, args.batch_size)?,
            );
            let of_depth = |depth| {
                if args.keys.is_null() {
                    Ok(None)
                } else {
                    Tensor::read_optional("keys", args.keys.add(depth).read_unaligned())
                }
            };
            let keys = (0..=shape.depth).map(of_depth).collect::<Result<Vec<_>>>()?;
            let queue = Queue::new(exec, Device::from_abi("device", args.device)?)?;
            let tree = Tree::from_keys(frame, &queue, shape, &keys, args.flags != 0)?;
            write_result("tree", args.tree, new_handle(tenon_sparse_tree(tree)))
        })
    }
}

/// Replaces the rows of one level, for a tree that grows elsewhere.
pub unsafe extern "C" fn tenon_sparse_tree_set_rows(
    exec: *const tenon_exec,
    args: *const tenon_sparse_tree_set_rows_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("sparse_tree_set_rows", exec, args, error, |exec, args| {
            let (tree, keys) = (&read_handle("tree", args.tree)?.0, Tensor::read("keys", args.keys)?);
            tree.set_rows(
                &Queue::new(exec, tree.device)?,
                tree.expect_depth(args.depth)?,
                is_nempty(args.flags, 0)?,
                &keys,
            )
        })
    }
}

/// Describes one level, without a copy.
pub unsafe extern "C" fn tenon_sparse_tree_level(
    exec: *const tenon_exec,
    args: *const tenon_sparse_tree_level_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("sparse_tree_level", exec, args, error, |exec, args| {
            let (tree, nempty) = (&read_handle("tree", args.tree)?.0, is_nempty(args.flags, 0)?);
            let depth = tree.expect_depth(args.depth)?;
            let occupied = (!args.occupied.is_null()).then(|| tree.occupied(depth)).transpose()?;
            if !(args.set.is_null() && args.keys.is_null() && args.children.is_null()) {
                let level = tree.level(&Queue::new(exec, tree.device)?, depth, nempty)?;
                tenon_sparse_site_set::offer(args.set, &level.sites);
                offer_array(args.keys, Some(&level.keys));
                offer_array(args.children, Some(&level.children));
            }
            offer_array(args.occupied, occupied.map(|(keys, _)| keys));
            Ok(())
        })
    }
}

/// Finds a layer's map.
pub unsafe extern "C" fn tenon_sparse_tree_map(
    exec: *const tenon_exec,
    args: *const tenon_sparse_tree_map_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("sparse_tree_map", exec, args, error, |exec, args| {
            let nempty = is_nempty(args.flags, TENON_SPARSE_OCTREE_TRANSPOSED | TENON_SPARSE_OCTREE_DEPAD)?;
            let (tree, transposed) =
                (&read_handle("tree", args.tree)?.0, args.flags & TENON_SPARSE_OCTREE_TRANSPOSED != 0);
            require!(!args.map.is_null(), "map is null");
            let link = match args.flags & TENON_SPARSE_OCTREE_DEPAD {
                0 => Link::Window { kernel: args.kernel, stride: args.stride, nempty, transposed },
                _ => Link::SameCells { from_nempty: transposed },
            };
            write_result(
                "map",
                args.map,
                tree.map(&Queue::new(exec, tree.device)?, tree.expect_depth(args.depth)?, link)?.into(),
            )
        })
    }
}

/// Sets, arrays and maps that came from it stay valid. Null is ignored.
pub unsafe extern "C" fn tenon_sparse_tree_destroy(tree: *mut tenon_sparse_tree) {
    // SAFETY: the C caller's promise.
    unsafe { destroy_handle(tree) }
}
