//! cdist and its gradients against float64.

use tenon_core::Problem;
use tenon_core::abi::{TENON_ERROR_INVALID_ARGUMENT as INVALID, TENON_ERROR_UNSUPPORTED};
use tenon_core::cpu::Isa;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_distance::check::Cdist;
use tenon_distance::ffi::*;
use tenon_testkit::distance::{Metric, hard_rows};
use tenon_testkit::{Arrangement, Array, Placed, Precision, Rng, Runner, on_both_devices, seeds};

on_both_devices!(
    random_cases_match_float64,
    wide_rows_near_and_far_match_float64,
    long_rows_of_equal_terms_stay_accurate,
    extreme_values_give_the_true_distance,
    bad_arguments_are_named
);

pub const EDGES: [usize; 12] = [0, 1, 3, 17, 31, 33, 63, 65, 127, 128, 129, 257];

/// The promise: 2e-5 relatively in float32, so equal rows give exactly 0; for cosine, 1e-6 absolutely.
#[track_caller]
pub fn assert_distance(got: f64, expected: f64, metric: Metric, dtype: DType) {
    let scale = if dtype == DType::F64 { 1e-7 } else { 1.0 };
    let slack = scale * if metric == Metric::Cosine { 1e-6 } else { 2e-5 * expected };
    let bounds = Array { shape: vec![2], values: vec![expected - slack, expected + slack] }.rounded(dtype).values;
    assert!(
        (bounds[0]..=bounds[1]).contains(&got) || got == expected || (got.is_nan() && expected.is_nan()),
        "{metric:?}, {dtype}: {got} is not {expected}"
    );
}

/// The rows of each pair of a broadcast, in the order of the result. Arrays are [2 or 1, 3 or 1, rows, width].
fn pairs(a: &Array, b: &Array) -> (Vec<usize>, Vec<[usize; 2]>) {
    let leading = |axis: usize| if a.shape[axis] == 1 { b.shape[axis] } else { a.shape[axis] };
    let shape = vec![leading(0), leading(1), a.shape[2], b.shape[2]];
    let row = |x: &Array, i: &[i64], row: i64| {
        ((i[0] as usize % x.shape[0] * x.shape[1] + i[1] as usize % x.shape[1]) * x.shape[2] + row as usize)
            * x.shape[3]
    };
    let all = tenon_testkit::sparse::indices(&shape.iter().map(|&size| size as i64).collect::<Vec<_>>());
    (shape, all.iter().map(|i| [row(a, i, i[2]), row(b, i, i[3])]).collect())
}

pub fn check(
    device: Device,
    metric: Metric,
    dtype: DType,
    [a, b]: [&Array; 2],
    arrangement: Arrangement,
    with_gradients: bool,
) {
    let ((shape, pairs), width, (code, p), mut runner) =
        (pairs(a, b), a.shape[3], metric.to_abi(), Runner::new(device, 0));
    let (rows, real) = (
        |[i, j]: [usize; 2]| (&a.values[i..i + width], &b.values[j..j + width]),
        if dtype == DType::F64 { dtype } else { DType::F32 },
    );
    let ([x1, x2], expected) =
        ([a, b].map(|x| Placed::new(x, dtype, device, arrangement)), pairs.iter().map(|&pair| rows(pair)));
    let expected: Vec<f64> = expected.map(|(a, b)| metric.between(a, b)).collect();
    let outputs = [if dtype.is_half() { dtype } else { real }, real]
        .map(|dtype| (Placed::poisoned(&shape, dtype, device, arrangement), dtype));
    for (output, dtype) in &outputs {
        let args = tenon_distance_cdist_args {
            x1: x1.pointer(),
            x2: x2.pointer(),
            output: output.pointer(),
            metric: code,
            p,
            ..Growable::new()
        };
        let compare = || {
            output
                .read()
                .values
                .iter()
                .zip(&expected)
                .for_each(|(&got, &expected)| assert_distance(got, expected, metric, *dtype))
        };
        runner.run(tenon_distance_cdist_forward_workspace, tenon_distance_cdist_forward, &args).unwrap();
        compare();
        for isa in Isa::available().into_iter().filter(|_| device == Device::Cpu) {
            output.write(&Array::full(&shape, -1.0));
            // SAFETY: the arguments name the tensors above.
            runner.run_with_isa(&unsafe { Cdist::check(&args) }.unwrap(), isa);
            compare();
        }
    }
    if !with_gradients {
        return;
    }

    let (incoming, mut sums) =
        (Array::normal(&mut Rng::with_seed(1), &shape, 1.0, real), [a, b].map(|x| Array::full(&x.shape, 0.0)));
    for (&pair, g) in pairs.iter().zip(&incoming.values) {
        let (a, b) = rows(pair);
        for (side, slopes) in [metric.slopes(a, b), metric.slopes(b, a)].into_iter().enumerate() {
            sums[side].values[pair[side]..].iter_mut().zip(slopes).for_each(|(sum, slope)| *sum += g * slope);
        }
    }
    let (incoming, gradients) = (
        Placed::new(&incoming, real, device, arrangement),
        [a, b].map(|x| Placed::poisoned(&x.shape, dtype, device, arrangement)),
    );
    let args = tenon_distance_cdist_backward_args {
        x1: x1.pointer(),
        x2: x2.pointer(),
        distances: outputs[1].0.pointer(),
        grad_distances: incoming.pointer(),
        grad_x1: gradients[0].pointer(),
        grad_x2: gradients[1].pointer(),
        metric: code,
        p,
        ..Growable::new()
    };
    let mut run = || {
        for (gradient, x) in gradients.iter().zip([a, b]) {
            gradient.write(&Array::full(&x.shape, f64::NAN));
        }
        runner.run(tenon_distance_cdist_backward_workspace, tenon_distance_cdist_backward, &args).unwrap();
        gradients.each_ref().map(Placed::read)
    };
    let (first, tolerance) =
        (run(), Precision::ALL.into_iter().find(|precision| precision.dtype() == dtype).unwrap().tolerance());
    first
        .iter()
        .zip(sums)
        .for_each(|(got, expected)| got.assert_close(&expected, tolerance, &format!("{metric:?}, {dtype}, {shape:?}")));
    assert!(run() == first, "the gradients changed");
}

