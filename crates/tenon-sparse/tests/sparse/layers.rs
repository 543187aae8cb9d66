//! Every kind of layer, on every route, against the dense float64 reference.

use tenon_core::Problem;
use tenon_core::cpu::Isa;
use tenon_core::ffi::Growable;
use tenon_core::{Activation, DType, Device};
use tenon_cuda::Limits;
use tenon_cuda::tiles::{Math, Split};
use tenon_sparse::check::Conv;
use tenon_sparse::ffi::*;
use tenon_sparse::plan::{ConvPlan, Route};
use tenon_testkit::sparse::{Case, Kind, TABLE, Values, convolve, pool};
use tenon_testkit::{Arrangement, Array, EpilogueCase, MASKING, Precision, Rng, on_both_devices, seeds};

use crate::fixture::{Bench, Map, conv_args, padded, window};

on_both_devices!(
    the_table_matches_the_reference,
    random_cases_match_the_reference,
    a_masked_feature_keeps_its_sign,
    wide_layers_take_every_epilogue,
    features_may_start_inside_a_chunk,
    pooling_matches_the_reference,
    a_large_map_matches_the_reference_and_repeats_its_bits,
    an_unbounded_grid_is_a_shifted_bounded_one
);

type Reduce = fn(&[f64]) -> f64;

pub const REDUCTIONS: [(i32, Reduce); 3] = [
    (TENON_SPARSE_REDUCE_SUM, |values| values.iter().sum()),
    (TENON_SPARSE_REDUCE_MEAN, |values| values.iter().sum::<f64>() / values.len() as f64),
    (TENON_SPARSE_REDUCE_MAX, |values| {
        values.iter().copied().reduce(|a, b| if a.is_nan() || a > b { a } else { b }).unwrap()
    }),
];

/// The case's map, with `spare` rows past each count. Sites that Tenon finds must be the reference's, in order.
pub fn map_of(bench: &mut Bench, case: &Case, values: &Values, spare: usize) -> Map {
    let input = bench.sites(&values.inputs, spare, case.batch, &case.input_shape());
    let output = match case.kind {
        Kind::Submanifold => None,
        Kind::Inverse => Some(bench.sites(&values.outputs, spare, case.batch, case.shape)),
        _ => {
            let (shape, most) = Bench::output_shape(&input, &window(case)).unwrap();
            assert!(shape == case.output_shape() && most >= values.outputs.len(), "{case:?}");
            let found = bench.find_sites(&input, &window(case), Some(values.outputs.len() + spare)).unwrap();
            assert!(found.read() == values.outputs, "other output sites for {case:?}");
            Some(found)
        }
    };
    let map = bench.map(&input, &window(case), output.as_ref()).unwrap();
    bench.check().unwrap();
    map
}

/// Returns the planner's result.
fn check_every_route(case: &Case, values: &Values, precision: Precision, mut bench: Bench, spare: usize) -> Array {
    let (dtype, device, rows) = (precision.dtype(), bench.runner.device, values.outputs.len() + spare);
    let (map, expected) = (map_of(&mut bench, case, values, spare), padded(&convolve(case, values), rows, 0.0));
    let features = bench.place(&padded(&values.features, values.inputs.len() + spare, f64::NAN), dtype);
    let (weight, output, mut epilogue) =
        (bench.place(&values.weight, dtype), bench.poisoned(&expected.shape, dtype), values.epilogue.clone());
    epilogue.residual = epilogue.residual.map(|residual| padded(&residual, rows, f64::NAN));
    let epilogue = epilogue.place(device, bench.arrangement);
    let (args, arrangement) =
        (conv_args(&map, [&features, &weight, &output], &*epilogue.raw, case.groups), bench.arrangement);
    let check = |route: &dyn std::fmt::Debug| {
        let (got, what) =
            (output.read(), format!("{route:?}, {precision:?}, {arrangement:?}, {spare} spare, {case:?}"));
        got.assert_close(&expected, precision.tolerance(), &what);
        assert!(got.values[values.outputs.len() * case.output_channels..].iter().all(|&value| value == 0.0), "{what}");
        output.write(&Array::full(&expected.shape, f64::NAN));
        got
    };

    bench.runner.raw.flags = precision.flags();
    bench.convolve(&args).unwrap();
    // SAFETY: the arguments name the tensors above.
    let (planned, conv) = (check(&"planned"), unsafe { Conv::check(&args) }.unwrap());
    bench.runner.run_with_kept_weights(conv, &weight);
    assert_eq!(check(&"kept weights").values, planned.values);
    if device == Device::Cpu {
        for isa in Isa::available() {
            bench.runner.run_with_isa(&conv, isa);
            check(&isa);
        }
        return planned;
    }
    let allow_tf32 = precision == Precision::Tf32;
    let limits = tenon_testkit::gpu::limits();
    let widths = Math::of(dtype, allow_tf32).into_iter().flat_map(|math| math.widths(&limits));
    let splits = |width| [1, 2 + width / 32 % 3].into_iter().flat_map(|parts| Split::ways(parts, &limits));
    let tiled = widths.flat_map(|width| splits(width).map(move |split| Route::Tiled { width, split }));
    let narrow =
        [16, 32].map(|width| Route::Narrow { width }).into_iter().filter(|_| Route::narrow_serves(&conv, &limits));
    let staged = Math::of(dtype, allow_tf32).into_iter().flat_map(|math| {
        let ways = [false, true].into_iter().take(math.passes());
        Route::staged_widths(&conv, math, &limits)
            .flat_map(move |width| ways.clone().map(move |plain| Route::Staged { width, plain }))
    });
    for route in staged.chain(tiled).chain(narrow).chain([Route::Direct]) {
        let exec = bench.runner.exec();
        // So small a GPU sorts the rows of a map that has a few tiles.
        _ = bench.runner.run_plan(&conv, |layout| {
            ConvPlan::new(&conv, &exec, route, &Limits { multiprocessors: 1, ..limits }, layout)
        });
        check(&route);
    }
    planned
}

