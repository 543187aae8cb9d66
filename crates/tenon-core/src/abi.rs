//! The types and constants of `<tenon/common.h>`. Their documentation becomes the header's.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_void};

/// The result of every call: `TENON_OK` or one of the `TENON_ERROR_*` values.
pub type tenon_status = i32;

/// The call worked.
pub const TENON_OK: tenon_status = 0;
/// An argument breaks a rule. Nothing was written, unless the fault is in the data, such as a duplicated coordinate.
pub const TENON_ERROR_INVALID_ARGUMENT: tenon_status = 1;
/// The arguments make sense, but this version cannot run them. Nothing was written.
pub const TENON_ERROR_UNSUPPORTED: tenon_status = 2;
/// The workspace is smaller than the matching `_workspace` call asks for. Nothing was written.
pub const TENON_ERROR_WORKSPACE_TOO_SMALL: tenon_status = 3;
/// Host or device memory ran out. The call can be retried.
pub const TENON_ERROR_OUT_OF_MEMORY: tenon_status = 4;
/// There is no usable driver, GPU or kernel image. CPU calls still work.
pub const TENON_ERROR_CUDA_UNAVAILABLE: tenon_status = 5;
/// A CUDA call failed; `driver_code` holds its `CUresult`.
pub const TENON_ERROR_CUDA: tenon_status = 6;
/// Earlier work faulted and left the CUDA context unusable.
pub const TENON_ERROR_CUDA_CONTEXT_RUINED: tenon_status = 7;
/// A fault in Tenon itself.
pub const TENON_ERROR_INTERNAL: tenon_status = 8;
/// A result has more rows than the caller made room for. The message says how many.
pub const TENON_ERROR_CAPACITY_EXCEEDED: tenon_status = 9;

/// Where a call explains its status. It is 1 KiB in every version.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tenon_error {
    pub status: tenon_status,
    /// The CUDA driver's own code, or 0.
    pub driver_code: i32,
    /// NUL-terminated UTF-8; empty after a success.
    pub message: [c_char; 1016],
}

/// Host memory.
pub const TENON_DEVICE_CPU: i32 = 1;
/// Memory of the GPU `device_id`.
pub const TENON_DEVICE_CUDA: i32 = 2;
/// Page-locked host memory, which Tenon treats as CPU memory.
pub const TENON_DEVICE_CUDA_HOST: i32 = 3;
/// Managed memory, which Tenon treats as memory of the GPU `device_id`.
pub const TENON_DEVICE_CUDA_MANAGED: i32 = 13;

/// Laid out like DLPack's `DLDevice`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_device {
    /// A `TENON_DEVICE_*` value.
    pub device_type: i32,
    pub device_id: i32,
}

/// Signed integers.
pub const TENON_DTYPE_INT: u8 = 0;
/// Unsigned integers.
pub const TENON_DTYPE_UINT: u8 = 1;
/// IEEE 754 floats.
pub const TENON_DTYPE_FLOAT: u8 = 2;
/// The upper 16 bits of a float32.
pub const TENON_DTYPE_BFLOAT: u8 = 4;

/// Laid out like DLPack's `DLDataType`: float32 is `{TENON_DTYPE_FLOAT, 32, 1}`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_dtype {
    /// A `TENON_DTYPE_*` value.
    pub code: u8,
    pub bits: u8,
    /// Always 1.
    pub lanes: u16,
}

/// A view of memory that the caller owns, laid out like DLPack's `DLTensor`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_tensor {
    /// May be null in an empty tensor and in a workspace query.
    pub data: *mut c_void,
    pub device: tenon_device,
    pub ndim: i32,
    pub dtype: tenon_dtype,
    pub shape: *const i64,
    /// In elements. Null means row-major without gaps.
    pub strides: *const i64,
    /// The first element is this many bytes past `data`.
    pub byte_offset: u64,
}

/// Lets float32 products round their operands to TF32 on a GPU.
pub const TENON_FLAG_ALLOW_TF32: u32 = 1;
/// Gives the same bits on every run, and therefore never uses cuBLAS.
pub const TENON_FLAG_DETERMINISTIC: u32 = 2;
/// Lets Tenon open cuBLAS when the process has none. Leave it off if libtorch may be loaded later.
pub const TENON_FLAG_LOAD_CUBLAS: u32 = 4;
/// Never uses cuBLAS.
pub const TENON_FLAG_NO_CUBLAS: u32 = 8;

