//! Plans, which need no GPU.

use tenon_core::{DType, Device};
use tenon_cuda::Limits;
use tenon_deform::check::Shape;
use tenon_deform::plan::{Plan, Route, Work};
use tenon_testkit::Runner;

fn layer(batch: usize, channels: usize, size: [usize; 2]) -> Shape {
    let (ones, kernel) = ([1; 2], [3; 2]);
    Shape {
        batch,
        channels,
        output_channels: channels,
        groups: 1,
        offset_groups: 1,
        input: size,
        output: size,
        kernel,
        stride: ones,
        pad: ones,
        dilation: ones,
    }
}

fn plan(shape: &Shape, dtype: DType, limits: Option<&Limits>) -> Plan {
    let route = limits.map_or(Route::Cpu, |limits| Route::choose(shape, dtype, false, limits));
    Plan::new(shape, dtype, &Runner::new(Device::Cpu, 0).exec(), route).unwrap()
}

#[test]
fn workspace_stays_under_256_mib_however_large_the_batch() {
    for (batch, dtype) in [23, 100_000].into_iter().flat_map(|batch| DType::FLOATS.map(|dtype| (batch, dtype))) {
        for limits in [None, Some(&Limits::H100), Some(&Limits::T4)] {
            let bytes = plan(&layer(batch, 160, [256, 256]), dtype, limits).workspace_bytes;
            assert!(bytes <= 256 << 20, "{bytes} bytes for {batch} of {dtype} on {limits:?}");
        }
    }
}

#[test]
fn routes_follow_the_problem() {
    let route = |shape: Shape, dtype| Route::choose(&shape, dtype, false, &Limits::H100);
    assert_eq!(route(layer(1, 64, [50, 50]), DType::F64), Route::Columns);
    assert_eq!(route(layer(1, 8, [1, 1 << 21]), DType::F16), Route::Columns);
    assert_eq!(route(layer(1, 64, [1 << 15, 1 << 15]), DType::F16), Route::Columns);
    assert_eq!(route(Shape { groups: 64, ..layer(1, 64, [50, 50]) }, DType::F16), Route::Depthwise);
    assert_eq!(route(layer(16, 64, [128, 128]), DType::F16), Route::Fused { width: 64, splits: 1 });
    assert!(matches!(route(layer(1, 128, [12, 39]), DType::F32), Route::Fused { splits: 2.., .. }));
}

#[test]
fn tiles_fit_a_small_gpu() {
    for channels in [3, 64, 256, 2048] {
        for dtype in [DType::F16, DType::F32] {
            let Work::Packed(work) = plan(&layer(4, channels, [64, 64]), dtype, Some(&Limits::T4)).work else {
                panic!("not packed")
            };
            let tenon_deform::plan::PackedKernel::Fused(tiling, _) = work.kernel else { panic!("not fused") };
            assert!(tiling.product_launch(&Limits::T4, 1).shared_bytes + (15 << 10) <= Limits::T4.shared_bytes);
        }
    }
}
