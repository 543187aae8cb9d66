use std::ffi::c_char;

use tenon_core::abi::*;
use tenon_core::ffi::{destroy_handle, new_handle, read_struct, write_result};
use tenon_core::{DType, Device, Exec, Result, growable, require};
use tenon_runtime::export::with_handles;
use tenon_runtime::file::parse_either;

use crate::aliked::Aliked;
use crate::backend::Target;
use crate::lightglue::LightGlue;

/// A loaded extractor. Any number of threads may use it at once.
pub struct tenon_features_aliked {
    pub(super) model: Aliked,
}

/// A loaded matcher. Any number of threads may use it at once.
pub struct tenon_features_lightglue {
    pub(super) model: LightGlue,
}

/// A `state_dict` from `torch.save`, or safetensors. Nothing in the file is executed.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_features_weights {
    /// `sizeof(tenon_features_weights)`.
    pub struct_size: usize,
    /// Of the file.
    pub path: *const c_char,
    /// In the place of `path`: the file's bytes, as uint8 [size] on the CPU.
    pub file: *const tenon_tensor,
    /// Where the model will run, and its results will be. On a GPU it also takes tensors that are on the host. Each call
    /// there replays a graph, which the first call of each size records, and waits for its stream.
    pub device: tenon_device,
    /// What it computes in: float32, or on a GPU float16. All zeros means float32. Results are always float32.
    pub dtype: tenon_dtype,
    /// Must be 0.
    pub reserved: i32,
}

growable!(tenon_features_weights => 40, tenon_features_aliked_load_args => 24, tenon_features_lightglue_load_args => 24);

unsafe fn load<Handle: Send + Sync>(
    exec: &Exec,
    weights: *const tenon_features_weights,
    model: *mut *mut Handle,
    parse: impl FnOnce(Vec<u8>, &Target) -> Result<Handle>,
) -> Result<()> {
    // SAFETY: the C caller's promise.
    unsafe {
        let weights = read_struct("weights", weights)?;
        let device = Device::from_abi("device", weights.device)?;
        let dtype = if weights.dtype.bits == 0 { DType::F32 } else { DType::from_abi("dtype", weights.dtype)? };
        require!(weights.reserved == 0, "weights.reserved is {}; it must be 0", weights.reserved);
        require!(!model.is_null(), "model is null");
        let target = Target::new(exec, device, dtype)?;
        write_result(
            "model",
            model,
            new_handle(parse_either(exec, weights.path, weights.file, |file| parse(file, &target))?),
        )
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_features_aliked_load_args {
    /// `sizeof(tenon_features_aliked_load_args)`.
    pub struct_size: usize,
    /// Of t16, n16, n16rot or n32.
    pub weights: *const tenon_features_weights,
    /// Written.
    pub model: *mut *mut tenon_features_aliked,
}

/// Reads ALIKED's weights. It takes no memory from `exec`.
pub unsafe extern "C" fn tenon_features_aliked_load(
    exec: *const tenon_exec,
    args: *const tenon_features_aliked_load_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("aliked_load", exec, args, error, |exec, args| {
            load(exec, args.weights, args.model, |file, target| {
                Aliked::load(file, target).map(|model| tenon_features_aliked { model })
            })
        })
    }
}

/// Its results live on. Null is ignored.
pub unsafe extern "C" fn tenon_features_aliked_destroy(model: *mut tenon_features_aliked) {
    // SAFETY: the C caller's promise.
    unsafe { destroy_handle(model) }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_features_lightglue_load_args {
    /// `sizeof(tenon_features_lightglue_load_args)`.
    pub struct_size: usize,
    /// For ALIKED, SuperPoint, DISK or SIFT.
    pub weights: *const tenon_features_weights,
    /// Written.
    pub model: *mut *mut tenon_features_lightglue,
}

/// Reads LightGlue's weights. It takes no memory from `exec`.
pub unsafe extern "C" fn tenon_features_lightglue_load(
    exec: *const tenon_exec,
    args: *const tenon_features_lightglue_load_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("lightglue_load", exec, args, error, |exec, args| {
            load(exec, args.weights, args.model, |file, target| {
                LightGlue::load(file, target).map(|model| tenon_features_lightglue { model })
            })
        })
    }
}

/// Its results live on. Null is ignored.
pub unsafe extern "C" fn tenon_features_lightglue_destroy(model: *mut tenon_features_lightglue) {
    // SAFETY: the C caller's promise.
    unsafe { destroy_handle(model) }
}
