//! The gradients against the float64 reference.

use tenon_core::OnCpu;
use tenon_core::Problem;
use tenon_core::abi::{TENON_ERROR_INVALID_ARGUMENT, TENON_FLAG_DETERMINISTIC};
use tenon_core::cpu::Isa;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device, Layout};
use tenon_cuda::Limits;
use tenon_cuda::OnGpu;
use tenon_deform::check::Backward;
use tenon_deform::cuda::{BackwardWork, SpreadRoute};
use tenon_deform::ffi::*;
use tenon_testkit::Arrangement::{self, Contiguous};
use tenon_testkit::deform::{Case, Offsets, TABLE, Values, gradients};
use tenon_testkit::{Array, Failure, Placed, Precision, Rng, on_both_devices, seeds};

use crate::fixture::Fixture;

on_both_devices!(
    narrow_and_wide_offset_groups_match,
    wide_layers_match,
    the_table_matches_the_reference,
    random_cases_and_subsets_match_the_reference,
    a_hundred_deterministic_runs_give_the_same_bits,
    long_sums_of_one_sign_do_not_drift,
    a_huge_offset_has_gradient_zero,
    a_nan_anywhere_stays_in_bounds,
    a_nan_gradient_stays_in_its_group,
    float16_holds_every_gradient_that_fits_it,
    small_gradients_survive_beside_large_ones,
    samples_may_all_land_in_one_cell,
    a_bad_gradient_is_named
);

const NAMES: [&str; 5] = ["input", "weight", "offset", "mask", "bias"];
const ALL: u8 = 31;

struct Pass {
    /// Its output holds the incoming gradient.
    forward: Fixture,
    results: [Option<Placed>; 5],
}

impl Pass {
    /// Bit i of `wanted` asks for gradient i.
    fn new(
        case: &Case,
        values: &Values,
        incoming: &Array,
        precision: Precision,
        device: Device,
        arrangements: [Arrangement; 2],
        wanted: u8,
    ) -> Self {
        let (forward, dtype) = (Fixture::new(case, values, precision, device, arrangements), precision.dtype());
        forward.output.write(incoming);
        let [offset_dtype, mask_dtype] = case.shift_dtypes(dtype);
        let kinds = [
            Some((&values.input.shape[..], dtype)),
            Some((&values.weight.shape, dtype)),
            Some((&values.offset.shape, offset_dtype)),
            values.mask.as_ref().map(|mask| (&mask.shape[..], mask_dtype)),
            Some((&incoming.shape[1..2], offset_dtype)),
        ];
        let results = std::array::from_fn(|i| {
            kinds[i]
                .filter(|_| wanted >> i & 1 == 1)
                .map(|(shape, dtype)| Placed::poisoned(shape, dtype, device, arrangements[1]))
        });
        Self { forward, results }
    }

    fn args(&self) -> tenon_deform_conv2d_backward_args {
        let [grad_input, grad_weight, grad_offset, grad_mask, grad_bias] =
            self.results.each_ref().map(Placed::optional);
        let (forward, grad_output) = (&self.forward.args, self.forward.output.pointer());
        tenon_deform_conv2d_backward_args {
            forward,
            grad_output,
            grad_input,
            grad_weight,
            grad_offset,
            grad_mask,
            grad_bias,
            ..Growable::new()
        }
    }

    fn problem(&self) -> Backward {
        // SAFETY: the arguments name this value's own tensors.
        unsafe { Backward::check(&self.args()) }.unwrap()
    }

    /// Reads the results, and poisons them again.
    fn take(&self) -> [Option<Array>; 5] {
        self.results.each_ref().map(|result| {
            result.as_ref().map(|placed| {
                let got = placed.read();
                placed.write(&got.clone().map(|_| f64::NAN));
                got
            })
        })
    }

    fn run(&mut self) -> Result<[Option<Array>; 5], Failure> {
        let args = self.args();
        self.forward
            .runner
            .run(tenon_deform_conv2d_backward_workspace, tenon_deform_conv2d_backward, &args)
            .map(|()| self.take())
    }
}

fn incoming(case: &Case, dtype: DType) -> Array {
    Array::normal(&mut Rng::with_seed(9), &case.output_shape(), 1.0, dtype)
}

