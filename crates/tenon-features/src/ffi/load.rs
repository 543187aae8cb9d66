use std::ffi::c_char;

use tenon_core::abi::*;
use tenon_core::ffi::{destroy_handle, new_handle, read_struct, write_result};
use tenon_core::{Device, Exec, Result, growable, require, supported};
use tenon_runtime::export::with_handles;
use tenon_runtime::file::parse_either;

use crate::aliked::Aliked;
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
    /// Where the model will run, which must be the CPU.
    pub device: tenon_device,
}

growable!(tenon_features_weights => 32, tenon_features_aliked_load_args => 24, tenon_features_lightglue_load_args => 24);

unsafe fn load<Handle: Send + Sync>(
    exec: &Exec,
    weights: *const tenon_features_weights,
    model: *mut *mut Handle,
    parse: impl FnOnce(Vec<u8>) -> Result<Handle>,
) -> Result<()> {
    // SAFETY: the C caller's promise.
    unsafe {
        let weights = read_struct("weights", weights)?;
        let device = Device::from_abi("device", weights.device)?;
        supported!(device == Device::Cpu, "device is {device}; ALIKED and LightGlue run only on the CPU");
        require!(!model.is_null(), "model is null");
        write_result("model", model, new_handle(parse_either(exec, weights.path, weights.file, parse)?))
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
            load(exec, args.weights, args.model, |file| {
                Aliked::load(file, exec.isa).map(|model| tenon_features_aliked { model })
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
            load(exec, args.weights, args.model, |file| {
                LightGlue::load(file, exec.isa).map(|model| tenon_features_lightglue { model })
            })
        })
    }
}

/// Its results live on. Null is ignored.
pub unsafe extern "C" fn tenon_features_lightglue_destroy(model: *mut tenon_features_lightglue) {
    // SAFETY: the C caller's promise.
    unsafe { destroy_handle(model) }
}
