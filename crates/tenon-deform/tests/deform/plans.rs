//! Plans, which need no GPU.

use tenon_core::{DType, Device, Layout};
use tenon_cuda::Limits;
use tenon_cuda::tiles::{Math, Split, Tiling};
use tenon_deform::check::Shape;
use tenon_deform::plan::CpuWork;
use tenon_deform::plan::{FusedForm, Route, Work};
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

fn plan(shape: &Shape, dtype: DType, limits: &Limits) -> (Work, usize) {
    let mut layout = Layout::default();
    (Work::new(shape, dtype, false, Route::choose(shape, dtype, false, limits), &mut layout).unwrap(), layout.bytes())
}

#[test]
fn workspace_stays_under_256_mib_however_large_the_batch() {
    for (batch, dtype) in [23, 100_000].into_iter().flat_map(|batch| DType::FLOATS.map(|dtype| (batch, dtype))) {
        let (shape, mut on_cpu) = (layer(batch, 160, [256, 256]), Layout::default());
        CpuWork::new(&shape, dtype, &Runner::new(Device::Cpu, 0).exec(), &mut on_cpu).unwrap();
        let bytes = [on_cpu.bytes(), plan(&shape, dtype, &Limits::H100).1, plan(&shape, dtype, &Limits::T4).1];
        assert!(bytes.iter().all(|&bytes| bytes <= 256 << 20), "{bytes:?} bytes for {batch} of {dtype}");
    }
}

#[test]
fn routes_follow_the_problem() {
    let route = |shape: Shape, dtype| Route::choose(&shape, dtype, false, &Limits::H100);
    assert_eq!(route(layer(1, 64, [50, 50]), DType::F64), Route::Columns);
    assert_eq!(route(layer(1, 8, [1, 1 << 21]), DType::F16), Route::Columns);
    assert_eq!(route(layer(1, 64, [1 << 15, 1 << 15]), DType::F16), Route::Columns);
    assert_eq!(route(Shape { groups: 64, ..layer(1, 64, [50, 50]) }, DType::F16), Route::Depthwise);
    assert_eq!(route(Shape { groups: 64, ..layer(64, 64, [28, 28]) }, DType::F16), Route::Resident);
    assert_eq!(route(Shape { groups: 64, ..layer(64, 64, [200, 200]) }, DType::F16), Route::Depthwise);
    assert_eq!(route(layer(16, 64, [128, 128]), DType::F16), Route::Fused { width: 64, split: Split::WHOLE });
    assert!(matches!(route(layer(1, 128, [12, 39]), DType::F32), Route::Fused { split: Split { parts: 2.., .. }, .. }));
    let split_in_two = |limits| Route::choose(&layer(2, 256, [50, 84]), DType::F16, false, &limits);
    assert_eq!(split_in_two(Limits::H100), Route::Fused { width: 256, split: Split { parts: 2, clustered: true } });
    for limits in [Limits { image_arch: 80, ..Limits::H100 }, Limits { shared_bytes: 99 << 10, ..Limits::H100 }] {
        assert!(matches!(split_in_two(limits), Route::Fused { split: Split { clustered: false, .. }, .. }));
    }
}

/// Of the kernel that an RTX card takes for this width.
fn rtx_shared_bytes(math: Math, width: usize) -> usize {
    let tiling = Tiling { math, groups: 1, group_columns: width, steps: 18, width, split: Split::WHOLE };
    FusedForm::of(&tiling, 1 << 16, &Limits::RTX_3090).launch(&tiling, 1 << 16, &Limits::RTX_3090).shared_bytes
}

#[test]
fn an_rtx_card_samples_once_for_256_outputs() {
    let limits = Limits::RTX_3090;
    let route = Route::choose(&layer(8, 256, [50, 84]), DType::F16, false, &limits);
    assert!(matches!(route, Route::Fused { width: 256, .. }), "{route:?}");
    assert_eq!(rtx_shared_bytes(Math::F16, 256) >> 10, 64);
}

/// A block of two strips has only four warps. An RTX card has 100 KiB, of which the driver takes one for each block.
#[test]
fn an_rtx_card_holds_several_blocks_of_two_strips() {
    for (math, width, blocks) in [(Math::F16, 64, 3), (Math::F16, 128, 2), (Math::Tf32, 128, 2), (Math::F32, 64, 2)] {
        let bytes = rtx_shared_bytes(math, width) + math.operator_shared_bytes();
        assert!(blocks * (bytes + 1024) <= 100 << 10, "{bytes} bytes for {math:?} and {width}");
    }
}

#[test]
fn tiles_fit_a_small_gpu() {
    for channels in [3, 64, 256, 2048] {
        for dtype in [DType::F16, DType::F32] {
            let Work::Packed(work) = plan(&layer(4, channels, [64, 64]), dtype, &Limits::T4).0 else {
                panic!("not packed")
            };
            let tenon_deform::plan::PackedKernel::Fused(tiling, _) = work.kernel else { panic!("not fused") };
            assert!(
                tiling.product_launch(&Limits::T4, 1).shared_bytes + tiling.math.operator_shared_bytes()
                    <= Limits::T4.shared_bytes
            );
        }
    }
}