/// The alignment of a workspace, in bytes.
pub const TENON_WORKSPACE_ALIGNMENT: usize = 256;

/// One piece of CPU work. It never throws.
pub type tenon_task = Option<unsafe extern "C" fn(task_context: *mut c_void, index: i64)>;

/// Calls `task(task_context, i)` once for each `i` below `count`, in any order and on any threads,
/// and returns when all have finished. It must not throw.
pub type tenon_parallel_for =
    Option<unsafe extern "C" fn(context: *mut c_void, count: i64, task: tenon_task, task_context: *mut c_void)>;

/// Memory that an allocator has handed out.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_memory {
    /// Aligned to `TENON_WORKSPACE_ALIGNMENT`.
    pub data: *mut c_void,
    pub owner: *mut c_void,
    /// Call it once with `owner`, from any thread. Work that is already queued on the memory's stream may still use it.
    pub release: Option<unsafe extern "C" fn(owner: *mut c_void)>,
}

/// Where a call takes the memory that it is not given. `<tenon/runtime.h>` has one, and a framework can lend its own.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_allocator {
    /// `sizeof(tenon_allocator)`.
    pub struct_size: usize,
    /// Fills `memory` with at least `bytes`, which is never 0, for use in the order of `stream`; or fills `error` and
    /// returns its status. It must not throw. The memory may outlive the allocator.
    pub allocate: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            device: tenon_device,
            stream: *mut c_void,
            bytes: usize,
            memory: *mut tenon_memory,
            error: *mut tenon_error,
        ) -> tenon_status,
    >,
    pub context: *mut c_void,
}

/// A tensor that Tenon has allocated, laid out like DLPack's `DLManagedTensor`. It outlives the handle that it came
/// from, and must not be written while that lives.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_array {
    /// Its `strides` are never null.
    pub tensor: tenon_tensor,
    /// Private.
    pub owner: *mut c_void,
    /// Call it once with the array, from any thread.
    pub release: Option<unsafe extern "C" fn(array: *mut tenon_array)>,
}

/// How one call runs. Zero is the default for every field after `struct_size`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_exec {
    /// `sizeof(tenon_exec)`.
    pub struct_size: usize,
    /// The `cudaStream_t` or `CUstream` for GPU work. Null is the legacy default stream.
    pub stream: *mut c_void,
    /// Scratch memory on the tensors' device, aligned to `TENON_WORKSPACE_ALIGNMENT`.
    pub workspace: *mut c_void,
    pub workspace_bytes: usize,
    /// Runs CPU work on the caller's threads instead of Tenon's own.
    pub parallel_for: tenon_parallel_for,
    pub parallel_for_context: *mut c_void,
    /// The most CPU threads to use; 0 means one for each available core.
    pub threads: i32,
    /// `TENON_FLAG_*` bits.
    pub flags: u32,
    /// Optional. With it, a call whose `workspace` is null allocates its own. Calls that make handles need it.
    pub allocator: *const tenon_allocator,
}

/// x
pub const TENON_ACTIVATION_NONE: i32 = 0;
/// max(x, 0)
pub const TENON_ACTIVATION_RELU: i32 = 1;
/// x, times `negative_slope` below 0.
pub const TENON_ACTIVATION_LEAKY_RELU: i32 = 2;
/// The scaled exponential unit, with PyTorch's constants.
pub const TENON_ACTIVATION_SELU: i32 = 3;
/// x * sigmoid(x)
pub const TENON_ACTIVATION_SILU: i32 = 4;

/// How a convolution finishes: `activation(scale * sum + bias + residual)`. Every part is optional.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_epilogue {
    /// `sizeof(tenon_epilogue)`.
    pub struct_size: usize,
    /// One value for each output channel, of the output's type, or float32 beside a half type.
    pub scale: *const tenon_tensor,
    /// Shaped and typed like `scale`.
    pub bias: *const tenon_tensor,
    /// Of the output's shape and type. It may be the output itself.
    pub residual: *const tenon_tensor,
    /// The slope of `TENON_ACTIVATION_LEAKY_RELU` below zero.
    pub negative_slope: f64,
    /// A `TENON_ACTIVATION_*` value.
    pub activation: i32,
    /// Must be 0.
    pub reserved: i32,
}
