//! Tiny problems with known answers.

use tenon_core::DType::{F32, I32, I64};
use tenon_core::Result;
use tenon_core::ffi::Growable;
use tenon_runtime::self_test::SelfTest;

use crate::ffi::*;

pub fn run(t: &mut SelfTest) -> Result<()> {
    const MAP_BYTES: usize = 1024;
    // The first two points share a voxel, and the third is in the next.
    let positions: Vec<f32> = [-0.25, -0.5, 0.25].into_iter().flat_map(|x| [x; 8]).collect();
    let (points, coordinates, count) =
        (t.tensor(F32, &[3, 8], &positions)?, t.tensor(I32, &[2, 2], &[])?, t.tensor(I32, &[1], &[])?);
    let (features, weight, output) =
        (t.tensor(F32, &[2, 8], &[])?, t.tensor(F32, &[8, 3, 8], &[1.0; 24])?, t.tensor(F32, &[2, 8], &[])?);
    let (report, occupied, counts) =
        (t.tensor(I64, &[TENON_SPARSE_REPORT_SIZE], &[])?, t.tensor(I64, &[4, 3], &[])?, t.tensor(I32, &[4], &[])?);
    let mut map =
        tenon_sparse_map { data: t.tensor(I32, &[MAP_BYTES / 4], &[])?.data, bytes: MAP_BYTES, state: [0; 30] };
    let sites = tenon_sparse_sites { coordinates: &coordinates, batch_size: 1, ..Growable::new() };
    let window = tenon_sparse_window {
        kernel: [3, 0, 0, 0],
        stride: [1, 0, 0, 0],
        dilation: [1, 0, 0, 0],
        kind: TENON_SPARSE_SUBMANIFOLD,
        ..Growable::new()
    };
    // SAFETY: every pointer is to a local, and every tensor is the test's.
    unsafe {
        t.run(
            tenon_sparse_voxelize,
            &tenon_sparse_voxelize_args {
                points: &points,
                coordinates: &coordinates,
                count: &count,
                features: &features,
                report: &report,
                voxel_size: [1.0, 0.0, 0.0, 0.0],
                mode: TENON_SPARSE_VOXELIZE_DYNAMIC,
                reduction: TENON_SPARSE_REDUCE_SUM,
                ..Growable::new()
            },
        )?;
        t.run(
            tenon_sparse_map_build,
            &tenon_sparse_map_args {
                input: &sites,
                window: &window,
                map: &mut map,
                report: &report,
                ..Growable::new()
            },
        )?;
        t.run(
            tenon_sparse_conv_forward,
            &tenon_sparse_conv_args {
                map: &map,
                features: &features,
                weight: &weight,
                output: &output,
                groups: 1,
                ..Growable::new()
            },
        )?;
        t.run(
            tenon_sparse_octree_build,
            &tenon_sparse_octree_args {
                points: &points,
                occupied: &occupied,
                counts: &counts,
                report: &report,
                batch_size: 1,
                depth: 3,
                ..Growable::new()
            },
        )?;
        t.expect("voxelisation", &coordinates, &[0.0, -1.0, 0.0, 0.0])?;
        t.expect("sparse convolution", &output, &[-4.0, 0.0])?;
        t.expect("the octree", &counts, &[1.0, 2.0, 2.0, 3.0])
    }
}
