//! A CUDA context, and the memory, streams and graphs in it. Addresses and the driver's handles are plain numbers.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES;
use cudarc::driver::sys::{CUdevice, CUstream_flags, CUstreamCaptureMode};
use tenon_core::ffi::catch;
use tenon_core::{Result, require};

use crate::device;
use crate::driver::{Driver, call};

/// Null, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD` name a stream of whichever context is current.
const LAST_DEFAULT_STREAM: usize = 2;
const LEGACY_STREAM: usize = 1;

#[derive(Clone, Copy)]
pub struct Context {
    pub(crate) driver: &'static Driver,
    pub(crate) raw: usize,
}

impl Context {
    /// The stream's, else the current one if it is on GPU `ordinal`, else that GPU's primary context.
    ///
    /// # Safety
    /// `stream` is a default stream or a live one, here and in every other method that takes one.
    pub unsafe fn of(ordinal: i32, stream: usize) -> Result<Self> {
        let driver = Driver::get()?;
        // SAFETY: the caller's promise.
        unsafe { Self::on(driver, device::handle(driver, ordinal)?, stream) }
    }

    pub(crate) unsafe fn on(driver: &'static Driver, device: CUdevice, stream: usize) -> Result<Self> {
        let current_device = || {
            let mut handle = -1;
            // SAFETY: the pointer is to a local.
            unsafe { call!(driver, cuCtxGetDevice(&mut handle)) }.map(|()| handle)
        };
        if stream <= LAST_DEFAULT_STREAM {
            let current = current(driver)?;
            let serves = current != 0 && current_device()? == device;
            return Ok(Self { driver, raw: if serves { current } else { primary(driver, device)? } });
        }
        let mut raw = null_mut();
        // SAFETY: the caller's promise.
        unsafe { call!(driver, cuStreamGetCtx(stream as _, &mut raw)) }?;
        let context = Self { driver, raw: raw as usize };
        let on = context.enter(current_device)?;
        require!(on == device, "exec.stream belongs to GPU {on} but the tensors are on GPU {device}");
        Ok(context)
    }

    /// Runs `work` with this context current, and leaves the thread's as it was.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if current(self.driver)? == self.raw {
            return work();
        }
        // SAFETY: the driver gave out this context.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.raw as _)) }?;
        let result = catch(work);
        // SAFETY: this undoes the push above.
        let restored = unsafe { call!(self.driver, cuCtxPopCurrent_v2(&mut null_mut())) };
        result.and_then(|value| restored.map(|()| value))
    }

    /// Like `enter`, for work that makes something, which `undo` destroys if the call fails after that.
    fn make(&self, work: impl FnOnce(&mut usize) -> Result<()>, undo: unsafe fn(&Self, usize)) -> Result<usize> {
        let mut made = 0;
        let result = self.enter(|| work(&mut made));
        if result.is_err() && made != 0 {
            // SAFETY: nothing else has seen it.
            unsafe { undo(self, made) };
        }
        result.map(|()| made)
    }

    /// Also while a graph is being captured.
    pub fn allocate(&self, bytes: usize) -> Result<usize> {
        let driver = self.driver;
        // SAFETY: the pointer is to a local of an address's size.
        let allocate = |address: &mut usize| unsafe { call!(driver, cuMemAlloc_v2((&raw mut *address).cast(), bytes)) };
        self.make(|address| driver.outside_capture_rules(|| allocate(address)), Self::free)
    }

    /// Failures are dropped, as in the other methods that destroy: the driver may have shut down.
    ///
    /// # Safety
    /// `address` is from [`Self::allocate`], and is not used again.
    pub unsafe fn free(&self, address: usize) {
        let (driver, mut freed) = (self.driver, false);
        let mut free = || {
            let is_first = !std::mem::replace(&mut freed, true);
            // SAFETY: the caller's promise.
            if is_first { unsafe { call!(driver, cuMemFree_v2(address as u64)) } } else { Ok(()) }
        };
        // A failure on the way there would otherwise leak the block.
        _ = (0..2).find(|_| self.enter(|| driver.outside_capture_rules(&mut free)).is_ok());
    }

    pub fn create_stream(&self) -> Result<usize> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local of a stream's size.
        let create =
            |stream: &mut usize| unsafe { call!(self.driver, cuStreamCreate((&raw mut *stream).cast(), flags)) };
        self.make(create, Self::destroy_stream)
    }

    /// # Safety
    /// `stream` is from [`Self::create_stream`], and is not used again.
    pub unsafe fn destroy_stream(&self, stream: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.driver.cuStreamDestroy_v2)(stream as _) };
    }

    /// # Safety
    /// `graph` is from [`Stream::end_capture`], and is not used again.
    pub unsafe fn destroy_graph(&self, graph: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.driver.cuGraphExecDestroy)(graph as _) };
    }
}

/// A stream, which this does not own, with its context.
#[derive(Clone, Copy)]
pub struct Stream {
    pub context: Context,
    raw: usize,
}

impl Stream {
    /// # Safety
    /// `raw` is a default stream, or one of `context` that lives while the result is used.
    pub unsafe fn new(context: Context, raw: usize) -> Self {
        Self { context, raw }
    }

    pub fn raw(&self) -> usize {
        self.raw
    }

    /// A number that no other stream of the process has had. Asking during a capture would ruin that.
    pub fn id(&self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the pointer is to a local.
        self.context.enter(|| unsafe { call!(self.context.driver, cuStreamGetId(self.raw as _, &mut id)) })?;
        Ok(id)
    }