/// With the planner's pieces, and then with each instruction set, or with small pieces in both modes.
fn check(
    case: &Case,
    values: &Values,
    incoming: &Array,
    precision: Precision,
    device: Device,
    arrangements: [Arrangement; 2],
    wanted: u8,
) {
    let (expected, mut pass) =
        (gradients(case, values, incoming), Pass::new(case, values, incoming, precision, device, arrangements, wanted));
    let compare = |got: [Option<Array>; 5], how: &str| {
        for ((got, expected), name) in got.iter().zip(&expected).zip(NAMES) {
            got.iter().for_each(|got| {
                got.assert_close(
                    expected,
                    precision.tolerance(),
                    &format!("{name}, {how}, {precision:?}, {arrangements:?}, {case:?}"),
                )
            });
        }
    };
    compare(pass.run().unwrap(), "planned");
    let problem = pass.problem();
    for isa in Isa::available().into_iter().filter(|_| device == Device::Cpu) {
        pass.forward.runner.run_with_isa(&problem, isa);
        compare(pass.take(), &format!("{isa:?}"));
    }
    for flag in [0, TENON_FLAG_DETERMINISTIC].into_iter().filter(|_| device != Device::Cpu) {
        pass.forward.runner.raw.flags |= flag;
        let (exec, pieces) =
            (pass.forward.runner.exec(), values.offset.values.len() * case.channels / case.offset_groups);
        _ = pass.forward.runner.run_plan(&problem, |layout| {
            BackwardWork::new(&problem, &exec, &tenon_testkit::gpu::limits(), pieces, layout)
        });
        compare(pass.take(), &format!("in pieces, flags {flag}"));
    }
}

fn the_table_matches_the_reference(device: Device) {
    for (index, case) in TABLE.iter().enumerate() {
        for (turn, precision) in Precision::ALL.into_iter().enumerate() {
            let values = case.values(&mut Rng::with_seed(index as u64), precision.dtype());
            check(
                case,
                &values,
                &incoming(case, precision.dtype()),
                precision,
                device,
                [Arrangement::ALL[(index + turn) % 4]; 2],
                ALL,
            );
        }
    }
}

/// Channels of an offset group, the kernel's side, the stride, and what multiplies the offsets.
const SPREADS: [(usize, usize, usize, f64, SpreadRoute); 11] = [
    (4, 3, 1, 1.0, SpreadRoute::Tiles),
    (8, 3, 1, 16.0, SpreadRoute::Tiles),
    (8, 3, 3, 1.0, SpreadRoute::Tiles),
    (12, 5, 1, 1.0, SpreadRoute::Tiles),
    (28, 1, 2, 0.0, SpreadRoute::Tiles),
    (32, 3, 1, 1.0, SpreadRoute::Cells),
    (72, 3, 2, 16.0, SpreadRoute::Cells),
    // Teams of sixteen lanes, of a warp in two slices, and cells of several rounds.
    (100, 2, 2, 1.0, SpreadRoute::Cells),
    (260, 1, 2, 1.0, SpreadRoute::Cells),
    (36, 6, 1, 0.5, SpreadRoute::Cells),
    (6, 3, 1, 1.0, SpreadRoute::Direct),
];

fn narrow_and_wide_offset_groups_match(device: Device) {
    for (precision, (channels, side, stride, scale, route)) in
        [Precision::F32, Precision::F16].into_iter().flat_map(|precision| SPREADS.map(|spread| (precision, spread)))
    {
        let case = Case {
            offset_groups: 2,
            kernel: [side; 2],
            stride: [stride; 2],
            ..Case::new("spread", [2, 2 * channels, 8, 37, 55])
        };
        let (mut values, incoming) =
            (case.values(&mut Rng::with_seed(3), precision.dtype()), incoming(&case, precision.dtype()));
        values.offset = values.offset.map(|offset| offset * scale);
        let pass = Pass::new(&case, &values, &incoming, precision, device, [Contiguous; 2], ALL);
        let plan = OnGpu::plan(&pass.problem(), &pass.forward.runner.exec(), &Limits::H100, &mut Layout::default());
        assert_eq!(plan.unwrap().spread_route(), route, "{case:?}");
        check(&case, &values, &incoming, precision, device, [Contiguous; 2], ALL);
    }
}

