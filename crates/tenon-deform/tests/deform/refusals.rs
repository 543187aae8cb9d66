//! Bad input gets a status and a message that names the argument, and nothing is written.

use std::ptr::{null, null_mut};

use tenon_core::abi::*;
use tenon_core::{Activation, DType, Device};
use tenon_deform::ffi::*;
use tenon_testkit::Arrangement::ChannelsLast;
use tenon_testkit::deform::Case;
use tenon_testkit::{EpilogueCase, Precision, Rng, call, on_both_devices};

use crate::fixture::Fixture;

on_both_devices!(bad_arguments_are_named, a_bad_workspace_is_named);

const INVALID: tenon_status = TENON_ERROR_INVALID_ARGUMENT;
const UNSUPPORTED: tenon_status = TENON_ERROR_UNSUPPORTED;

fn fixture(device: Device) -> Fixture {
    let case = Case { epilogue: EpilogueCase::all(Activation::Relu), ..Case::new("valid", [2, 6, 4, 5, 7]) };
    Fixture::new(&case, &case.values(&mut Rng::with_seed(0), DType::F32), Precision::F32, device, [ChannelsLast; 2])
}

type Refusal = (fn(&mut Fixture), tenon_status, &'static str);

const REFUSALS: &[Refusal] = &[
    (|f| f.args.stride[1] = 0, INVALID, "deform_conv2d: stride is [1, 0]; each must be at least 1"),
    (|f| f.args.dilation[0] = -2, INVALID, "dilation is [-2, 1]; each must be at least 1"),
    (|f| f.args.pad_end[0] = -1, INVALID, "pad_end is [-1, 1]; each must be at least 0"),
    (|f| f.args.pad_begin[0] = i64::MAX, UNSUPPORTED, "pad_begin is [9223372036854775807, 1]; the limit is 2^48"),
    (|f| f.args.dilation[1] = 1 << 48, INVALID, "padded width of 9; the dilated kernel needs 562949953421313"),
    (|f| f.args.groups = 0, INVALID, "groups is 0; it must be at least 1"),
    (|f| f.args.groups = 2, INVALID, "input has 6 channels; it must have groups (2) times the weight's 6"),
    (|f| (f.args.groups, f.weight.shape[1]) = (3, 2), INVALID, "weight has 4 output channels; groups (3) must divide"),
    (|f| f.args.offset_groups = 0, INVALID, "offset_groups is 0; it must be at least 1"),
    (|f| f.args.offset_groups = 4, INVALID, "offset_groups (4) must divide"),
    (
        |f| f.args.offset_groups = 2,
        INVALID,
        "offset has 18 channels; a 3x3 kernel needs 18 for each of the 2 offset_groups",
    ),
    (|f| f.offset.shape[1] = 16, INVALID, "offset has 16 channels; a 3x3 kernel needs a positive multiple of 18"),
    (|f| f.offset.shape[2] = 6, INVALID, "offset has shape [2, 18, 6, 7]; it must be [2, 18, 5, 7]"),
    (|f| f.mask.as_mut().unwrap().shape[3] = 8, INVALID, "mask has shape [2, 9, 5, 8]; it must be [2, 9, 5, 7]"),
    (|f| f.args.stride = [1, 2], INVALID, "it must be [2, 18, 5, 4]"),
    (|f| f.weight.shape[0] = 3, INVALID, "output has shape [2, 4, 5, 7]; it must be [2, 3, 5, 7]"),
    (|f| f.weight.shape[2] = 0, INVALID, "weight has a 0x3 kernel"),
    (|f| f.input.shape[1] = 0, INVALID, "input has 0 channels"),
    (|f| f.input.shape[0] = -1, INVALID, "input has size -1 on axis 0"),
    (|f| f.input.shape[3] = i64::MAX, UNSUPPORTED, "past the limit of 2^48 bytes"),
    (|f| f.input.strides[0] = i64::MIN, UNSUPPORTED, "past the limit of 2^48 bytes"),
    (|f| f.input.raw.ndim = 3, INVALID, "input has shape [2, 6, 5]; it must be [N, C, H, W]"),
    (|f| f.input.raw.ndim = 99, UNSUPPORTED, "input has 99 dimensions"),
    (|f| f.input.raw.shape = null(), INVALID, "input has 4 dimensions but its shape is null"),
    (|f| f.input.raw.dtype = DType::I32.to_abi(), INVALID, "input is int32; it must be float32, float16"),
    (|f| f.input.raw.dtype.lanes = 4, UNSUPPORTED, "input has type code 2 with 32 bits and 4 lanes"),
    (|f| f.weight.raw.dtype = DType::F16.to_abi(), INVALID, "weight is float16; it must be float32, like input"),
    (|f| f.offset.raw.device = Device::Cuda(1).to_abi(), INVALID, "offset is on GPU 1 but input is on"),
    (|f| f.offset.raw.device.device_type = 7, UNSUPPORTED, "offset has device_type 7"),
    (|f| f.args.weight = null(), INVALID, "weight is null"),
    (|f| f.weight.raw.data = null_mut(), INVALID, "weight has 216 elements but its data is null"),
    (|f| f.weight.raw.byte_offset = 2, INVALID, "float32 must be aligned to 4 bytes"),
    (|f| f.input.raw.data = f.output.raw.data, INVALID, "output overlaps input"),
    (
        |f| f.epilogue.residual.as_mut().unwrap().raw.data = f.output.raw.data.wrapping_byte_add(4),
        INVALID,
        "output overlaps residual",
    ),
    (|f| f.output.strides[2] = 0, INVALID, "the elements of an output must not share memory"),
    (|f| f.epilogue.bias.as_mut().unwrap().shape[0] = 3, INVALID, "bias has shape [3]; it must be [4]"),
    (|f| f.epilogue.raw.activation = 5, UNSUPPORTED, "epilogue.activation is 5"),
    (|f| f.epilogue.raw.reserved = 1, INVALID, "epilogue.reserved is 1"),
    (|f| f.args.struct_size = 0, INVALID, "args.struct_size is 0"),
    (|f| f.runner.raw.flags = 1 << 20, UNSUPPORTED, "exec.flags has the unknown bits 0x100000"),
    (|f| f.runner.raw.threads = -1, INVALID, "exec.threads is -1"),
];

fn bad_arguments_are_named(device: Device) {
    for (spoil, status, text) in REFUSALS {
        let mut fixture = fixture(device);
        spoil(&mut fixture);
        fixture.run().expect_err(text).assert_is(*status, text);
        assert!(fixture.output.is_untouched(), "{text}");
    }
}

fn a_bad_workspace_is_named(device: Device) {
    let refusals: [Refusal; 4] = [
        (|f| f.runner.raw.workspace_bytes -= 1, TENON_ERROR_WORKSPACE_TOO_SMALL, "; this call needs"),
        (|f| f.runner.raw.workspace = null_mut(), INVALID, "workspace is null"),
        (|f| f.runner.raw.workspace = f.runner.raw.workspace.wrapping_byte_add(16), INVALID, "aligned to 256 bytes"),
        (|f| f.runner.raw.workspace = f.input.raw.data, INVALID, "input overlaps the workspace"),
    ];
    for (spoil, status, text) in refusals {
        let mut f = fixture(device);
        let mut bytes = 0;
        // SAFETY: the fixture's own tensors; the workspace is refused before it is used.
        unsafe {
            call(|error| tenon_deform_conv2d_forward_workspace(&f.runner.raw, &f.args, &mut bytes, error)).unwrap();
            f.runner.reserve(bytes);
            spoil(&mut f);
            call(|error| tenon_deform_conv2d_forward(&f.runner.raw, &f.args, error))
                .unwrap_err()
                .assert_is(status, text);
        }
        assert!(f.output.is_untouched(), "{text}");
    }
}

#[test]
fn null_arguments_and_a_null_error_are_safe() {
    let f = fixture(Device::Cpu);
    // SAFETY: every pointer is null or the fixture's.
    unsafe {
        assert_eq!(tenon_deform_conv2d_forward(null(), &f.args, null_mut()), INVALID);
        call(|error| tenon_deform_conv2d_forward(&f.runner.raw, null(), error))
            .unwrap_err()
            .assert_is(INVALID, "args is null");
        let query = |error| tenon_deform_conv2d_forward_workspace(&f.runner.raw, &f.args, null_mut(), error);
        call(query).unwrap_err().assert_is(INVALID, "bytes is null");
    }
}

#[test]
fn a_gpu_that_is_not_there_is_named() {
    let exec = tenon_testkit::Runner::new(Device::Cpu, 0).raw;
    // SAFETY: `exec` is a local.
    let failure = call(|error| unsafe { tenon_deform_prepare(&exec, Device::Cuda(999).to_abi(), error) }).unwrap_err();
    let causes = [
        (INVALID, "device_id is 999"),
        (TENON_ERROR_CUDA_UNAVAILABLE, "no NVIDIA driver"),
        (TENON_ERROR_CUDA_UNAVAILABLE, "no GPU is available"),
        (TENON_ERROR_CUDA_UNAVAILABLE, "built without nvcc"),
    ];
    assert!(
        causes.iter().any(|(status, text)| failure.status == *status && failure.message.contains(text)),
        "{failure:?}"
    );
}