fn random_cases_match_float64(device: Device) {
    for seed in seeds(120) {
        println!("seed {seed}");
        let (rng, metric) = (&mut Rng::with_seed(seed), Metric::FLOAT[seed as usize % 10]);
        let dtype = [DType::F32, DType::F64, DType::F32, DType::F16, DType::F32, DType::BF16][seed as usize / 10 % 6];
        let (width, batched) = (rng.choice([0, 2, 3, 4, 5, 16, 31, 130, 300]).unwrap(), rng.u8(0..3) == 0);
        let mut shape = || {
            let mut leading = |size| if batched && rng.bool() { size } else { 1 };
            [
                leading(2),
                leading(3),
                rng.choice(EDGES.into_iter().take(if batched || width > 100 { 8 } else { 12 })).unwrap(),
                width,
            ]
        };
        let (shapes, spread) = ([shape(), shape()], if seed % 3 == 0 && !dtype.is_half() { 1000.0 } else { 0.0 });
        let a = hard_rows(rng, &shapes[0], dtype, spread, &[]);
        let b = hard_rows(rng, &shapes[1], dtype, spread, &a.values);
        // Only distances are compared where float32 unit rows are nearly parallel, or the gradient overflows float16.
        let limited = (metric == Metric::Cosine && spread > 0.0 && dtype != DType::F64)
            || (metric == Metric::Norm(0.1) && dtype == DType::F16);
        check(device, metric, dtype, [&a, &b], rng.choice(Arrangement::ALL).unwrap(), !limited);
    }
}

/// What tensor cores take on a GPU: no doubtful pairs, a few, whole tiles of them, and sums of one sign.
fn wide_rows_near_and_far_match_float64(device: Device) {
    for seed in seeds(16) {
        println!("seed {seed}");
        let (rng, metric) = (&mut Rng::with_seed(seed), [Metric::Norm(2.0), Metric::Squared][seed as usize / 8]);
        let (width, dtype) =
            (rng.choice([32, 33, 100, 128, 259, 1024]).unwrap(), if seed % 8 == 4 { DType::F16 } else { DType::F32 });
        let (spread, batch) = ([0.0, 1.5, 1000.0, 0.0][seed as usize % 4], rng.usize(1..3));
        let shapes =
            [batch, rng.usize(1..=batch)].map(|batch| [batch, 1, rng.choice([64, 127, 129, 257]).unwrap(), width]);
        let a = hard_rows(rng, &shapes[0], dtype, spread, &[]);
        let b = hard_rows(rng, &shapes[1], dtype, spread, &a.values);
        let [a, b] = [a, b].map(|rows| if seed % 4 == 3 { rows.map(f64::abs) } else { rows });
        check(device, metric, dtype, [&a, &b], rng.choice(Arrangement::ALL).unwrap(), true);
    }
    let mut rows = Array::normal(&mut Rng::with_seed(0), &[1, 1, 70, 40], 1.0, DType::F32);
    for (row, factor) in [1e-25, 1e-25, 1e20, f64::NAN].into_iter().enumerate() {
        rows.values[40 * row..][..40].iter_mut().for_each(|value| *value *= factor);
    }
    let rows = rows.rounded(DType::F32);
    check(device, Metric::Norm(2.0), DType::F32, [&rows, &rows], Arrangement::Contiguous, false);
}

