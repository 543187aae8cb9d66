//! Sampling at points, on every arrangement of memory. The Python tests compare it with grid_sample.

use tenon_core::abi::TENON_FLAG_DETERMINISTIC;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device, Problem};
use tenon_deform::check::SampleBackward;
use tenon_deform::cuda::{OrderedPoints, PointSums};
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

/// Patches of one image size, around points of which half crowd one corner and some are outside.
struct Scatter {
    image: [usize; 4],
    points: Array,
    incoming: Array,
    whole: bool,
}

impl Scatter {
    fn new(rng: &mut Rng, image: [usize; 4], count: usize, patch: [usize; 2], whole: bool, dtype: DType) -> Self {
        let spans = [image[3] + 2 * patch[1] + 2, image[2] + 2 * patch[0] + 2].map(|span| span as f64);
        let anywhere = |at: usize| {
            if at % 4 < 2 { rng.f64() } else { rng.f64() * spans[at % 2] - patch[1 - at % 2] as f64 - 1.0 }
        };
        let points = Array::from_fn(&[image[0], count, 2], anywhere).rounded(dtype);
        let incoming = Array::normal(rng, &[image[0], count, image[1], patch[0], patch[1]], 1.0, dtype);
        Self { image, points: if whole { points.map(f64::floor) } else { points }, incoming, whole }
    }

    /// The input's gradient in the deterministic mode, for pieces of about `piece_points` if that is given.
    fn spread(&self, dtype: DType, device: Device, arrangement: Arrangement, piece_points: Option<usize>) -> Array {
        let [input, incoming] = [&Array::full(&self.image, 0.0), &self.incoming]
            .map(|values| Placed::new(values, dtype, device, arrangement));
        let at = Placed::new(&self.points, if self.whole { DType::I32 } else { dtype }, device, arrangement);
        let grad_input = Placed::poisoned(&self.image, dtype, device, arrangement);
        let forward = tenon_deform_sample_args { input: input.pointer(), points: at.pointer(), ..Growable::new() };
        let args = tenon_deform_sample_backward_args {
            forward: &forward,
            grad_output: incoming.pointer(),
            grad_input: grad_input.pointer(),
            ..Growable::new()
        };
        let mut runner = Runner::new(device, TENON_FLAG_DETERMINISTIC);
        if let Some(piece_points) = piece_points {
            // SAFETY: the arguments name the tensors above.
            let problem = unsafe { SampleBackward::check(&args) }.unwrap();
            _ = runner.run_plan(&problem, |layout| {
                Ok(PointSums {
                    ordered: Some(OrderedPoints::new(&problem.forward, piece_points, layout)?),
                    widened: None,
                })
            });
        } else {
            runner.run(tenon_deform_sample_backward_workspace, tenon_deform_sample_backward, &args).unwrap();
        }
        grad_input.read()
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_every_kernel_of_the_deterministic_gradient_gives_each_pixel_its_points() {
    // The fourth has more pixels than bins, and the last has bins as large as a part of its patches.
    let cases = [
        ([5, 3, 37, 53], 700, [2, 3]),
        ([1, 70, 1, 90], 300, [1, 1]),
        ([1, 1, 60, 2], 1025, [3, 3]),
        ([3, 1, 170, 301], 900, [1, 2]),
        ([2, 9, 20, 31], 40, [17, 8]),
    ];
    let rng = &mut Rng::with_seed(0);
    for (index, (image, count, patch)) in cases.into_iter().enumerate() {
        for (turn, precision) in Precision::ALL.into_iter().enumerate() {
            let (dtype, arrangement) = (precision.dtype(), Arrangement::ALL[(index + turn) % 4]);
            // Sampling has no TF32, so that turn takes whole-number points.
            let scatter = Scatter::new(rng, image, count, patch, precision == Precision::Tf32, dtype);
            let what = format!("{image:?}, {precision:?}, {arrangement:?}");
            let expected = scatter.spread(DType::F64, Device::Cpu, Arrangement::Contiguous, None);
            let [got, again, in_pieces] =
                [None, None, Some(2 * count)].map(|piece| scatter.spread(dtype, Device::Cuda(0), arrangement, piece));
            let tolerance = if precision == Precision::Tf32 { Precision::F32 } else { precision }.tolerance();
            got.assert_close(&expected, tolerance, &what);
            in_pieces.assert_close(&expected, tolerance, &format!("in pieces, {what}"));
            assert_eq!(got.values, again.values, "{what}");
        }
    }
}
