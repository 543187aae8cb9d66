//! The gradients against the float64 reference.

use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_sparse::ffi::*;
use tenon_testkit::sparse::{Case, Kind, TABLE, Values, active_connections, gradients};
use tenon_testkit::{Arrangement, Array, MASKING, Placed, Precision, Rng, on_both_devices, seeds};

use crate::fixture::{Bench, conv_args, padded};
use crate::layers::{REDUCTIONS, map_of};

on_both_devices!(
    the_table_matches_the_reference,
    random_cases_match_the_reference,
    large_layers_of_one_sign_match_the_reference,
    a_masked_feature_keeps_its_sign,
    pooling_matches_the_reference,
    reductions_match_the_reference
);

/// Rows past the counts are NaN. Bit i of `wanted` asks for gradient i.
fn check(case: &Case, values: &Values, precision: Precision, mut bench: Bench, spare: usize, wanted: u8) {
    let (dtype, map) = (precision.dtype(), map_of(&mut bench, case, values, spare));
    let mut incoming = Array::normal(&mut Rng::with_seed(5), &[values.outputs.len(), case.output_channels], 1.0, dtype);
    if values.features.values.iter().all(|&value| value >= 0.0) {
        incoming = incoming.map(f64::abs);
    }
    let mut expected = gradients(case, values, &incoming);
    expected[0] = padded(&expected[0], values.inputs.len() + spare, 0.0);
    let [features, incoming] =
        [&values.features, &incoming].map(|rows| bench.place(&padded(rows, rows.shape[0] + spare, f64::NAN), dtype));
    let weight = bench.place(&values.weight, dtype);
    let forward = tenon_sparse_conv_args {
        output: std::ptr::null(),
        ..conv_args(&map, [&features, &weight, &incoming], std::ptr::null(), case.groups)
    };
    let mut run = |threads| {
        let results: [_; 3] =
            std::array::from_fn(|i| (wanted >> i & 1 == 1).then(|| bench.poisoned(&expected[i].shape, dtype)));
        let [grad_features, grad_weight, grad_bias] = results.each_ref().map(Placed::optional);
        let args = tenon_sparse_conv_backward_args {
            forward: &forward,
            grad_output: incoming.pointer(),
            grad_features,
            grad_weight,
            grad_bias,
            ..Growable::new()
        };
        (bench.runner.raw.flags, bench.runner.raw.threads) = (precision.flags(), threads);
        bench.runner.run(tenon_sparse_conv_backward_workspace, tenon_sparse_conv_backward, &args).unwrap();
        results.map(|result| result.as_ref().map(Placed::read))
    };
    let got = run(1);
    for ((got, expected), name) in got.iter().zip(&expected).zip(["features", "weight", "bias"]) {
        got.iter().for_each(|got| {
            got.assert_close(
                expected,
                precision.tolerance(),
                &format!("{name}, {precision:?}, {spare} spare, {case:?}"),
            )
        });
    }
    assert!(run(3) == got, "other bits for {case:?}");
}

fn the_table_matches_the_reference(device: Device) {
    for (index, case) in TABLE.iter().enumerate() {
        for (turn, precision) in Precision::ALL.into_iter().enumerate() {
            let values = case.values(&mut Rng::with_seed(index as u64), precision.dtype());
            check(
                case,
                &values,
                precision,
                Bench::new(device, Arrangement::ALL[(index + turn) % 4]),
                turn % 2 * 150,
                7,
            );
        }
    }
}

fn random_cases_match_the_reference(device: Device) {
    for seed in seeds(64) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let (case, precision, arrangement) =
            (Case::random(rng), rng.choice(Precision::ALL).unwrap(), rng.choice(Arrangement::ALL).unwrap());
        check(
            &case,
            &case.values(rng, precision.dtype()),
            precision,
            Bench::new(device, arrangement),
            rng.usize(0..3) * 70,
            seed as u8 % 8,
        );
    }
}

fn a_masked_feature_keeps_its_sign(device: Device) {
    for (precision, masked) in MASKING {
        let mut values = TABLE[0].values(&mut Rng::with_seed(6), DType::F32);
        // The incoming gradient is under 8.
        values.features[[7, 0]] = if masked.is_finite() { masked / 8.0 } else { masked };
        check(&TABLE[0], &values, precision, Bench::new(device, Arrangement::Contiguous), 0, 7);
    }
}

/// Large enough for the GPU to sort both kinds of map, and for the rows to be split.
fn large_layers_of_one_sign_match_the_reference(device: Device) {
    let large =
        Case { shape: &[200, 300], kernel: &[3, 3], density: 0.5, channels: 8, output_channels: 16, ..TABLE[0] };
    for (case, precision) in
        [(large, Precision::BF16), (Case { kind: Kind::Regular, stride: [2; 4], ..large }, Precision::F32)]
    {
        let mut values = case.values(&mut Rng::with_seed(1), precision.dtype());
        values.features = values.features.map(f64::abs);
        check(&case, &values, precision, Bench::new(device, Arrangement::Contiguous), 300, 7);
    }
}

