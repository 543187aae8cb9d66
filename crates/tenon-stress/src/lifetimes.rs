//! Handles that several threads use at once, and that are then destroyed in any order while the rest go on working.

use std::ptr::null_mut;
use std::sync::OnceLock;

use tenon_core::abi::*;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_sparse::ffi::*;
use tenon_stress::scene::Scene;
use tenon_testkit::{Rng, Runner, call, seeds};

/// Addresses, so that threads can share them.
#[derive(Clone, Copy)]
enum Handle {
    Frame(usize),
    Set(usize),
    Tree(usize),
    Array(usize),
}

/// On the thread's own stream.
unsafe fn run<A>(
    device: Device,
    export: unsafe extern "C" fn(*const tenon_exec, *const A, *mut tenon_error) -> i32,
    args: A,
) {
    let runner = Runner::new(device, 0);
    let exec = tenon_exec { allocator: tenon_stress::allocator::exact(), ..runner.raw };
    // SAFETY: the caller's promise.
    call(|error| unsafe { export(&exec, &args, error) }).unwrap();
    runner.finish();
}

fn window(kind: i32) -> tenon_sparse_window {
    tenon_sparse_window { kernel: [3; 4], stride: [2; 4], padding: [1; 4], dilation: [1; 4], kind, ..Growable::new() }
}

/// The neighbours in a map that the handle gives.
fn table_of(device: Device, handle: Handle) -> Vec<u8> {
    let scene = Scene::new(device, Vec::new());
    // SAFETY: the handle is alive, and every other pointer is to a local or into the scene.
    unsafe {
        let mut held: tenon_sparse_held_map = std::mem::zeroed();
        let (window, map) = (&window(TENON_SPARSE_SUBMANIFOLD), &raw mut held);
        match handle {
            Handle::Set(set) => run(
                device,
                tenon_sparse_site_set_through,
                tenon_sparse_site_set_through_args { input: set as _, window, map, ..Growable::new() },
            ),
            Handle::Tree(tree) => run(
                device,
                tenon_sparse_tree_map,
                tenon_sparse_tree_map_args {
                    tree: tree as _,
                    depth: 3,
                    kernel: [3; 3],
                    stride: 2,
                    map,
                    ..Growable::new()
                },
            ),
            Handle::Frame(_) | Handle::Array(_) => return Vec::new(),
        }
        let neighbors = scene.output(DType::I32, &[held.output_rows, 27]);
        run(
            device,
            tenon_sparse_neighbors,
            tenon_sparse_neighbors_args { map: &held.map, neighbors, ..Growable::new() },
        );
        (*held.memory).release.unwrap()(held.memory);
    }
    scene.contents().remove(0)
}

fn make(device: Device) -> Vec<Handle> {
    let scene = Scene::new(device, Vec::new());
    let (mut frame, mut tree, mut sets, mut arrays) = (null_mut(), null_mut(), [null_mut(); 2], [null_mut(); 2]);
    // SAFETY: every pointer is to a local or into the scene.
    unsafe {
        run(device, tenon_sparse_frame_create, tenon_sparse_frame_create_args { frame: &mut frame, ..Growable::new() });
        let (points, leaves) = (scene.input(DType::F32, &[200, 3]), &raw mut arrays[0]);
        run(
            device,
            tenon_sparse_tree_build,
            tenon_sparse_tree_build_args {
                frame,
                points,
                depth: 4,
                batch_size: 1,
                tree: &mut tree,
                leaves,
                ..Growable::new()
            },
        );
        run(
            device,
            tenon_sparse_tree_level,
            tenon_sparse_tree_level_args { tree, depth: 4, set: &mut sets[0], keys: &mut arrays[1], ..Growable::new() },
        );
        let (input, window) = (sets[0], &window(TENON_SPARSE_REGULAR));
        run(
            device,
            tenon_sparse_site_set_through,
            tenon_sparse_site_set_through_args { input, window, output: &mut sets[1], ..Growable::new() },
        );
    }
    let others =
        sets.map(|set| Handle::Set(set as usize)).into_iter().chain(arrays.map(|array| Handle::Array(array as usize)));
    [Handle::Frame(frame as usize), Handle::Tree(tree as usize)].into_iter().chain(others).collect()
}

/// # Safety
/// The handle is not used again.
unsafe fn destroy(handle: Handle) {
    // SAFETY: the caller's promise.
    unsafe {
        match handle {
            Handle::Frame(frame) => tenon_sparse_frame_destroy(frame as _),
            Handle::Set(set) => tenon_sparse_site_set_destroy(set as _),
            Handle::Tree(tree) => tenon_sparse_tree_destroy(tree as _),
            Handle::Array(array) => (*(array as *mut tenon_array)).release.unwrap()(array as _),
        }
    }
}

pub fn run_rounds(device: Device, rounds: u64) {
    // These are still alive at exit.
    static KEPT: OnceLock<Vec<Handle>> = OnceLock::new();
    let tables = |handles: &[Handle]| handles.iter().map(|&handle| table_of(device, handle)).collect::<Vec<_>>();
    let expected = tables(KEPT.get_or_init(|| make(device)));
    assert!(expected.iter().filter(|table| table.len() > 500).count() == 3);
    for seed in seeds(rounds) {
        let handles = make(device);
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| assert!(tables(&handles) == expected))));
        let mut alive: Vec<_> = handles.into_iter().zip(&expected).collect();
        Rng::with_seed(seed).shuffle(&mut alive);
        while let Some((handle, _)) = alive.pop() {
            // SAFETY: it has left the list.
            std::thread::spawn(move || unsafe { destroy(handle) }).join().unwrap();
            assert!(alive.iter().all(|&(handle, table)| table_of(device, handle) == *table), "seed {seed}");
        }
    }
    println!("{rounds} sets of handles were shared and destroyed");
}
