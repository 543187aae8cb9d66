//! Every route against the float64 reference.

use tenon_core::abi::{TENON_FLAG_LOAD_CUBLAS, TENON_FLAG_NO_CUBLAS};
use tenon_core::cpu::Isa;
use tenon_core::{Activation, DType, Device};
use tenon_cuda::Limits;
use tenon_cuda::product::LAST_HANDLE;
use tenon_cuda::tiles::{Math, Split};
use tenon_deform::plan::{Route, Work, fused_widths};
use tenon_runtime::Plan;
use tenon_testkit::deform::{Case, TABLE, Values, reference};
use tenon_testkit::{Arrangement, Array, EpilogueCase, Precision, Rng, on_both_devices, seeds};

use crate::fixture::Fixture;

/// The planner's choice, and then every route that can take the case.
pub fn run_every_route(
    case: &Case,
    values: &Values,
    precision: Precision,
    device: Device,
    arrangements: [Arrangement; 2],
    check: impl Fn(&Array, &str),
) {
    let mut fixture = Fixture::new(case, values, precision, device, arrangements);
    let what = format!("{case:?}, {precision:?}, {arrangements:?}");
    check(&fixture.run().unwrap(), &what);

    let (conv, poison) = (fixture.conv(), Array::full(&case.output_shape(), f64::NAN));
    if device == Device::Cpu {
        for isa in Isa::available() {
            fixture.output.write(&poison);
            fixture.runner.run_with_isa(&conv, isa);
            check(&fixture.output.read(), &format!("{isa:?}, {what}"));
        }
        return;
    }
    let math = Math::of(precision.dtype(), precision == Precision::Tf32);
    let widths = math.iter().flat_map(|&math| fused_widths(math, &tenon_testkit::gpu::limits()));
    let limits = &tenon_testkit::gpu::limits();
    let splits = |width| [1, 2 + width / 32 % 3].into_iter().flat_map(|parts| Split::ways(parts, limits));
    let fused = widths.flat_map(|width| splits(width).map(move |split| Route::Fused { width, split }));
    let depthwise = (math.is_some() && case.groups == case.channels).then_some(Route::Depthwise);
    let is_small = case.output_channels == case.channels && case.size.iter().all(|&side| side <= 32);
    let resident = depthwise.filter(|_| is_small).map(|_| Route::Resident);
    for route in fused.chain(depthwise).chain(resident).chain([Route::Columns]) {
        fixture.output.write(&poison);
        _ = fixture.run_route(&conv, route);
        check(&fixture.output.read(), &format!("{route:?}, {what}"));
    }
}

pub fn check_every_route(
    case: &Case,
    values: &Values,
    precision: Precision,
    device: Device,
    arrangements: [Arrangement; 2],
) {
    let expected = reference(case, values);
    // The CPU has no TF32, so the flag must cost it no accuracy.
    let promised = if device == Device::Cpu && precision == Precision::Tf32 { Precision::F32 } else { precision };
    run_every_route(case, values, precision, device, arrangements, |got, what| {
        got.assert_close(&expected, promised.tolerance(), what)
    });
}

on_both_devices!(
    kept_weights_give_the_same_bits,
    the_table_matches_the_reference,
    epilogues_without_a_residual_match_the_reference,
    random_cases_match_the_reference,
    long_sums_of_one_sign_do_not_drift
);

fn the_table_matches_the_reference(device: Device) {
    for (index, case) in TABLE.iter().enumerate() {
        for (turn, precision) in Precision::ALL.into_iter().enumerate() {
            let values = case.values(&mut Rng::with_seed(index as u64), precision.dtype());
            check_every_route(case, &values, precision, device, [Arrangement::ALL[(index + turn) % 4]; 2]);
        }
    }
}

/// With the channels first, a GPU stores these in pairs of pixels where the rows allow, and singly elsewhere.
fn epilogues_without_a_residual_match_the_reference(device: Device) {
    let cases = [([2, 8, 45, 6, 34], Activation::LeakyRelu(0.2), true), ([1, 8, 139, 5, 25], Activation::Relu, false)];
    for ((sizes, activation, wide), precision) in cases.into_iter().flat_map(|case| Precision::ALL.map(|p| (case, p))) {
        let epilogue = EpilogueCase { residual: false, wide, ..EpilogueCase::all(activation) };
        let case = Case { epilogue, ..Case::new("no residual", sizes) };
        let values = case.values(&mut Rng::with_seed(5), precision.dtype());
        check_every_route(&case, &values, precision, device, [Arrangement::Contiguous; 2]);
    }
}

fn random_cases_match_the_reference(device: Device) {
    for seed in seeds(120) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let (case, precision) = (Case::random(rng), rng.choice(Precision::ALL).unwrap());
        let arrangements = [(); 2].map(|()| rng.choice(Arrangement::ALL).unwrap());
        check_every_route(&case, &case.values(rng, precision.dtype()), precision, device, arrangements);
    }
}

/// Rounding that is biased, as the tensor cores' is, shows only when nothing cancels.
fn long_sums_of_one_sign_do_not_drift(device: Device) {
    let case = Case { mask: false, ..Case::new("one sign", [1, 2048, 8, 6, 6]) };
    for precision in Precision::ALL {
        let mut values = case.values(&mut Rng::with_seed(1), precision.dtype());
        (values.input, values.weight) = (values.input.map(f64::abs), values.weight.map(f64::abs));
        check_every_route(&case, &values, precision, device, [Arrangement::Contiguous; 2]);
    }
}