fn the_table_matches_the_reference(device: Device) {
    for (index, case) in TABLE.iter().enumerate() {
        for (turn, precision) in Precision::ALL.into_iter().enumerate() {
            let (values, arrangement) = (
                case.values(&mut Rng::with_seed(index as u64), precision.dtype()),
                Arrangement::ALL[(index + turn) % 4],
            );
            check_every_route(case, &values, precision, Bench::new(device, arrangement), turn % 2 * 150);
        }
    }
}

fn random_cases_match_the_reference(device: Device) {
    for seed in seeds(80) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let (case, precision, arrangement) =
            (Case::random(rng), rng.choice(Precision::ALL).unwrap(), rng.choice(Arrangement::ALL).unwrap());
        check_every_route(
            &case,
            &case.values(rng, precision.dtype()),
            precision,
            Bench::new(device, arrangement),
            rng.usize(0..3) * 70,
        );
    }
}

fn a_masked_feature_keeps_its_sign(device: Device) {
    let case = Case { channels: 16, output_channels: 24, epilogue: Default::default(), ..TABLE[0] };
    for (precision, masked) in MASKING {
        let mut values = case.values(&mut Rng::with_seed(6), DType::F32);
        values.weight = values.weight.map(|weight| weight / 64.0);
        values.features[[7, 3]] = masked;
        let got = check_every_route(&case, &values, precision, Bench::new(device, Arrangement::Contiguous), 0);
        assert!(got.values.iter().any(|&value| value > 1e30) && !got.values.iter().any(|value| value.is_nan()));
    }
}

/// On several tiles, with stages that hold the ends of two taps, and a last tile of channels that is not full.
fn wide_layers_take_every_epilogue(device: Device) {
    let activations = [Activation::Relu, Activation::LeakyRelu(0.2), Activation::Silu];
    for (index, precision) in Precision::ALL.into_iter().enumerate() {
        for (activation, groups) in activations.into_iter().zip([1, 2, 1]) {
            let epilogue = EpilogueCase { wide: index % 2 == groups % 2, ..EpilogueCase::all(activation) };
            let (channels, output_channels) = (40 * groups, 136 * groups);
            let case =
                Case { shape: &[12, 12, 12], density: 0.15, channels, output_channels, groups, epilogue, ..TABLE[0] };
            let values = case.values(&mut Rng::with_seed(7), precision.dtype());
            assert!(values.outputs.len() > 3 * 128);
            check_every_route(&case, &values, precision, Bench::new(device, Arrangement::Contiguous), 140);
        }
    }
}

/// Rows without gaps, and a slice of wider ones.
fn features_may_start_inside_a_chunk(device: Device) {
    let case = Case { channels: 16, output_channels: 24, epilogue: Default::default(), ..TABLE[0] };
    let values = case.values(&mut Rng::with_seed(5), DType::F16);
    let (expected, rows) = (convolve(&case, &values), values.inputs.len());
    for pitch in [16, 24] {
        let mut bench = Bench::new(device, Arrangement::Contiguous);
        let shifted = |i: usize| i.checked_sub(1).filter(|i| i % pitch < 16 && i / pitch < rows);
        let stored = Array::from_fn(&[rows + 1, pitch], |i| {
            shifted(i).map_or(f64::NAN, |i| values.features.values[i / pitch * 16 + i % pitch])
        });
        let (map, mut features) = (map_of(&mut bench, &case, &values, 0), bench.place(&stored, DType::F16));
        features.shape.copy_from_slice(&[rows as i64, 16]);
        (features.raw.data, features.raw.strides) = (features.raw.data.wrapping_byte_add(2), features.strides.as_ptr());
        let (weight, output) = (bench.place(&values.weight, DType::F16), bench.poisoned(&expected.shape, DType::F16));
        bench.convolve(&conv_args(&map, [&features, &weight, &output], std::ptr::null(), 1)).unwrap();
        output.read().assert_close(&expected, Precision::F16.tolerance(), &format!("pitch {pitch}"));
    }
}

