//! Sampling at points, on every arrangement of memory. The Python tests compare it with grid_sample.

use tenon_core::abi::TENON_FLAG_DETERMINISTIC;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_deform::ffi::*;
use tenon_testkit::{Arrangement, Array, Placed, Precision, Rng, Runner, on_both_devices};

on_both_devices!(every_kernel_reads_and_spreads_a_ramp);

fn every_kernel_reads_and_spreads_a_ramp(device: Device) {
    // Each of the 5 channels is x + 4y. Only the first point is inside.
    let ramp = Array { shape: vec![1, 5, 3, 4], values: (0..60).map(|at| f64::from(at % 12)).collect() };
    let points = Array { shape: vec![1, 3, 2], values: vec![1.5, 0.5, f64::INFINITY, 1.0, -7.0, 2.0] };
    let array = |shape: &[usize], value: &dyn Fn(usize) -> f64| Array {
        shape: shape.to_vec(),
        values: (0..shape.iter().product()).map(value).collect(),
    };
    for (precision, arrangement) in Precision::ALL.into_iter().flat_map(|p| Arrangement::ALL.map(|a| (p, a))) {
        let dtype: DType = precision.dtype();
        let [input, at, incoming] = [&ramp, &points, &Array::full(&[1, 3, 5], 1.0)]
            .map(|values| Placed::new(values, dtype, device, arrangement));
        for flags in [0, TENON_FLAG_DETERMINISTIC] {
            let [output, grad_input, grad_points] = [&[1, 3, 5][..], &ramp.shape, &points.shape]
                .map(|shape| Placed::poisoned(shape, dtype, device, arrangement));
            let forward = tenon_deform_sample_args {
                struct_size: size_of::<tenon_deform_sample_args>(),
                input: input.pointer(),
                points: at.pointer(),
                output: output.pointer(),
            };
            let backward = tenon_deform_sample_backward_args {
                struct_size: size_of::<tenon_deform_sample_backward_args>(),
                forward: &forward,
                grad_output: incoming.pointer(),
                grad_input: grad_input.pointer(),
                grad_points: grad_points.pointer(),
            };
            let mut runner = Runner::new(device, flags);
            runner.run(tenon_deform_sample_forward_workspace, tenon_deform_sample_forward, &forward).unwrap();
            runner.run(tenon_deform_sample_backward_workspace, tenon_deform_sample_backward, &backward).unwrap();
            output.read().assert_close(&array(&[1, 3, 5], &|at| if at < 5 { 3.5 } else { 0.0 }), 0.0, "samples");
            grad_points.read().assert_close(&array(&points.shape, &|at| [5.0, 20.0, 0.0][at.min(2)]), 0.0, "points");
            grad_input.read().assert_close(
                &array(&ramp.shape, &|at| if [1, 2, 5, 6].contains(&(at % 12)) { 0.25 } else { 0.0 }),
                0.0,
                "input",
            );
        }
    }
}

/// The input's gradient from patches of 2 by 3.
fn spread(shape: &[usize], points: &Array, incoming: &Array, dtype: DType, device: Device, flags: u32) -> Array {
    let [input, at, incoming] = [&Array::full(shape, 0.0), points, incoming]
        .map(|values| Placed::new(values, dtype, device, Arrangement::Contiguous));
    let grad_input = Placed::poisoned(shape, dtype, device, Arrangement::Contiguous);
    let forward = tenon_deform_sample_args { input: input.pointer(), points: at.pointer(), ..Growable::new() };
    let backward = tenon_deform_sample_backward_args {
        forward: &forward,
        grad_output: incoming.pointer(),
        grad_input: grad_input.pointer(),
        ..Growable::new()
    };
    let mut runner = Runner::new(device, flags);
    runner.run(tenon_deform_sample_backward_workspace, tenon_deform_sample_backward, &backward).unwrap();
    grad_input.read()
}

/// Half of the points crowd one tile, which then spreads its list more than once.
#[test]
#[ignore = "needs a GPU"]
fn gpu_every_kernel_tile_of_the_deterministic_gradient_gets_its_points() {
    let rng = &mut Rng::with_seed(0);
    for (shape, count) in [([2, 3, 37, 53], 5000), ([1, 70, 1, 90], 300), ([1, 1, 60, 2], 1025)] {
        let sizes = [shape[3], shape[2]].map(|size| size as f64);
        let anywhere = |at: usize| if at % 4 < 2 { rng.f64() } else { rng.f64() * (sizes[at % 2] + 6.0) - 3.0 };
        let points = Array::from_fn(&[shape[0], count, 2], anywhere).rounded(DType::F32);
        let incoming = Array::normal(rng, &[shape[0], count, shape[1], 2, 3], 1.0, DType::F32);
        let expected = spread(&shape, &points, &incoming, DType::F64, Device::Cpu, 0);
        let [got, again] =
            [(); 2].map(|()| spread(&shape, &points, &incoming, DType::F32, Device::Cuda(0), TENON_FLAG_DETERMINISTIC));
        got.assert_close(&expected, Precision::F32.tolerance(), &format!("{shape:?}"));
        assert_eq!(got.values, again.values);
    }
}