/// Every rounding of such a sum goes the same way.
fn long_rows_of_equal_terms_stay_accurate(device: Device) {
    for width in [256, 257, 40_000] {
        let [a, b] = [0.1, -0.7]
            .map(|step| Array::from_fn(&[1, 1, 6, width], |i| 0.3 + step * (i / width) as f64).rounded(DType::F32));
        for metric in Metric::FLOAT.into_iter().filter(|&metric| metric != Metric::Norm(0.1) || width < 1000) {
            check(device, metric, DType::F32, [&a, &b], Arrangement::Contiguous, false);
        }
    }
}

fn extreme_values_give_the_true_distance(device: Device) {
    let rows = [
        [0.0, 0.0],
        [3.0, 0.1],
        [1e20, -2e20],
        [3e-25, 4e-25],
        [3e-25, 5e-25],
        [f64::NAN, 1.0],
        [512695.0, 0.0],
        [512804.0, 0.0],
    ];
    for width in [2, 300] {
        let a = Array::from_fn(&[1, 1, rows.len(), width], |i| rows[i / width].get(i % width).copied().unwrap_or(0.0))
            .rounded(DType::F32);
        let infinite = Array::from_fn(&[1, 1, 1, width], |i| if i == 0 { f64::INFINITY } else { 0.0 });
        for metric in Metric::FLOAT {
            check(device, metric, DType::F32, [&a, &a], Arrangement::Contiguous, false);
            if metric != Metric::Cosine {
                check(device, metric, DType::F32, [&a, &infinite], Arrangement::Contiguous, false);
            }
        }
    }
}

fn bad_arguments_are_named(device: Device) {
    type Refusal = (fn(&mut tenon_distance_cdist_args, &mut [Placed; 3]), i32, &'static str);
    let refusals: [Refusal; 9] = [
        (|args, _| args.p = -1.0, INVALID, "cdist: p is -1; it must be from 0 to infinity"),
        (|args, _| args.p = f64::NAN, INVALID, "p is NaN"),
        (|args, _| args.metric = 0, TENON_ERROR_UNSUPPORTED, "metric is 0"),
        (|args, _| args.metric = TENON_DISTANCE_HAMMING, INVALID, "x1 is float32; it must be uint8"),
        (|_, [a, ..]| a.shape[2] = 3, INVALID, "their rows must be equally wide"),
        (
            |_, [a, ..]| a.shape[0] = 2,
            INVALID,
            "x1 has shape [2, 5, 4] and x2 [3, 6, 4]; their leading sizes must be equal or 1",
        ),
        (|_, [a, ..]| a.raw.ndim = 1, INVALID, "x1 has shape [3]; it must be [..., rows, width]"),
        (|_, [_, b, _]| b.shape[1] = 5, INVALID, "output has shape [3, 5, 6]; it must be [3, 5, 5]"),
        (|_, [a, _, d]| a.raw.data = d.raw.data, INVALID, "output overlaps x1"),
    ];
    for (spoil, status, text) in refusals {
        let mut tensors = [[3, 5, 4], [3, 6, 4], [3, 5, 6]]
            .map(|shape| Placed::poisoned(&shape, DType::F32, device, Arrangement::Contiguous));
        let [x1, x2, output] = tensors.each_ref().map(Placed::pointer);
        let mut args =
            tenon_distance_cdist_args { x1, x2, output, metric: TENON_DISTANCE_MINKOWSKI, p: 2.0, ..Growable::new() };
        spoil(&mut args, &mut tensors);
        Runner::new(device, 0)
            .run(tenon_distance_cdist_forward_workspace, tenon_distance_cdist_forward, &args)
            .expect_err(text)
            .assert_is(status, text);
        assert!(tensors[2].is_untouched(), "{text}");
    }
}

#[test]
fn a_few_wide_rows_take_workspace_of_their_own_order() {
    let [x, output] = [[10, 100_000], [10, 10]]
        .map(|shape| Placed::poisoned(&shape, DType::F32, Device::Cpu, Arrangement::Contiguous));
    let args = tenon_distance_cdist_args {
        x1: x.pointer(),
        x2: x.pointer(),
        output: output.pointer(),
        p: 2.0,
        metric: TENON_DISTANCE_MINKOWSKI,
        ..Growable::new()
    };
    let mut runner = Runner::new(Device::Cpu, 0);
    runner.raw.threads = 16;
    runner.run(tenon_distance_cdist_forward_workspace, tenon_distance_cdist_forward, &args).unwrap();
    assert!(runner.raw.workspace_bytes < 24 << 20, "{} bytes", runner.raw.workspace_bytes);
}
