//! Memory follows the voxel count and never the grid. The GPU's plans need no GPU.

use tenon_core::OnCpu;
use tenon_core::Problem;
use tenon_core::ffi::Growable;
use tenon_core::{Device, Layout};
use tenon_cuda::Limits;
use tenon_cuda::OnGpu;
use tenon_sparse::check::{FindSites, MapBuild};
use tenon_sparse::ffi::*;
use tenon_testkit::Arrangement::Contiguous;
use tenon_testkit::sparse::{Case, TABLE};

use crate::fixture::{Bench, window};

fn workspaces<P: OnCpu + OnGpu>(bench: &Bench, args: &P::Args) -> [usize; 2] {
    // SAFETY: plans look only at the descriptors.
    let (problem, exec, [mut cpu, mut gpu]) =
        (unsafe { P::check(args) }.unwrap(), bench.runner.exec(), <[Layout; 2]>::default());
    OnCpu::plan(&problem, &exec, &mut cpu).unwrap();
    OnGpu::plan(&problem, &exec, &Limits::H100, &mut gpu).unwrap();
    [cpu.bytes(), gpu.bytes()]
}

/// Of a strided layer: each device's two workspaces, and the map.
fn bytes(rows: usize, side: i64) -> Vec<usize> {
    let (bench, window, mut map_bytes) = (Bench::new(Device::Cpu, Contiguous), &window(&TABLE[1]), 0);
    let [input, output] = [side, side / 2].map(|side| bench.room(rows, 4, &[40, side, side]));
    let (input, output) = (&*input.raw, &*output.raw);
    let map = tenon_sparse_map_args { input, window, output, ..Growable::new() };
    // SAFETY: the pointers are to locals.
    assert_eq!(unsafe { tenon_sparse_map_bytes(&map, &mut map_bytes, std::ptr::null_mut()) }, 0);
    let find = tenon_sparse_find_sites_args { input, window, output, ..Growable::new() };
    [&workspaces::<FindSites>(&bench, &find)[..], &workspaces::<MapBuild>(&bench, &map), &[map_bytes]].concat()
}

#[test]
fn a_larger_grid_costs_no_memory() {
    assert_eq!(bytes(10_000, 1000), bytes(10_000, 100_000));
}

#[test]
fn ten_times_the_voxels_cost_at_most_twelve_times_the_memory() {
    for (small, large) in bytes(100_000, 1000).into_iter().zip(bytes(1_000_000, 1000)) {
        assert!(small > 0 && large <= 12 * small, "{small} and {large}");
    }
}

#[test]
fn a_gpu_refuses_more_claims_than_it_can_number() {
    let bench = Bench::new(Device::Cpu, Contiguous);
    let window = &window(&Case { kernel: &[16, 16, 16], stride: [1; 4], padding: [0; 4], ..TABLE[1] });
    let plan = |rows| {
        let (input, output) = (bench.room(rows, 1, &[115; 3]), bench.room(1, 1, &[100; 3]));
        let args = tenon_sparse_find_sites_args { input: &*input.raw, window, output: &*output.raw, ..Growable::new() };
        // SAFETY: plans look only at the descriptors.
        let problem = unsafe { FindSites::check(&args) }.unwrap();
        OnGpu::plan(&problem, &bench.runner.exec(), &Limits::H100, &mut Layout::default()).map(drop)
    };
    plan((1 << 20) - 1).unwrap();
    assert!(plan(1 << 20).unwrap_err().to_string().contains("may reach 4294967296 sites"));
}