/// Several of the largest tiles of the weight's gradient, in two bands, with the last ones part full; and half tiles.
fn wide_layers_match(device: Device) {
    for (outputs, precision) in [(244, Precision::F32), (244, Precision::Tf32), (52, Precision::F32)] {
        let case = Case { groups: 2, ..Case::new("wide", [2, 2 * 108, 2 * outputs, 11, 13]) };
        let values = case.values(&mut Rng::with_seed(8), DType::F32);
        check(&case, &values, &incoming(&case, DType::F32), precision, device, [Contiguous; 2], ALL);
    }
}

fn random_cases_and_subsets_match_the_reference(device: Device) {
    for seed in seeds(64) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let (case, precision) = (Case::random(rng), rng.choice(Precision::ALL).unwrap());
        let arrangements = [(); 2].map(|()| rng.choice(Arrangement::ALL).unwrap());
        check(
            &case,
            &case.values(rng, precision.dtype()),
            &incoming(&case, precision.dtype()),
            precision,
            device,
            arrangements,
            seed as u8 & ALL,
        );
    }
}

fn a_hundred_deterministic_runs_give_the_same_bits(device: Device) {
    let case = Case { offset_groups: 2, ..Case::new("repeat", [2, 44, 24, 17, 23]) };
    let values = case.values(&mut Rng::with_seed(1), DType::F32);
    let mut pass =
        Pass::new(&case, &values, &incoming(&case, DType::F32), Precision::F32, device, [Contiguous; 2], ALL);
    pass.forward.runner.raw.flags = TENON_FLAG_DETERMINISTIC;
    let first = pass.run().unwrap();
    for run in 0..100 {
        pass.forward.runner.raw.threads = run % 5;
        assert!(pass.run().unwrap() == first, "run {run}");
    }
}

fn long_sums_of_one_sign_do_not_drift(device: Device) {
    let case = Case {
        mask: false,
        kernel: [1, 1],
        pad_begin: [0; 2],
        pad_end: [0; 2],
        ..Case::new("one sign", [1, 4, 4, 700, 700])
    };
    for precision in [Precision::F32, Precision::BF16] {
        let mut values = case.values(&mut Rng::with_seed(2), precision.dtype());
        values.input = values.input.map(f64::abs);
        check(
            &case,
            &values,
            &incoming(&case, precision.dtype()).map(f64::abs),
            precision,
            device,
            [Contiguous; 2],
            0b10010,
        );
    }
}

fn a_huge_offset_has_gradient_zero(device: Device) {
    let (case, huge) = (TABLE[0], [65000.0, -65000.0, 3e9, 1e30, -1e30, f64::INFINITY, f64::NEG_INFINITY]);
    for precision in Precision::ALL {
        let mut values = case.values(&mut Rng::with_seed(3), precision.dtype());
        values.offset = Array::from_fn(&values.offset.shape, |i| huge[i % 7]).rounded(precision.dtype());
        let got =
            Pass::new(&case, &values, &incoming(&case, precision.dtype()), precision, device, [Contiguous; 2], 0b1111)
                .run()
                .unwrap();
        assert!(got.iter().flatten().flat_map(|got| &got.values).all(|&value| value == 0.0), "{precision:?}");
    }
}

/// The guard bands, and compute-sanitizer on a GPU, would show a stray access.
fn a_nan_anywhere_stays_in_bounds(device: Device) {
    let case = TABLE[0];
    for (which, flags) in (0..5).flat_map(|which| [(which, 0), (which, TENON_FLAG_DETERMINISTIC)]) {
        let (mut values, mut incoming) = (case.values(&mut Rng::with_seed(4), DType::F32), incoming(&case, DType::F32));
        let Values { input, weight, offset, mask, .. } = &mut values;
        [input, weight, offset, mask.as_mut().unwrap(), &mut incoming][which]
            .values
            .iter_mut()
            .take(99)
            .for_each(|value| *value = f64::NAN);
        let mut pass = Pass::new(&case, &values, &incoming, Precision::F32, device, [Contiguous; 2], ALL);
        pass.forward.runner.raw.flags = flags;
        let got = pass.run().unwrap().map(Option::unwrap);
        let spoilt = if which == 0 { &got[1] } else { &got[0] };
        assert!(spoilt.values.iter().any(|value| value.is_nan()), "{}", NAMES[which]);
        // Only a weight is shared with the second image.
        assert!(which == 1 || got[0].values[got[0].values.len() / 2..].iter().all(|value| value.is_finite()));
    }
}

