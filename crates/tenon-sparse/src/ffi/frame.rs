use std::ffi::c_void;
use std::sync::Arc;

use tenon_core::abi::*;
use tenon_core::ffi::{destroy_handle, new_handle, write_result};
use tenon_core::{Device, growable, require, supported};
use tenon_runtime::Queue;
use tenon_runtime::export::with_handles;

use super::offer_array;
use crate::handles::Frame;

/// One pass through a network. It sizes each list of sites that is made from its sets and trees. Wherever a call takes
/// a frame, null is one that waits: results have exactly their own rows, and a fault is returned at once.
pub struct tenon_sparse_frame(Arc<Frame>);

impl tenon_sparse_frame {
    pub(super) unsafe fn or_waiting(frame: *const Self) -> Arc<Frame> {
        // SAFETY: the C caller's promise.
        unsafe { frame.as_ref() }.map(|frame| frame.0.clone()).unwrap_or_default()
    }
}

/// The frame never waits, so it can be captured: counts stay on the device, results have their capacity's rows, and
/// faults go to its report. Make it inside the capture, so that each replay clears the report.
pub const TENON_SPARSE_FRAME_NO_WAIT: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct tenon_sparse_frame_create_args {
    /// `sizeof(tenon_sparse_frame_create_args)`.
    pub struct_size: usize,
    /// With `TENON_SPARSE_FRAME_NO_WAIT`: where the report lives.
    pub device: tenon_device,
    /// Likewise: the expected count of each list, in the order in which they are made. A capacity is `margin` times that.
    pub counts: *const i64,
    pub list_count: usize,
    pub margin: f64,
    /// For calibration, in a frame that waits: is told each list's number and count. It must not throw or call Tenon.
    pub observe: Option<unsafe extern "C" fn(context: *mut c_void, list: usize, count: i64)>,
    pub observe_context: *mut c_void,
    /// `TENON_SPARSE_FRAME_NO_WAIT`, or 0.
    pub flags: u64,
    /// Written.
    pub frame: *mut *mut tenon_sparse_frame,
    /// Optional, written: for `tenon_sparse_report_check` and the calls that take a report. Null if the frame waits.
    pub report: *mut *mut tenon_array,
}

growable!(tenon_sparse_frame_create_args => 80);

/// Far more than any network has.
const MAX_LISTS: usize = 1 << 12;

/// Makes a frame.
pub unsafe extern "C" fn tenon_sparse_frame_create(
    exec: *const tenon_exec,
    args: *const tenon_sparse_frame_create_args,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: the C caller's promise.
    unsafe {
        with_handles("sparse_frame_create", exec, args, error, |exec, args| {
            supported!(
                args.flags <= TENON_SPARSE_FRAME_NO_WAIT,
                "args.flags is {:#x}, which has unknown bits",
                args.flags
            );
            require!(!args.frame.is_null(), "frame is null");
            let frame = if args.flags != 0 {
                supported!(args.list_count <= MAX_LISTS, "list_count is {}; the limit is {MAX_LISTS}", args.list_count);
                require!(args.list_count == 0 || !args.counts.is_null(), "counts is null");
                require!(args.margin >= 0.0, "margin is {}; it cannot be negative", args.margin);
                require!(args.observe.is_none(), "observe is given, but a frame that does not wait sees no counts");
                let counts: Vec<_> = (0..args.list_count).map(|list| args.counts.add(list).read_unaligned()).collect();
                require!(counts.iter().all(|&count| count >= 0), "counts is {counts:?}; none can be negative");
                let queue = Queue::new(exec, Device::from_abi("device", args.device)?)?;
                Frame::no_wait(&queue, counts.into_iter().map(|count| count as usize).collect(), args.margin)?
            } else if let Some(observe) = args.observe {
                let context = args.observe_context as usize;
                Frame::calibrating(Box::new(move |list, count| observe(context as _, list, count as i64)))
            } else {
                Frame::default()
            };
            offer_array(args.report, frame.report());
            write_result("frame", args.frame, new_handle(tenon_sparse_frame(Arc::new(frame))))
        })
    }
}

/// Its sets and trees go on working. Null is ignored.
pub unsafe extern "C" fn tenon_sparse_frame_destroy(frame: *mut tenon_sparse_frame) {
    // SAFETY: the C caller's promise.
    unsafe { destroy_handle(frame) }
}
