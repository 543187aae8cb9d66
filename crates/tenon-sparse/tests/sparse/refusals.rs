//! Bad arguments get a status and a message that names them, and nothing is written.

use tenon_core::abi::{TENON_ERROR_INVALID_ARGUMENT as INVALID, TENON_ERROR_UNSUPPORTED as UNSUPPORTED, tenon_status};
use tenon_core::{DType, Device};
use tenon_sparse::ffi::*;
use tenon_testkit::Arrangement::Contiguous;
use tenon_testkit::sparse::TABLE;
use tenon_testkit::{Array, Placed, on_both_devices};

use crate::fixture::{Bench, Map, Sites, conv_args, window};

on_both_devices!(a_bad_map_is_named, a_bad_convolution_is_named);

fn sites(bench: &Bench) -> Sites {
    bench.sites(&[vec![0, 1, 2, 3], vec![0, 1, 2, 4]], 1, 1, &[8; 3])
}

fn a_bad_map_is_named(device: Device) {
    type Refusal = (fn(&mut Sites, &mut tenon_sparse_window), tenon_status, &'static str);
    let refusals: [Refusal; 13] = [
        (|_, w| w.kernel[2] = 0, INVALID, "sparse_map_build: window.kernel is [3, 3, 0]; each must be at least 1"),
        (|_, w| w.kernel = [21; 4], UNSUPPORTED, "the limit is 8192 taps"),
        (|_, w| w.dilation[0] = 1 << 28, UNSUPPORTED, "it may span 2^28 cells"),
        (|_, w| w.kind = 0, UNSUPPORTED, "window.kind is 0"),
        (|_, w| (w.kind, w.stride[0]) = (TENON_SPARSE_REGULAR, 0), INVALID, "window.stride is [0, 1, 1]"),
        (|_, w| w.kind = TENON_SPARSE_INVERSE, INVALID, "output is null"),
        (|s, _| s.raw.batch_size = 0, INVALID, "input.batch_size is 0"),
        (
            |s, _| s.raw.spatial_shape[2] = 0,
            INVALID,
            "input.spatial_shape is [8, 8, 0, 0]; it must be 3 positive sizes",
        ),
        (|s, _| s.raw.spatial_shape = [1 << 30, 1 << 30, 1 << 30, 0], UNSUPPORTED, "2^64 - 2 cells in all"),
        (|s, _| s.coordinates.raw.dtype = DType::I64.to_abi(), INVALID, "input.coordinates is int64; it must be int32"),
        (|s, _| s.coordinates.shape[1] = 6, INVALID, "input.coordinates has 6 columns"),
        (|s, _| s.coordinates.shape[0] = 1 << 31, UNSUPPORTED, "the limit is 2^31 - 1"),
        (|s, _| s.count.raw.device = Device::Cuda(1).to_abi(), INVALID, "input.count is on GPU 1"),
    ];
    for (spoil, status, text) in refusals {
        let mut bench = Bench::new(device, Contiguous);
        let (mut sites, mut window) = (sites(&bench), window(&TABLE[0]));
        spoil(&mut sites, &mut window);
        bench.map(&sites, &window, None).map(drop).expect_err(text).assert_is(status, text);
    }
    let too_large = tenon_sparse_window { kernel: [3, 11, 3, 0], ..window(&TABLE[1]) };
    let failure = Bench::output_shape(&sites(&Bench::new(device, Contiguous)), &too_large).unwrap_err();
    failure.assert_is(INVALID, "axis 1 has 8 cells, of which kernel 11, stride 2, padding 1 and dilation 1 leave none");
}

fn a_bad_convolution_is_named(device: Device) {
    type Refusal = (fn(&mut Map, &mut [Placed; 3]), &'static str);
    let refusals: [Refusal; 9] = [
        (
            |_, [_, w, _]| w.shape[1..4].copy_from_slice(&[9, 3, 1]),
            "weight has shape [6, 9, 3, 1, 4], but the map was built for the kernel [3, 3, 3]",
        ),
        (|_, [x, ..]| x.shape[0] = 2, "features has 2 rows; the map was built for 3 input rows"),
        (|_, [x, ..]| x.shape[1] = 3, "features has 3 channels; it must have groups (1) times the weight's 4"),
        (|_, [_, w, _]| w.shape[0] = 5, "output has shape [3, 6]; it must be [3, 5]"),
        (|_, [_, w, _]| w.raw.dtype = DType::F16.to_abi(), "weight is float16; it must be float32"),
        (|_, [x, _, y]| x.raw.data = y.raw.data, "output overlaps features"),
        (|m, _| m.raw.state[2] += 1, "map was not made by tenon_sparse_map_build"),
        (|m, _| m.raw.bytes -= 1, "; this map needs"),
        (|m, _| m.raw.data = std::ptr::null_mut(), "its data is null"),
    ];
    for (spoil, text) in refusals {
        let mut bench = Bench::new(device, Contiguous);
        let mut map = bench.map(&sites(&bench), &window(&TABLE[0]), None).unwrap();
        let ones = |shape| bench.place(&Array::full(shape, 1.0), DType::F32);
        let mut tensors = [ones(&[3, 4]), ones(&[6, 3, 3, 3, 4]), bench.poisoned(&[3, 6], DType::F32)];
        spoil(&mut map, &mut tensors);
        bench
            .convolve(&conv_args(&map, tensors.each_ref(), std::ptr::null(), 1))
            .expect_err(text)
            .assert_is(INVALID, text);
        assert!(tensors[2].is_untouched(), "{text}");
    }
}