fn a_nan_gradient_stays_in_its_group(device: Device) {
    for (groups, precision) in
        [2, 16].into_iter().flat_map(|groups| Precision::ALL.map(|precision| (groups, precision)))
    {
        let case = Case { groups, offset_groups: 2, ..Case::new("groups", [2, 16, 32, 7, 9]) };
        let (mut values, mut incoming) =
            (case.values(&mut Rng::with_seed(10), precision.dtype()), incoming(&case, precision.dtype()));
        // Every corner of the spoilt pixel's samples is inside, and has some weight.
        values.offset = values.offset.map(|offset| 0.25 + f64::from(offset > 0.0) / 2.0);
        incoming[[1, 1, 3, 4]] = f64::NAN;
        check(&case, &values, &incoming, precision, device, [Contiguous; 2], ALL);
    }
}

/// Out of range in turn: the samples' gradient, upward and downward, and the masked samples.
fn float16_holds_every_gradient_that_fits_it(device: Device) {
    let powers = [[-8, 10, -12, 10], [13, -7, 0, -12], [10, -3, 8, -10]];
    for (channels, powers) in [6, 8, 32].into_iter().flat_map(|channels| powers.map(|powers| (channels, powers))) {
        let case = Case::new("range", [2, channels, 8, 9, 11]);
        let (mut values, incoming) = (case.values(&mut Rng::with_seed(11), DType::F16), incoming(&case, DType::F16));
        let scaled = |array: Array, power: i32| array.map(|value| value * 2f64.powi(power)).rounded(DType::F16);
        let [input, weight, mask, gradient] = powers;
        (values.input, values.weight) = (scaled(values.input, input), scaled(values.weight, weight));
        values.mask = values.mask.map(|values| scaled(values, mask));
        let incoming = scaled(incoming, gradient);
        let fits = |gradient: &Array| {
            (1e-2..6e4).contains(&gradient.values.iter().fold(0.0, |largest, value| value.abs().max(largest)))
        };
        let wanted = gradients(&case, &values, &incoming)
            .iter()
            .rev()
            .fold(0, |bits, gradient| bits << 1 | u8::from(fits(gradient)));
        assert!(wanted & 0b1111 >= 0b1010, "{wanted:b} for {powers:?}");
        check(&case, &values, &incoming, Precision::F16, device, [Arrangement::ALL[channels % 3]; 2], wanted);
    }
}

/// In another image, another part of the image, and another group's channels.
fn small_gradients_survive_beside_large_ones(device: Device) {
    let case = Case { groups: 2, offsets: Offsets::Normal(0.3), ..Case::new("uneven", [2, 8, 8, 16, 8]) };
    let values = case.values(&mut Rng::with_seed(12), DType::F32);
    let place = |i: usize| [i / (8 * 16 * 8), i / (16 * 8) % 8, i / 8 % 16];
    let mut incoming = incoming(&case, DType::F32);
    for (index, value) in incoming.values.iter_mut().enumerate() {
        *value *= if matches!(place(index), [0, ..4, ..4]) { 1.0 } else { 2f64.powi(-60) };
    }
    let small = |gradient: &Array| {
        Array::from_fn(&gradient.shape, |i| if matches!(place(i), [0, ..4, ..8]) { 0.0 } else { gradient.values[i] })
    };
    let mut pass = Pass::new(&case, &values, &incoming, Precision::F32, device, [Contiguous; 2], 1);
    pass.forward.runner.raw.flags = TENON_FLAG_DETERMINISTIC;
    let [got, ..] = pass.run().unwrap();
    small(&got.unwrap()).assert_close(&small(&gradients(&case, &values, &incoming)[0]), 1e-5, "small");
}

fn samples_may_all_land_in_one_cell(device: Device) {
    for channels in [4, 32] {
        crowd_one_cell(channels, device);
    }
}

