//! Inputs that crash or mislead other implementations.

use tenon_core::{Activation, DType, Device};
use tenon_testkit::Arrangement::{ChannelsLast, Contiguous};
use tenon_testkit::deform::{Case, Offsets, reference};
use tenon_testkit::{Array, EpilogueCase, MASKING, Placed, Precision, Rng, on_both_devices};

use crate::fixture::Fixture;
use crate::routes::{check_every_route, run_every_route};

on_both_devices!(
    a_nan_offset_spoils_only_its_pixel,
    a_nan_pixel_stays_in_its_group,
    a_masked_pixel_keeps_its_sign,
    a_huge_offset_samples_zero,
    a_small_offset_survives_on_a_wide_row,
    a_placeholder_mask_means_no_mask,
    the_residual_may_be_the_output,
    a_row_of_millions_of_pixels_works,
    the_same_call_gives_the_same_bits
);

const DENSE: Case = Case::new("dense", [2, 16, 8, 7, 9]);
const DEPTHWISE: Case = Case { groups: 16, ..Case::new("depthwise", [2, 16, 16, 7, 9]) };

fn a_nan_offset_spoils_only_its_pixel(device: Device) {
    for (case, precision) in
        [DENSE, DEPTHWISE].into_iter().flat_map(|case| Precision::ALL.map(|precision| (case, precision)))
    {
        for channel in [0, 17] {
            let case = Case { epilogue: EpilogueCase::all(Activation::Relu), ..case };
            let mut values = case.values(&mut Rng::with_seed(3), precision.dtype());
            values.offset[[1, channel, 3, 4]] = f64::NAN;
            assert_eq!(
                reference(&case, &values).values.iter().filter(|value| value.is_nan()).count(),
                case.output_channels
            );
            check_every_route(&case, &values, precision, device, [Contiguous; 2]);
        }
    }
}

fn a_nan_pixel_stays_in_its_group(device: Device) {
    for case in [Case { groups: 4, ..DENSE }, DEPTHWISE] {
        let mut values = case.values(&mut Rng::with_seed(4), DType::F32);
        values.input[[0, 5, 0, 0]] = f64::NAN;
        check_every_route(&case, &values, Precision::F32, device, [Contiguous; 2]);
    }
}

fn a_masked_pixel_keeps_its_sign(device: Device) {
    let case = Case { epilogue: EpilogueCase::all(Activation::Relu), ..DENSE };
    for (precision, masked) in MASKING {
        let mut values = case.values(&mut Rng::with_seed(11), DType::F32);
        // Small enough for no sum to overflow, and with no mask of the other sign to turn an infinity round.
        values.weight = values.weight.map(|weight| weight / 64.0);
        values.mask = values.mask.map(|mask| mask.map(|value| value.abs().min(1.0)));
        values.input[[1, 5, 3, 4]] = masked;
        let expected = reference(&case, &values);
        assert!(expected.values.iter().any(|&value| value > 1e30));
        check_every_route(&case, &values, precision, device, [Contiguous; 2]);
    }
}

fn a_huge_offset_samples_zero(device: Device) {
    for (case, precision) in
        [DENSE, DEPTHWISE].into_iter().flat_map(|case| Precision::ALL.map(|precision| (case, precision)))
    {
        let mut values = case.values(&mut Rng::with_seed(5), precision.dtype());
        let huge = [65000.0, -65000.0, 3e9, -3e9, 1e30, -1e30, f64::INFINITY, f64::NEG_INFINITY, 4294967296.0];
        values.offset = Array::from_fn(&values.offset.shape, |i| huge[i % 9 * (i / 63 % 2)]).rounded(precision.dtype());
        // Reading any pixel, even with weight zero, would show.
        values.input = values.input.map(|_| f64::NAN);
        run_every_route(&case, &values, precision, device, [Contiguous; 2], |got, what| {
            assert!(got.values.iter().all(|&value| value == 0.0), "{what}");
        });
    }
}

fn a_small_offset_survives_on_a_wide_row(device: Device) {
    let row = Case::new("wide row", [1, 1, 1, 1, 2600]);
    let case = Case { kernel: [1, 1], pad_begin: [0; 2], pad_end: [0; 2], mask: false, ..row };
    for (precision, offset) in [(Precision::F16, 0.25), (Precision::BF16, 0.25), (Precision::F32, f64::from(0.1f32))] {
        let mut values = case.values(&mut Rng::with_seed(6), precision.dtype());
        values.input = Array::from_fn(&values.input.shape, |x| (x % 2) as f64);
        values.weight = Array::full(&[1; 4], 1.0);
        values.offset = Array::from_fn(&values.offset.shape, |i| if i < 2600 { 0.0 } else { offset });
        let expected = Array::from_fn(&case.output_shape(), |x| if x % 2 == 0 { offset } else { 1.0 - offset });
        run_every_route(&case, &values, precision, device, [Contiguous; 2], |got, what| {
            got.assert_close(&expected, 1e-6, what)
        });
    }
}

fn a_placeholder_mask_means_no_mask(device: Device) {
    let case = Case { mask: false, ..DENSE };
    let values = case.values(&mut Rng::with_seed(7), DType::F32);
    for columns in [0, 1] {
        let mut fixture = Fixture::new(&case, &values, Precision::F32, device, [Contiguous; 2]);
        let placeholder = Placed::poisoned(&[case.batch, columns], DType::F64, Device::Cpu, Contiguous);
        fixture.args.mask = placeholder.pointer();
        fixture.run().unwrap().assert_close(&reference(&case, &values), 1e-5, "placeholder");
    }
}

fn the_residual_may_be_the_output(device: Device) {
    let case = Case { epilogue: EpilogueCase::all(Activation::Selu), ..DENSE };
    let values = case.values(&mut Rng::with_seed(8), DType::F32);
    for arrangement in [Contiguous, ChannelsLast] {
        let mut fixture = Fixture::new(&case, &values, Precision::F32, device, [arrangement; 2]);
        fixture.output.write(values.epilogue.residual.as_ref().unwrap());
        fixture.epilogue.raw.residual = fixture.output.pointer();
        fixture.run().unwrap().assert_close(&reference(&case, &values), 1e-5, "in place");
    }
}

/// Past the extent that the packed GPU kernels take, and past 2^22, where float32 keeps only half pixels.
fn a_row_of_millions_of_pixels_works(device: Device) {
    let row = Case::new("long row", [1, 2, 2, 1, 5_000_000]);
    let case = Case {
        kernel: [1, 3],
        stride: [1, 1000],
        pad_begin: [0, 1],
        pad_end: [0, 1],
        offsets: Offsets::Normal(0.3),
        ..row
    };
    let values = case.values(&mut Rng::with_seed(9), DType::F32);
    let got = Fixture::new(&case, &values, Precision::F32, device, [Contiguous; 2]).run().unwrap();
    got.assert_close(&reference(&case, &values), 1e-5, "long row");
}

fn the_same_call_gives_the_same_bits(device: Device) {
    let case = Case::new("repeat", [1, 128, 96, 12, 39]);
    let values = case.values(&mut Rng::with_seed(10), DType::F32);
    let mut fixture = Fixture::new(&case, &values, Precision::F32, device, [Contiguous; 2]);
    let first = fixture.run().unwrap();
    for threads in 1..6 {
        fixture.runner.raw.threads = threads;
        fixture.output.write(&first.clone().map(|_| f64::NAN));
        assert!(fixture.run().unwrap() == first, "with {threads} threads");
    }
}
