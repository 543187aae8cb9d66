//! Threads, contexts and graphs.

use tenon_core::{DType, Device};
use tenon_deform::ffi::{tenon_deform_conv2d_forward, tenon_deform_conv2d_forward_workspace, tenon_deform_prepare};
use tenon_testkit::Arrangement::Contiguous;
use tenon_testkit::deform::{Case, reference};
use tenon_testkit::{Array, Precision, Rng, call, gpu, on_both_devices};

use crate::fixture::Fixture;

on_both_devices!(eight_threads_call_at_once, preparing_succeeds);

const CASE: Case = Case::new("shared", [1, 32, 48, 20, 31]);

fn eight_threads_call_at_once(device: Device) {
    let start = &std::sync::Barrier::new(8);
    std::thread::scope(|scope| {
        for seed in 0..8 {
            scope.spawn(move || {
                let precision = Precision::ALL[seed % 5];
                let values = CASE.values(&mut Rng::with_seed(seed as u64), precision.dtype());
                let expected = reference(&CASE, &values);
                let fixtures = [(); 10].map(|()| {
                    let mut fixture = Fixture::new(&CASE, &values, precision, device, [Contiguous; 2]);
                    fixture.runner.provide(tenon_deform_conv2d_forward_workspace, &fixture.args).unwrap();
                    fixture.output.write(&Array::full(&expected.shape, f64::NAN));
                    fixture
                });
                start.wait();
                for fixture in &fixtures {
                    fixture.runner.call(tenon_deform_conv2d_forward, &fixture.args).unwrap();
                    fixture.output.read().assert_close(&expected, precision.tolerance(), "threaded");
                }
            });
        }
    });
}

fn preparing_succeeds(device: Device) {
    let exec = tenon_testkit::Runner::new(device, 0).raw;
    // SAFETY: `exec` is a local.
    assert_eq!(call(|error| unsafe { tenon_deform_prepare(&exec, device.to_abi(), error) }), Ok(()));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_thread_without_a_context_is_left_without_one() {
    let values = CASE.values(&mut Rng::with_seed(0), DType::F32);
    for default_stream in [false, true] {
        let mut f = Fixture::new(&CASE, &values, Precision::F32, Device::Cuda(0), [Contiguous; 2]);
        f.run().unwrap();
        f.output.write(&Array::full(&CASE.output_shape(), f64::NAN));
        if default_stream {
            f.runner.raw.stream = std::ptr::null_mut();
        }
        gpu::leave();
        // SAFETY: the fixture's own tensors.
        call(|error| unsafe { tenon_deform_conv2d_forward(&f.runner.raw, &f.args, error) }).unwrap();
        assert!(!gpu::has_context());
        gpu::enter();
        gpu::synchronize_default_stream();
        f.output.read().assert_close(&reference(&CASE, &values), 1e-5, "no context");
    }
}