fn crowd_one_cell(channels: usize, device: Device) {
    let case = Case::new("crowded", [1, channels, 4, 13, 17]);
    let (mut values, incoming) = (case.values(&mut Rng::with_seed(13), DType::F32), incoming(&case, DType::F32));
    values.offset = Array::from_fn(&values.offset.shape, |i| {
        let (tap, y, x) = (i / (13 * 17) / 2, i / 17 % 13, i % 17);
        6.25 - if i / (13 * 17) % 2 == 0 { y + tap / 3 } else { x + tap % 3 } as f64
    });
    check(&case, &values, &incoming, Precision::F32, device, [Contiguous; 2], ALL);
    let mut pass = Pass::new(&case, &values, &incoming, Precision::F32, device, [Contiguous; 2], 1);
    pass.forward.runner.raw.flags = TENON_FLAG_DETERMINISTIC;
    let first = pass.run().unwrap();
    assert!((0..20).all(|_| pass.run().unwrap() == first));
}

fn a_bad_gradient_is_named(device: Device) {
    type Refusal = (fn(&mut Pass), &'static str);
    let refusals: [Refusal; 5] = [
        (
            |p| p.results[0].as_mut().unwrap().shape[2] = 8,
            "grad_input has shape [2, 8, 8, 11]; it must be [2, 8, 9, 11], like input",
        ),
        (|p| p.forward.args.mask = std::ptr::null(), "grad_mask is given, but the convolution has no mask"),
        (|p| p.forward.output.shape[1] = 3, "grad_output has shape [2, 3, 9, 11]"),
        (|p| p.results[4].as_mut().unwrap().raw.dtype = DType::F16.to_abi(), "grad_bias is float16"),
        (|p| p.forward.input.raw.data = p.results[0].as_ref().unwrap().raw.data, "grad_input overlaps input"),
    ];
    for (spoil, text) in refusals {
        let values = TABLE[0].values(&mut Rng::with_seed(5), DType::F32);
        let mut pass = Pass::new(
            &TABLE[0],
            &values,
            &incoming(&TABLE[0], DType::F32),
            Precision::F32,
            device,
            [Contiguous; 2],
            ALL,
        );
        spoil(&mut pass);
        pass.run().map(drop).expect_err(text).assert_is(TENON_ERROR_INVALID_ARGUMENT, text);
        assert!(pass.results.iter().flatten().all(Placed::is_untouched), "{text}");
    }
}

#[test]
fn workspace_does_not_grow_with_the_batch() {
    let values = TABLE[0].values(&mut Rng::with_seed(6), DType::F32);
    let pass = Pass::new(
        &TABLE[0],
        &values,
        &incoming(&TABLE[0], DType::F32),
        Precision::F32,
        Device::Cpu,
        [Contiguous; 2],
        ALL,
    );
    let (mut problem, mut exec) = (pass.problem(), pass.forward.runner.exec());
    for (batch, deterministic) in [(23, false), (23, true), (100_000, true)] {
        let (size, [mut cpu, mut gpu]) = ([256; 2], <[Layout; 2]>::default());
        problem.conv.shape = tenon_deform::check::Shape {
            batch,
            channels: 160,
            output_channels: 160,
            input: size,
            output: size,
            ..problem.conv.shape
        };
        exec.deterministic = deterministic;
        OnCpu::plan(&problem, &exec, &mut cpu).unwrap();
        OnGpu::plan(&problem, &exec, &Limits::H100, &mut gpu).unwrap();
        assert!(cpu.bytes().max(gpu.bytes()) <= 320 << 20, "{} and {} bytes", cpu.bytes(), gpu.bytes());
    }
}

pub fn run_every_kernel() {
    samples_may_all_land_in_one_cell(Device::Cuda(0));
    let of_each_type = Precision::ALL.into_iter().zip([[64, 130], [6, 8], [128, 64], [8, 8], [4, 8]]);
    let tiles = [Precision::F32, Precision::F16, Precision::BF16]
        .map(|precision| [8, 12, 28].map(|channels| (precision, [channels, 8])));
    let hopper_products = [[28, 128], [36, 40]].map(|widths| (Precision::F32, widths));
    for (precision, [channels, outputs]) in of_each_type.chain(tiles.into_iter().flatten()).chain(hopper_products) {
        let case = Case::new("small", [2, channels, outputs, 5, 9]);
        let values = case.values(&mut Rng::with_seed(7), precision.dtype());
        check(&case, &values, &incoming(&case, precision.dtype()), precision, Device::Cuda(0), [Contiguous; 2], ALL);
    }
}
