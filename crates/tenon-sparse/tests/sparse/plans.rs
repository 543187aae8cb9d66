//! Routes and launches on GPUs that are not here.

use tenon_core::{DType, Device, Exec, Problem};
use tenon_cuda::{Launch, Limits};
use tenon_runtime::plan::Plan;
use tenon_sparse::check::Conv;
use tenon_testkit::sparse::TABLE;
use tenon_testkit::{Arrangement, Array};

use crate::fixture::{Bench, conv_args, window};

/// Of a 3x3x3 layer whose map is sorted or not. The tensors are on the CPU, and only said to be on a GPU.
fn launches(rows: usize, channels: usize, dtype: DType, sorted: bool, limits: Limits) -> Vec<(String, Launch)> {
    let mut bench = Bench::new(Device::Cpu, Arrangement::Contiguous);
    let map = bench.map(&bench.sites(&[vec![0; 4]], 0, 1, &[1; 3]), &window(&TABLE[0]), None).unwrap();
    let shapes = [&[1, channels][..], &[channels, 3, 3, 3, channels], &[1, channels]];
    let tensors = shapes.map(|shape| bench.place(&Array::full(shape, 0.0), dtype));
    // SAFETY: the arguments name the tensors above.
    let mut conv = unsafe { Conv::check(&conv_args(&map, tensors.each_ref(), std::ptr::null(), 1)) }.unwrap();
    let map = &mut conv.gather.map;
    (map.input_rows, map.output_rows, map.expected_rows, map.sorted) = (rows, rows, rows, sorted);
    for tensor in [&mut map.memory, &mut conv.gather.features, &mut conv.gather.output] {
        tensor.device = Device::Cuda(0);
    }
    let exec: Exec = bench.runner.exec();
    Plan::for_limits(conv, &exec, |_| Ok(limits)).unwrap().launches(false).unwrap()
}

fn names(rows: usize, channels: usize, dtype: DType, sorted: bool, limits: Limits) -> Vec<String> {
    launches(rows, channels, dtype, sorted, limits).into_iter().map(|(name, _)| name.replace("sparse_", "")).collect()
}

#[test]
fn a_wide_layer_on_a_sorted_map_is_one_launch() {
    for limits in [Limits::H100, Limits::RTX_3090, Limits::ORIN_NANO] {
        for (channels, width) in [(48, 64), (96, 96), (192, 96), (256, 128)] {
            assert_eq!(names(130_000, channels, DType::F16, true, limits), [format!("staged_f16_{width}")]);
        }
    }
}

#[test]
fn routes_follow_the_gpu() {
    let last = |rows, dtype, limits| names(rows, 64, dtype, true, limits).pop().unwrap();
    assert_eq!(last(130_000, DType::F32, Limits::RTX_3090), "staged_fma32_64");
    assert_eq!(last(130_000, DType::F32, Limits::ORIN_NANO), "staged_f32_64");
    assert_eq!(last(130_000, DType::F32, Limits::H100), "tiled_f32_64");
    assert_eq!(last(130_000, DType::F16, Limits::T4), "tiled_f16_64");
    // Enough rows for the one, and too few for the other.
    assert_eq!(last(2000, DType::F16, Limits::ORIN_NANO), "staged_f16_64");
    assert!(!last(2000, DType::F16, Limits::RTX_3090).starts_with("staged"));
}

#[test]
fn an_unsorted_map_is_sorted_where_that_pays() {
    let sorts = |rows, limits| names(rows, 128, DType::F16, false, limits).contains(&"sort_move".into());
    assert!(sorts(130_000, Limits::H100) && sorts(10_000, Limits::ORIN_NANO) && !sorts(10_000, Limits::H100));
}

#[test]
fn ampere_class_blocks_leave_room_in_99_kib() {
    let roomy = Limits { image_arch: 80, ..Limits::H100 };
    for (channels, dtype) in
        [64, 96, 256].into_iter().flat_map(|channels| [(channels, DType::F16), (channels, DType::F32)])
    {
        assert!(
            launches(130_000, channels, dtype, true, roomy).iter().all(|(_, launch)| launch.shared_bytes <= 98 << 10)
        );
    }
}