/// Large enough for the GPU to sort the rows, and for the CPU to use several threads.
fn a_large_map_matches_the_reference_and_repeats_its_bits(device: Device) {
    let large =
        Case { shape: &[200, 300], kernel: &[5, 5], density: 0.22, channels: 8, output_channels: 8, ..TABLE[0] };
    for case in [large, Case { kind: Kind::Regular, kernel: &[3, 2], stride: [2, 1, 1, 1], ..large }] {
        let values = case.values(&mut Rng::with_seed(1), DType::F32);
        assert!(values.outputs.len() > 25_000);
        let run =
            || check_every_route(&case, &values, Precision::F32, Bench::new(device, Arrangement::Contiguous), 300);
        assert!(run() == run());
        for arrangement in [Arrangement::Contiguous, Arrangement::ALL[2]] {
            let values = case.values(&mut Rng::with_seed(1), DType::F16);
            check_every_route(&case, &values, Precision::F16, Bench::new(device, arrangement), 300);
        }
    }
}

fn check_pooling(case: &Case, precision: Precision, mut bench: Bench) {
    let (dtype, spare) = (precision.dtype(), 3);
    let mut values = case.values(&mut Rng::with_seed(2), dtype);
    values.features.values.iter_mut().take(1).for_each(|value| *value = f64::NAN);
    let map = map_of(&mut bench, case, &values, spare);
    let features = bench.place(&padded(&values.features, values.inputs.len() + spare, f64::NAN), dtype);
    for (reduction, reduce) in REDUCTIONS {
        let expected = padded(&pool(case, &values, reduce), values.outputs.len() + spare, 0.0);
        let output = bench.poisoned(&expected.shape, dtype);
        let args = tenon_sparse_pool_args {
            map: &*map.raw,
            features: features.pointer(),
            output: output.pointer(),
            reduction,
            ..Growable::new()
        };
        bench.runner.run(tenon_sparse_pool_forward_workspace, tenon_sparse_pool_forward, &args).unwrap();
        let tolerance = if reduction == TENON_SPARSE_REDUCE_MAX { 0.0 } else { precision.tolerance() };
        output.read().assert_close(&expected, tolerance, &format!("reduction {reduction}, {case:?}"));
    }
}

fn pooling_matches_the_reference(device: Device) {
    for (index, case) in TABLE.iter().enumerate() {
        check_pooling(case, Precision::ALL[index % 5], Bench::new(device, Arrangement::ALL[index % 4]));
    }
}

fn an_unbounded_grid_is_a_shifted_bounded_one(device: Device) {
    // No input is near the far edge, and the shift makes room at the near one, so the bounds cut nothing off.
    let case = Case { shape: &[12, 12, 12], ..TABLE[1] };
    let values = Case { shape: &[9, 9, 9], ..case }.values(&mut Rng::with_seed(3), DType::F32);
    let outputs = tenon_testkit::sparse::output_sites(&case, &values.inputs);
    let values = Values { outputs, ..values };
    for shift in [-4, -(1 << 17), (1 << 17) - 8] {
        let shifted = |sites: &[Vec<i64>], by: i64| {
            sites.iter().map(|s| vec![s[0], s[1] + by, s[2] + by, s[3] + by]).collect::<Vec<_>>()
        };
        let mut bench = Bench::new(device, Arrangement::Contiguous);
        let input = bench.sites(&shifted(&values.inputs, shift), 0, 1000, &[0; 3]);
        let found = bench.find_sites(&input, &window(&case), Some(values.outputs.len())).unwrap();
        assert!(found.read() == shifted(&values.outputs, shift / 2));
        let (map, expected) = (bench.map(&input, &window(&case), Some(&found)).unwrap(), convolve(&case, &values));
        let [features, weight, output] = [&values.features, &values.weight, &Array::full(&expected.shape, f64::NAN)]
            .map(|a| bench.place(a, DType::F32));
        bench.convolve(&conv_args(&map, [&features, &weight, &output], std::ptr::null(), 1)).unwrap();
        bench.check().unwrap();
        output.read().assert_close(&expected, 1e-5, "unbounded");
    }
}

/// Short enough for racecheck, and long enough for the weight slots to be reused.
#[test]
#[ignore = "needs a GPU"]
fn gpu_every_kernel_runs_once() {
    let bench = || Bench::new(Device::Cuda(0), Arrangement::Contiguous);
    let case = Case { batch: 1, shape: &[4, 4, 4], density: 0.7, ..TABLE[1] };
    for precision in Precision::ALL {
        check_every_route(&case, &case.values(&mut Rng::with_seed(4), precision.dtype()), precision, bench(), 1);
    }
    check_pooling(&case, Precision::F32, bench());
    crate::backward::run_every_kernel(&case);
    crate::octree::check_random_tree(Device::Cuda(0), 1, 300);
    crate::octree::check_interpolation(Device::Cuda(0), 1, 200);
    crate::voxelize::check_random_scan(Device::Cuda(0), 0, 1500);
    crate::dense::check_round_trip(bench(), DType::F32, &[5, 6]);
}