    /// Such a number for the capture that the stream is in, if any.
    pub fn capture(&self) -> Result<Option<u64>> {
        let (driver, mut status, mut id) = (self.context.driver, 0, 0);
        // SAFETY: the pointers are to locals, or null for what is not wanted.
        self.context.enter(|| unsafe {
            call!(
                driver,
                cuStreamGetCaptureInfo_v2(self.raw as _, &mut status, &mut id, null_mut(), null_mut(), null_mut())
            )
        })?;
        Ok((status != 0).then_some(id))
    }

    /// In a capture, the nodes that the next one will follow.
    pub fn last_nodes(&self) -> Result<Vec<usize>> {
        let (driver, mut nodes, mut count) = (self.context.driver, std::ptr::null(), 0);
        // SAFETY: the pointers are to locals, or null. The driver's list lasts until the next call on this stream.
        self.context.enter(|| unsafe {
            call!(
                driver,
                cuStreamGetCaptureInfo_v2(self.raw as _, &mut 0, null_mut(), null_mut(), &mut nodes, &mut count)
            )?;
            Ok((0..count).map(|at| *nodes.add(at)).collect())
        })
    }

    /// Replaces them.
    ///
    /// # Safety
    /// The nodes are from [`Self::last_nodes`] in this capture.
    pub unsafe fn follow(&self, nodes: &[usize]) -> Result<()> {
        let (driver, replace) = (self.context.driver, CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32);
        // SAFETY: the caller's promise.
        self.context.enter(|| unsafe {
            call!(driver, cuStreamUpdateCaptureDependencies(self.raw as _, nodes.as_ptr(), nodes.len(), replace))
        })
    }

    /// For a call that will wait.
    pub fn expect_no_capture(&self) -> Result<()> {
        require!(
            self.capture()?.is_none(),
            "exec.stream is being captured, so the call cannot wait for it; make it after a replay"
        );
        Ok(())
    }

    pub fn synchronize(&self) -> Result<()> {
        self.expect_no_capture()?;
        // SAFETY: the promise made to `new`.
        self.context.enter(|| unsafe { call!(self.context.driver, cuStreamSynchronize(self.raw as _)) })
    }

    /// Between any two kinds of memory.
    ///
    /// # Safety
    /// Both sides hold `bytes` until the stream has made the copy.
    pub unsafe fn copy(&self, target: usize, source: usize, bytes: usize) -> Result<()> {
        let (driver, stream) = (self.context.driver, self.raw as _);
        // SAFETY: the caller's promise.
        self.context.enter(|| unsafe { call!(driver, cuMemcpyAsync(target as u64, source as u64, bytes, stream)) })
    }

    /// Other threads may go on as usual meanwhile.
    pub fn begin_capture(&self) -> Result<()> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as i32;
        // SAFETY: the promise made to `new`.
        self.context.enter(|| unsafe { call!(self.context.driver, cuStreamBeginCapture_v2(self.raw as _, mode)) })
    }

    pub fn expect_capturable(&self) -> Result<()> {
        require!(self.raw > LEGACY_STREAM, "the legacy default stream cannot be captured; use another");
        Ok(())
    }

    /// Ends the capture even if it fails. Returns a graph that can be launched, if `wanted`, and otherwise 0.
    pub fn end_capture(&self, wanted: bool) -> Result<usize> {
        let mut ended = false;
        let graph = self.try_to_end_capture(wanted, &mut ended);
        // A failure on the way there would leave the thread capturing.
        if !ended {
            _ = self.try_to_end_capture(false, &mut ended);
        }
        graph
    }

    fn try_to_end_capture(&self, wanted: bool, ended: &mut bool) -> Result<usize> {
        let (driver, mut recorded) = (self.context.driver, null_mut());
        // SAFETY: the pointers are to locals, and each handle comes from the call before.
        let end = |graph: &mut usize| unsafe {
            *ended = true;
            let mut result = call!(driver, cuStreamEndCapture(self.raw as _, &mut recorded));
            if wanted && result.is_ok() {
                result = call!(driver, cuGraphInstantiateWithFlags((&raw mut *graph).cast(), recorded, 0));
            }
            if !recorded.is_null() {
                (driver.cuGraphDestroy)(recorded);
            }
            result
        };
        self.context.make(end, Context::destroy_graph)
    }

    /// # Safety
    /// `graph` is from [`Self::end_capture`], and the memory that it uses is alive.
    pub unsafe fn launch_graph(&self, graph: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.enter(|| unsafe { call!(self.context.driver, cuGraphLaunch(graph as _, self.raw as _)) })
    }
}

fn current(driver: &Driver) -> Result<usize> {
    let mut context = null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuCtxGetCurrent(&mut context)) }.map(|()| context as usize)
}

/// Retained once and never released, since the caller's memory may live in it. `cudaDeviceReset` undoes that.
fn primary(driver: &Driver, device: CUdevice) -> Result<usize> {
    static RETAINED: Mutex<BTreeMap<CUdevice, usize>> = Mutex::new(BTreeMap::new());
    let mut retained = RETAINED.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut flags, mut active, mut context) = (0, 0, null_mut());
    // SAFETY: the pointers are to locals.
    unsafe { call!(driver, cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)) }?;
    if let Some(&known) = retained.get(&device).filter(|_| active != 0) {
        return Ok(known);
    }
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut context, device)) }?;
    retained.insert(device, context as usize);
    Ok(context as usize)
}
