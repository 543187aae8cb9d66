//! Sampling at points, on every arrangement of memory. The Python tests compare it with grid_sample.

use tenon_core::abi::TENON_FLAG_DETERMINISTIC;
use tenon_core::{DType, Device};
use tenon_deform::ffi::*;
use tenon_testkit::{Arrangement, Array, Placed, Precision, Runner, on_both_devices};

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
