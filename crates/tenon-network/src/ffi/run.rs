use tenon_core::abi::*;
use tenon_core::ffi::{destroy_handle, new_handle, read_handle, write_result};
use tenon_core::{Error, Tensor, growable, require, supported};
use tenon_runtime::Queue;
use tenon_runtime::export::with_handles;

use super::tenon_network;
use crate::run::{Input, Output};

/// The outputs of one frame, in memory from that call's allocator.
pub struct tenon_network_results {
    outputs: Vec<Output>,
    batch_size: usize,
}

/// A frame that outgrows the capacities returns `TENON_ERROR_CAPACITY_EXCEEDED`, instead of growing them and running
/// again. They come from the earlier frames with the same batch size and kind of input.
pub const TENON_NETWORK_FIXED_CAPACITIES: u64 = 1;

/// Give either `points` or `features` and `indices`, on the network's device.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_network_run_args {
    /// `sizeof(tenon_network_run_args)`.
    pub struct_size: usize,
    pub network: *const tenon_network,
    /// [N, channels], of any float type, if the file stores a voxeliser.
    pub points: *const tenon_tensor,
    /// int32 [batch_size + 1] on the CPU, from 0 up: sample b is the points from entry b up to entry b + 1. Null means one
    /// sample.
    pub batch_offsets: *const tenon_tensor,
    /// [N, channels], of any float type.
    pub features: *const tenon_tensor,
    /// Contiguous int32 [N, 1 + dimensions], batch index first.
    pub indices: *const tenon_tensor,
    /// At most 2^16. 0 means one more than the largest batch index, which on a GPU costs a copy to the host.
    pub batch_size: i64,
    /// `TENON_NETWORK_FIXED_CAPACITIES`, or 0.
    pub flags: u64,
    /// Written.
    pub results: *mut *mut tenon_network_results,
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_network_results_get_args {
    /// `sizeof(tenon_network_results_get_args)`.
    pub struct_size: usize,
    pub results: *const tenon_network_results,
    /// Which output.
    pub index: i64,
    /// Written: contiguous features, or a dense tensor with the batch first.
    pub values: *mut *mut tenon_array,
    /// Optional, written: a sparse output's int32 [rows, 1 + dimensions], and else null.
    pub indices: *mut *mut tenon_array,
    /// Optional, written: the four entries of a sparse output's `spatial_shape`.
    pub spatial_shape: *mut i64,
    /// Optional, written.
    pub batch_size: *mut i64,
}

growable!(tenon_network_run_args => 72, tenon_network_results_get_args => 56);

/// Runs one frame on `exec`'s stream, and waits until it is known to be right. It needs an allocator.
pub unsafe extern "C" fn tenon_network_run(
    exec: *const tenon_exec,
    args: *const tenon_network_run_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("network_run", exec, args, error, |exec, args| {
            let network = &read_handle("network", args.network)?.network;
            supported!(
                args.flags <= TENON_NETWORK_FIXED_CAPACITIES,
                "args.flags is {:#x}, which has unknown bits",
                args.flags
            );
            require!(args.batch_size >= 0, "batch_size is {}; it cannot be negative", args.batch_size);
            require!(!args.results.is_null(), "results is null");
            let (queue, batch_size) = (Queue::new(exec, network.device)?, args.batch_size as usize);
            let offsets = Tensor::read_optional("batch_offsets", args.batch_offsets)?;
            let input = if let Some(points) = Tensor::read_optional("points", args.points)? {
                require!(
                    args.features.is_null() && args.indices.is_null(),
                    "give either points, or features and indices"
                );
                Input::points(network, &queue, points, offsets, batch_size)
            } else {
                require!(offsets.is_none(), "batch_offsets goes with points; indices have their own batch column");
                let (features, indices) =
                    (Tensor::read("features", args.features)?, Tensor::read("indices", args.indices)?);
                Input::sparse(network, &queue, features, indices, batch_size)
            }?;
            let outputs = network.run(&queue, &input, args.flags != 0)?;
            let results = tenon_network_results { outputs, batch_size: input.form.batch_size };
            write_result("results", args.results, new_handle(results))
        })
    }
}

/// Hands out one output. It is ready in the order of the stream that ran the frame.
pub unsafe extern "C" fn tenon_network_results_get(
    exec: *const tenon_exec,
    args: *const tenon_network_results_get_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("network_results_get", exec, args, error, |_, args| {
            let tenon_network_results { outputs, batch_size } = read_handle("results", args.results)?;
            let missing = || Error::Invalid(format!("index is {}; there are {} outputs", args.index, outputs.len()));
            let Output { values, indices } = outputs.get(args.index as usize).ok_or_else(missing)?;
            require!(!args.values.is_null(), "values is null");
            args.values.write_unaligned(values.export());
            if !args.indices.is_null() {
                args.indices
                    .write_unaligned(indices.as_ref().map_or(std::ptr::null_mut(), |(array, _)| array.export()));
            }
            if !args.spatial_shape.is_null() {
                args.spatial_shape.cast::<[i64; 4]>().write_unaligned(indices.as_ref().map_or([0; 4], |it| it.1));
            }
            if !args.batch_size.is_null() {
                args.batch_size.write_unaligned(*batch_size as i64);
            }
            Ok(())
        })
    }
}

/// The arrays that it has handed out live on. Null is ignored.
pub unsafe extern "C" fn tenon_network_results_destroy(results: *mut tenon_network_results) {
    // SAFETY: the C caller's promise.
    unsafe { destroy_handle(results) }
}
