use std::ffi::{CString, c_char};

use tenon_core::abi::*;
use tenon_core::ffi::{Growable, destroy_handle, guard, new_handle, read_handle, read_struct, write_result};
use tenon_core::{DType, Device, growable, require};
use tenon_runtime::export::with_handles;
use tenon_runtime::file::parse_either;

use crate::onnx;
use crate::run::{DEFAULT_MARGIN, Network};

/// A loaded network with its weights on one device. Any number of threads and streams may run it at once.
pub struct tenon_network {
    pub(super) network: Network,
    /// The output names, each with its NUL.
    names: Vec<u8>,
    notes: CString,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_network_load_args {
    /// `sizeof(tenon_network_load_args)`.
    pub struct_size: usize,
    /// Of an ONNX file from `tenon.export` or from NVIDIA's exporter.
    pub path: *const c_char,
    /// In the place of `path`: the file's bytes, as uint8 [size] on the CPU.
    pub file: *const tenon_tensor,
    pub device: tenon_device,
    /// float32, float16 or bfloat16. All zeros means the file's.
    pub dtype: tenon_dtype,
    /// Must be 0.
    pub reserved: i32,
    /// Capacities are this many times the largest counts seen. 0 means 1.25.
    pub margin: f64,
    /// Written.
    pub network: *mut *mut tenon_network,
}

/// Its strings live as long as the network.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_network_info {
    /// `sizeof(tenon_network_info)`, set by the caller.
    pub struct_size: usize,
    pub dtype: tenon_dtype,
    /// 1 if the file stores a voxeliser, and else 0.
    pub takes_points: i32,
    /// The columns of the points or the features.
    pub channels: i64,
    /// The indices have one more column.
    pub dimensions: i64,
    pub output_count: i64,
    /// One after another, each with its NUL.
    pub output_names: *const c_char,
    /// Where running it departs from the file, a line for each; usually empty.
    pub notes: *const c_char,
    /// The memory that it holds for warmed-up frames that are not running, beside weights and inputs.
    pub arena_bytes: usize,
}

growable!(tenon_network_load_args => 56, tenon_network_info => 64);

/// Reads a file, and puts its weights on the device. It waits, and takes no memory from `exec`.
pub unsafe extern "C" fn tenon_network_load(
    exec: *const tenon_exec,
    args: *const tenon_network_load_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("network_load", exec, args, error, |exec, args| {
            require!(args.reserved == 0, "args.reserved is {}; it must be 0", args.reserved);
            require!(!args.network.is_null(), "network is null");
            let device = Device::from_abi("device", args.device)?;
            let dtype = (args.dtype.bits != 0).then(|| DType::from_abi("dtype", args.dtype)).transpose()?;
            let graph = parse_either(exec, args.path, args.file, onnx::import)?;
            let names =
                graph.outputs.iter().flat_map(|it| it.name.bytes().filter(|&byte| byte != 0).chain([0])).collect();
            let notes = CString::new(graph.notes.join("\n")).unwrap_or_default();
            let network = Network::new(
                graph,
                exec,
                device,
                dtype,
                if args.margin == 0.0 { DEFAULT_MARGIN } else { args.margin },
            )?;
            write_result("network", args.network, new_handle(tenon_network { network, names, notes }))
        })
    }
}

/// Fills `info`.
pub unsafe extern "C" fn tenon_network_describe(
    network: *const tenon_network,
    info: *mut tenon_network_info,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise. No caller's struct is shorter than today's.
    unsafe {
        guard("network_describe", error, || {
            let (tenon_network { network, names, notes }, _) =
                (read_handle("network", network)?, read_struct("info", info)?);
            let filled = tenon_network_info {
                dtype: network.dtype.to_abi(),
                takes_points: network.graph.voxelizer.is_some().into(),
                channels: network.channels() as i64,
                dimensions: network.graph.dimensions as i64,
                output_count: network.graph.outputs.len() as i64,
                output_names: names.as_ptr().cast(),
                notes: notes.as_ptr(),
                arena_bytes: network.arena_bytes(),
                ..Growable::new()
            };
            write_result("info", info, filled)
        })
    }
}

/// Its results live on. Null is ignored.
pub unsafe extern "C" fn tenon_network_destroy(network: *mut tenon_network) {
    // SAFETY: the C caller's promise.
    unsafe { destroy_handle(network) }
}
