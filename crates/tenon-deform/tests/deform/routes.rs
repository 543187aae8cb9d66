//! Every route against the float64 reference.

use tenon_core::Device;
use tenon_core::abi::{TENON_FLAG_LOAD_CUBLAS, TENON_FLAG_NO_CUBLAS};
use tenon_core::cpu::Isa;
use tenon_cuda::Limits;
use tenon_cuda::tiles::Math;
use tenon_deform::plan::Route;
use tenon_testkit::deform::{Case, TABLE, Values, reference};
use tenon_testkit::{Arrangement, Array, Precision, Rng, on_both_devices, seeds};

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

    let mut routes = Vec::new();
    if device == Device::Cpu {
        routes.extend(Isa::available().into_iter().map(|isa| (Route::Cpu, isa)));
    } else {
        let math = Math::of(precision.dtype(), precision == Precision::Tf32);
        let widths: Vec<_> = math.iter().flat_map(|math| math.widths(&Limits::of(0).unwrap())).collect();
        let fused = widths.iter().flat_map(|&width| [1, 3].map(|splits| Route::Fused { width, splits }));
        let depthwise = (!widths.is_empty() && case.groups == case.channels).then_some(Route::Depthwise);
        routes.extend(fused.chain(depthwise).chain([Route::Columns]).map(|route| (route, Isa::best())));
    }
    for (route, isa) in routes {
        fixture.output.write(&Array::full(&case.output_shape(), f64::NAN));
        let (plan, exec) = fixture.plan(route, |exec| exec.isa = isa);
        tenon_deform::forward(&fixture.conv(), &exec, &plan).unwrap();
        fixture.runner.finish();
        check(&fixture.output.read(), &format!("{route:?}, {isa:?}, {what}"));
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

on_both_devices!(the_table_matches_the_reference, random_cases_match_the_reference, long_sums_of_one_sign_do_not_drift);

fn the_table_matches_the_reference(device: Device) {
    for (index, case) in TABLE.iter().enumerate() {
        for (turn, precision) in Precision::ALL.into_iter().enumerate() {
            let values = case.values(&mut Rng::with_seed(index as u64), precision.dtype());
            check_every_route(case, &values, precision, device, [Arrangement::ALL[(index + turn) % 4]; 2]);
        }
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

#[test]
#[ignore = "needs a GPU"]
fn gpu_cublas_and_its_stand_in_match_the_reference() {
    let case = Case { groups: 2, ..Case::new("large product", [1, 128, 192, 51, 50]) };
    for precision in [Precision::F64, Precision::F32] {
        let values = case.values(&mut Rng::with_seed(2), precision.dtype());
        let expected = reference(&case, &values);
        for flags in [TENON_FLAG_NO_CUBLAS, TENON_FLAG_LOAD_CUBLAS] {
            let mut fixture = Fixture::new(&case, &values, precision, Device::Cuda(0), [Arrangement::Contiguous; 2]);
            fixture.runner.raw.flags = flags;
            let (plan, exec) = fixture.plan(Route::Columns, |_| ());
            tenon_deform::forward(&fixture.conv(), &exec, &plan).unwrap();
            fixture.output.read().assert_close(
                &expected,
                precision.tolerance(),
                &format!("{precision:?}, flags {flags}"),
            );
        }
    }
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(maps.contains("libcublas.so"), "the load flag found no cuBLAS on the library path");
}