/// More blocks than multiprocessors, for which Hopper has kernels of their own.
#[test]
#[ignore = "needs a GPU"]
fn gpu_many_tiles_match_the_reference() {
    let cases =
        [(8, Precision::F32), (32, Precision::F32), (8, Precision::Tf32), (32, Precision::F16), (8, Precision::BF16)];
    for (channels, precision) in cases {
        let case = Case::new("many tiles", [1, channels, 40, 130, 135]);
        let values = case.values(&mut Rng::with_seed(4), precision.dtype());
        check_every_route(&case, &values, precision, Device::Cuda(0), [Arrangement::Contiguous; 2]);
    }
}

/// The cuBLAS handles that serve a large product on each of three threads at once, which must all match the reference.
fn handles_under(flags: u32, precision: Precision) -> [Option<usize>; 3] {
    let case = Case { groups: 2, ..Case::new("large product", [1, 128, 192, 51, 50]) };
    let values = case.values(&mut Rng::with_seed(2), precision.dtype());
    let (expected, all_alive) = (reference(&case, &values), std::sync::Barrier::new(3));
    let on_a_thread = || {
        let mut fixture = Fixture::new(&case, &values, precision, Device::Cuda(0), [Arrangement::Contiguous; 2]);
        fixture.runner.raw.flags = flags;
        let conv = fixture.conv();
        let queue = fixture.runner.prepare_plan(&conv, fixture.plan_of(&conv, Route::Columns));
        all_alive.wait();
        let handles = [(); 2].map(|()| {
            queue();
            fixture.runner.finish();
            LAST_HANDLE.get()
        });
        // A thread that has ended hands its handle on.
        all_alive.wait();
        fixture.output.read().assert_close(&expected, precision.tolerance(), &format!("{precision:?}, flags {flags}"));
        assert_eq!(handles[0], handles[1]);
        handles[0]
    };
    std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(on_a_thread)).map(|thread| thread.join().unwrap()))
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_each_thread_multiplies_through_a_cublas_handle_of_its_own() {
    for precision in [Precision::F64, Precision::F32] {
        let [a, b, c] = handles_under(TENON_FLAG_LOAD_CUBLAS, precision).map(|handle| handle.expect("cuBLAS served"));
        assert!(a != b && b != c && a != c);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_without_cublas_tenons_own_product_serves() {
    for precision in [Precision::F64, Precision::F32] {
        assert_eq!(handles_under(TENON_FLAG_NO_CUBLAS, precision), [None; 3]);
    }
}

/// Short enough for racecheck, and long enough for the weight slots to be reused.
#[test]
#[ignore = "needs a GPU"]
fn gpu_every_kernel_runs_once() {
    crate::backward::run_every_kernel();
    let dense = Case::new("dense", [1, 64, 24, 5, 7]);
    for precision in Precision::ALL {
        check_every_route(
            &dense,
            &dense.values(&mut Rng::with_seed(3), precision.dtype()),
            precision,
            Device::Cuda(0),
            [Arrangement::Contiguous; 2],
        );
    }
    let depthwise = Case { groups: 2, kernel: [1, 2], ..Case::new("depthwise", [1, 2, 2, 4, 4]) };
    for precision in [Precision::F16, Precision::BF16, Precision::F32] {
        let values = depthwise.values(&mut Rng::with_seed(3), precision.dtype());
        check_every_route(&depthwise, &values, precision, Device::Cuda(0), [Arrangement::Contiguous; 2]);
    }
}

fn kept_weights_give_the_same_bits(device: Device) {
    for (index, case) in TABLE.iter().enumerate() {
        let precision = Precision::ALL[index % Precision::ALL.len()];
        let values = case.values(&mut Rng::with_seed(index as u64), precision.dtype());
        let mut fixture = Fixture::new(case, &values, precision, device, [Arrangement::ALL[0]; 2]);
        let expected = fixture.run().unwrap();
        fixture.output.write(&Array::full(&expected.shape, f64::NAN));
        fixture.runner.run_with_kept_weights(fixture.conv(), &fixture.weight);
        assert_eq!(fixture.output.read().values, expected.values, "{case:?}");
    }
}

#[test]
fn a_plan_lists_its_launches_without_a_gpu() {
    let values = TABLE[0].values(&mut Rng::with_seed(0), DType::F64);
    let fixture = Fixture::new(&TABLE[0], &values, Precision::F64, Device::Cpu, [Arrangement::ALL[0]; 2]);
    let mut conv = fixture.conv();
    conv.input.device = Device::Cuda(0);
    let plan = Plan::for_limits(conv, &fixture.runner.exec(), |_| Ok(Limits::H100)).unwrap();
    let names = |packed| plan.launches(packed).unwrap().into_iter().map(|(name, _)| name).collect::<Vec<_>>();
    let kept = ["deform_columns_sample_f64", "plain_product_f64", "deform_columns_finish_f64"];
    assert_eq!(names(true), kept);
    assert_eq!(names(false), [&["deform_columns_weights_f64"], &kept[..]].concat());
    assert!(matches!(plan.route(), tenon_runtime::plan::Route::Gpu { plan: Work::Columns(_), .. }));
}
