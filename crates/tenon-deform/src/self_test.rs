//! Tiny problems with known answers.

use tenon_core::DType::F32;
use tenon_core::Result;
use tenon_core::ffi::Growable;
use tenon_runtime::self_test::SelfTest;

use crate::ffi::*;

pub fn run(t: &mut SelfTest) -> Result<()> {
    let (input, weight) =
        (t.tensor(F32, &[1, 2, 2, 2], &[1.0, 2.0, 3.0, 4.0])?, t.tensor(F32, &[1, 2, 1, 1], &[1.0, 1.0])?);
    let (offset, output, gradient) = (
        t.tensor(F32, &[1, 2, 2, 2], &[0.5; 8])?,
        t.tensor(F32, &[1, 1, 2, 2], &[])?,
        t.tensor(F32, &[1, 2, 1, 1], &[])?,
    );
    let (incoming, points, samples) = (
        t.tensor(F32, &[1, 1, 2, 2], &[2.0, 4.0])?,
        t.tensor(F32, &[1, 1, 2], &[0.5, 1.0])?,
        t.tensor(F32, &[1, 1, 2], &[])?,
    );
    let forward = tenon_deform_conv2d_args {
        input: &input,
        weight: &weight,
        offset: &offset,
        output: &output,
        stride: [1; 2],
        dilation: [1; 2],
        groups: 1,
        offset_groups: 1,
        ..Growable::new()
    };
    // SAFETY: every pointer is to a local, and every tensor is the test's.
    unsafe {
        t.run(tenon_deform_conv2d_forward, &forward)?;
        t.expect("deformable convolution", &output, &[2.5, 1.5, 1.75, 1.0])?;
        t.run(
            tenon_deform_conv2d_backward,
            &tenon_deform_conv2d_backward_args {
                forward: &forward,
                grad_output: &incoming,
                grad_weight: &gradient,
                ..Growable::new()
            },
        )?;
        t.expect("the weight's gradient", &gradient, &[11.0, 0.0])?;
        t.run(
            tenon_deform_sample_forward,
            &tenon_deform_sample_args { input: &input, points: &points, output: &samples, ..Growable::new() },
        )?;
        t.expect("sampling", &samples, &[3.5, 0.0])
    }
}
