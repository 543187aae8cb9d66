//! Frames, site sets and trees. A handle that a call takes is made with the scene, and is null if a turn spoils that.

use std::ptr::{null, null_mut};

use tenon_core::DType::{F32, I64};
use tenon_core::abi::*;
use tenon_core::ffi::Growable;
use tenon_sparse::ffi::*;

use super::{Call, Entry, sparse};
use crate::scene::Scene;

type Export<Args> = unsafe extern "C" fn(*const tenon_exec, *const Args, *mut tenon_error) -> tenon_status;

/// Places for a call's results, which are destroyed before each run and with the scene.
struct Results {
    frame: *mut tenon_sparse_frame,
    set: *mut tenon_sparse_site_set,
    tree: *mut tenon_sparse_tree,
    arrays: [*mut tenon_array; 4],
    map: tenon_sparse_held_map,
    numbers: [i64; 17],
}

impl Results {
    fn none() -> Self {
        // SAFETY: every field is made of numbers and pointers.
        unsafe { std::mem::zeroed() }
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        // SAFETY: each is null or a result that nothing else destroys.
        unsafe {
            tenon_sparse_frame_destroy(self.frame);
            tenon_sparse_site_set_destroy(self.set);
            tenon_sparse_tree_destroy(self.tree);
            for array in self.arrays.into_iter().chain([self.map.memory]).filter(|array| !array.is_null()) {
                (*array).release.unwrap()(array);
            }
        }
    }
}

/// A field of the results, which a turn may take away.
macro_rules! place {
    ($scene:expr, $results:ident . $($field:tt)+) => {
        // SAFETY: the scene keeps the results.
        $scene.or_null(unsafe { &raw mut (*$results).$($field)+ })
    };
}

type Build<Args> = fn(&Scene, *mut Results) -> Args;

fn call<Args: Growable + 'static>(s: &Scene, export: Export<Args>, args: Build<Args>) -> (Call, *mut Results) {
    let results = s.keep(Results::none());
    let args = s.sized(args(s, results));
    // SAFETY: the scene keeps what the arguments point at, and outlives the call.
    let run = move |exec, error| unsafe {
        *results = Results::none();
        export(exec, args, error)
    };
    (Call::plain(run), results)
}

fn made<Args: Growable + 'static>(s: &Scene, export: Export<Args>, args: Build<Args>) -> &Results {
    let (call, results) = call(s, export, args);
    _ = call.run(&s.exec());
    // SAFETY: the scene keeps them, and the call is not made again.
    unsafe { &*results }
}

fn frame_args(s: &Scene, to: *mut Results) -> tenon_sparse_frame_create_args {
    tenon_sparse_frame_create_args {
        device: s.device.to_abi(),
        counts: s.or_null(s.keep([s.int(30); 4]).cast::<i64>()),
        list_count: s.choice(4, &[0, 1, usize::MAX]),
        margin: s.real(4.0),
        flags: s.code(TENON_SPARSE_FRAME_NO_WAIT as i32) as u64,
        frame: place!(s, to.frame),
        report: place!(s, to.arrays[0]),
        ..Growable::new()
    }
}

/// Usually none, which waits.
fn frame(s: &Scene) -> *const tenon_sparse_frame {
    s.choice(null_mut(), &[made(s, tenon_sparse_frame_create, frame_args).frame])
}

fn set_args(s: &Scene, to: *mut Results) -> tenon_sparse_site_set_create_args {
    tenon_sparse_site_set_create_args {
        frame: frame(s),
        sites: sparse::sites(s, s.size(12)),
        origin: s.or_null(s.keep(0)),
        flags: s.choice(0, &[TENON_SPARSE_SOUND, 1]),
        set: place!(s, to.set),
        ..Growable::new()
    }
}

fn set(s: &Scene) -> *const tenon_sparse_site_set {
    made(s, tenon_sparse_site_set_create, set_args).set
}

fn voxelize_args(s: &Scene, to: *mut Results) -> tenon_sparse_site_set_voxelize_args {
    tenon_sparse_site_set_voxelize_args {
        frame: frame(s),
        settings: s.sized(sparse::voxelize(s)),
        dimensions: s.int(3),
        spatial_shape: [s.int(0), 0, 0, 0],
        feature_dtype: s.float_type().to_abi(),
        reserved: s.code(0),
        set: place!(s, to.set),
        features: place!(s, to.arrays[0]),
        voxels: place!(s, to.arrays[1]),
        point_counts: place!(s, to.arrays[2]),
        point_voxels: place!(s, to.arrays[3]),
        ..Growable::new()
    }
}

fn dense_args(s: &Scene, to: *mut Results) -> tenon_sparse_site_set_from_dense_args {
    let dense = s.input(F32, &[2, 3, 4, 5].map(|size| s.size(size)));
    tenon_sparse_site_set_from_dense_args { frame: frame(s), dense, set: place!(s, to.set), ..Growable::new() }
}