/// Whole numbers make ties common.
fn check_pooling(case: &Case, precision: Precision, mut bench: Bench) {
    let (dtype, rng, channels) = (precision.dtype(), &mut Rng::with_seed(2), case.channels);
    let values = case.values(rng, dtype);
    let (map, mut pairs, rows) =
        (map_of(&mut bench, case, &values, 3), active_connections(case, &values), values.outputs.len());
    pairs.sort_by_key(|&[_, tap, _]| tap);
    let (x, g) = (values.features.clone().map(f64::round), Array::normal(rng, &[rows, channels], 1.0, dtype));
    let [features, incoming] = [&x, &g].map(|array| bench.place(&padded(array, array.shape[0] + 3, f64::NAN), dtype));
    for (reduction, with_winners) in
        REDUCTIONS.map(|(reduction, _)| (reduction, false)).into_iter().chain([(TENON_SPARSE_REDUCE_MAX, true)])
    {
        let (output, winners) = (
            bench.poisoned(&[rows + 3, channels], dtype),
            with_winners.then(|| bench.place(&Array::full(&[rows + 3, channels], 99.0), DType::I32)),
        );
        let forward = tenon_sparse_pool_args {
            map: &*map.raw,
            features: features.pointer(),
            output: output.pointer(),
            reduction,
            winners: Placed::optional(&winners),
            ..Growable::new()
        };
        bench.runner.run(tenon_sparse_pool_forward_workspace, tenon_sparse_pool_forward, &forward).unwrap();

        let (y, mut expected, mut first) =
            (output.read(), Array::full(&[x.shape[0] + 3, channels], 0.0), Array::full(&[rows + 3, channels], -1.0));
        let mut inputs = vec![0.0; rows];
        pairs.iter().for_each(|&[.., output]| inputs[output] += 1.0);
        for (&[input, tap, output], c) in pairs.iter().flat_map(|pair| (0..channels).map(move |c| (pair, c))) {
            if reduction != TENON_SPARSE_REDUCE_MAX
                || (x[[input, c]] == y[[output, c]] && (!with_winners || first[[output, c]] < 0.0))
            {
                expected[[input, c]] +=
                    g[[output, c]] / if reduction == TENON_SPARSE_REDUCE_MEAN { inputs[output] } else { 1.0 };
                first[[output, c]] = tap as f64;
            }
        }
        assert!(winners.as_ref().is_none_or(|winners| winners.read() == first), "other winners for {case:?}");
        if with_winners {
            output.write(&y.clone().map(|_| f64::NAN));
            let selection = tenon_sparse_pool_args { reduction: TENON_SPARSE_REDUCE_WINNER, ..forward };
            bench.runner.run(tenon_sparse_pool_forward_workspace, tenon_sparse_pool_forward, &selection).unwrap();
            assert!(output.read() == y, "other values at the winners for {case:?}");
        }
        let result = bench.poisoned(&expected.shape, dtype);
        let args = tenon_sparse_pool_backward_args {
            forward: &forward,
            grad_output: incoming.pointer(),
            grad_features: result.pointer(),
            ..Growable::new()
        };
        bench.runner.run(tenon_sparse_pool_backward_workspace, tenon_sparse_pool_backward, &args).unwrap();
        result.read().assert_close(&expected, precision.tolerance(), &format!("reduction {reduction}, {case:?}"));
    }
}

fn pooling_matches_the_reference(device: Device) {
    for (index, case) in TABLE.iter().enumerate() {
        check_pooling(case, Precision::ALL[index % 5], Bench::new(device, Arrangement::ALL[index % 4]));
    }
}

fn reductions_match_the_reference(device: Device) {
    for (index, (reduction, reduce)) in REDUCTIONS.into_iter().cycle().take(6).enumerate() {
        let (rng, precision, mut bench) =
            (&mut Rng::with_seed(3), Precision::ALL[index % 5], Bench::new(device, Arrangement::ALL[index % 4]));
        let (rows, count, outputs, dtype) = (700, 650, 40, precision.dtype());
        let owners = Array::from_fn(&[rows], |_| rng.i32(-2..42).into());
        let (x, g) =
            (Array::normal(rng, &[rows, 5], 1.0, dtype).map(f64::round), Array::normal(rng, &[outputs, 5], 1.0, dtype));
        let (mut y, mut expected) = (Array::full(&g.shape, 0.0), Array::full(&x.shape, 0.0));
        for (output, c) in (0..outputs * 5).map(|i| (i / 5, i % 5)) {
            let own: Vec<_> = (0..count).filter(|&row| owners[[row]] == output as f64).collect();
            y[[output, c]] = reduce(&own.iter().map(|&row| x[[row, c]]).collect::<Vec<_>>());
            let first = own.iter().find(|&&row| x[[row, c]] == y[[output, c]]);
            for row in own.iter().filter(|&row| reduction != TENON_SPARSE_REDUCE_MAX || Some(row) == first) {
                expected[[*row, c]] =
                    g[[output, c]] / if reduction == TENON_SPARSE_REDUCE_MEAN { own.len() as f64 } else { 1.0 };
            }
        }
        let integers = [&owners, &Array::full(&[1], count as f64)].map(|array| bench.place(array, DType::I32));
        let floats = [&x, &y, &g, &Array::full(&x.shape, f64::NAN)].map(|array| bench.place(array, dtype));
        let ([owners, count], [features, output, grad_output, grad_features]) =
            (integers.each_ref().map(Placed::pointer), floats.each_ref().map(Placed::pointer));
        let args = tenon_sparse_reduce_backward_args {
            owners,
            count,
            features,
            output,
            grad_output,
            grad_features,
            reduction,
            ..Growable::new()
        };
        bench.runner.run(tenon_sparse_reduce_backward_workspace, tenon_sparse_reduce_backward, &args).unwrap();
        floats[3].read().assert_close(&expected, precision.tolerance(), &format!("reduction {reduction}"));
    }
}

pub fn run_every_kernel(case: &Case) {
    let bench = || Bench::new(Device::Cuda(0), Arrangement::Contiguous);
    for (precision, channels) in Precision::ALL.into_iter().zip([16, 64, 128, 24, 8]) {
        let case = Case { channels, output_channels: channels, kernel: &[1, 1, 3], ..*case };
        check(&case, &case.values(&mut Rng::with_seed(4), precision.dtype()), precision, bench(), 1, 7);
    }
    check_pooling(case, Precision::F32, bench());
}