fn through_args(s: &Scene, to: *mut Results) -> tenon_sparse_site_set_through_args {
    let (input, other) = (set(s), set(s));
    tenon_sparse_site_set_through_args {
        input,
        window: sparse::window(s, TENON_SPARSE_REGULAR, s.size(3)),
        target: s.choice(null(), &[input, other]),
        flags: s.code(0) as u64,
        output: place!(s, to.set),
        spatial_shape: place!(s, to.numbers[0]),
        map: place!(s, to.map),
        ..Growable::new()
    }
}

fn view_args(s: &Scene, to: *mut Results) -> tenon_sparse_site_set_view_args {
    tenon_sparse_site_set_view_args {
        set: set(s),
        coordinates: place!(s, to.arrays[0]),
        count: place!(s, to.arrays[1]),
        batch_size: place!(s, to.numbers[0]),
        spatial_shape: place!(s, to.numbers[1]),
        expected_count: place!(s, to.numbers[5]),
        ..Growable::new()
    }
}

fn tree_args(s: &Scene, to: *mut Results) -> tenon_sparse_tree_build_args {
    let tenon_sparse_octree_args { points, batch_indices, point_count, depth, batch_size, .. } = sparse::octree(s);
    tenon_sparse_tree_build_args {
        frame: frame(s),
        points,
        batch_indices,
        point_count,
        depth,
        full_depth: s.int(2),
        batch_size,
        tree: place!(s, to.tree),
        leaves: place!(s, to.arrays[0]),
        point_leaves: place!(s, to.arrays[1]),
        counts: place!(s, to.numbers[0]),
        ..Growable::new()
    }
}

fn keys(s: &Scene, depth: usize) -> *const tenon_tensor {
    s.tensor(I64, &[s.size(1 << depth)], &|at| (at << depth) as f64)
}

fn keyed_tree_args(s: &Scene, to: *mut Results) -> tenon_sparse_tree_from_keys_args {
    let all: [_; 17] = std::array::from_fn(|depth| if depth < 5 { keys(s, depth) } else { null() });
    tenon_sparse_tree_from_keys_args {
        frame: frame(s),
        keys: s.or_null(s.keep(all).cast::<*const tenon_tensor>()),
        device: s.device.to_abi(),
        depth: s.int(4),
        full_depth: s.int(1),
        batch_size: s.int(1),
        flags: s.choice(0, &[TENON_SPARSE_SOUND, 1]),
        tree: place!(s, to.tree),
        ..Growable::new()
    }
}

fn tree(s: &Scene) -> *const tenon_sparse_tree {
    let (built, keyed) =
        (made(s, tenon_sparse_tree_build, tree_args), made(s, tenon_sparse_tree_from_keys, keyed_tree_args));
    s.choice(built.tree, &[keyed.tree, keyed.tree, null_mut()])
}

fn rows_args(s: &Scene, _: *mut Results) -> tenon_sparse_tree_set_rows_args {
    tenon_sparse_tree_set_rows_args {
        tree: tree(s),
        keys: keys(s, 3),
        depth: s.int(3),
        flags: s.code(1) as u64,
        ..Growable::new()
    }
}

fn level_args(s: &Scene, to: *mut Results) -> tenon_sparse_tree_level_args {
    tenon_sparse_tree_level_args {
        tree: tree(s),
        depth: s.int(3),
        flags: s.code(0) as u64,
        set: place!(s, to.set),
        keys: place!(s, to.arrays[0]),
        children: place!(s, to.arrays[1]),
        occupied: place!(s, to.arrays[2]),
        ..Growable::new()
    }
}

fn tree_map_args(s: &Scene, to: *mut Results) -> tenon_sparse_tree_map_args {
    tenon_sparse_tree_map_args {
        tree: tree(s),
        depth: s.int(3),
        kernel: [s.int(3), 2, 1],
        stride: s.int(2),
        flags: s.code(0) as u64,
        map: place!(s, to.map),
        ..Growable::new()
    }
}

macro_rules! handle_entries {
    ($($export:ident: $args:expr;)+) => {
        vec![$(Entry { name: stringify!($export), build: |s| call(s, $export, $args).0 }),+]
    };
}

pub fn entries() -> Vec<Entry> {
    handle_entries! {
        tenon_sparse_frame_create: frame_args;
        tenon_sparse_site_set_create: set_args;
        tenon_sparse_site_set_voxelize: voxelize_args;
        tenon_sparse_site_set_from_dense: dense_args;
        tenon_sparse_site_set_through: through_args;
        tenon_sparse_site_set_view: view_args;
        tenon_sparse_tree_build: tree_args;
        tenon_sparse_tree_from_keys: keyed_tree_args;
        tenon_sparse_tree_set_rows: rows_args;
        tenon_sparse_tree_level: level_args;
        tenon_sparse_tree_map: tree_map_args;
    }
}
