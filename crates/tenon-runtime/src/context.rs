//! A device with a stream and a pool, and the graphs that are captured there.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};

use tenon_core::abi::*;
use tenon_core::ffi::{Growable, catch, destroy_handle, guard, new_handle, read_handle, write_result};
use tenon_core::{Device, Error, Exec, Result, require};
use tenon_cuda::Stream;

use crate::Queue;
use crate::pool::{Lease, Pool};

pub struct Context {
    pub device: Device,
    stream: Option<Stream>,
    owns_stream: bool,
    pool: Arc<Pool>,
    /// The driver forgets a capture's number once that has failed.
    capture: Mutex<Option<u64>>,
    allocator: Lent,
}

/// The context as a `tenon_allocator`.
struct Lent(tenon_allocator);
// SAFETY: it points at its own context, which may be used from any thread.
unsafe impl Send for Lent {}
// SAFETY: as above.
unsafe impl Sync for Lent {}

impl Context {
    /// Without a stream, it makes its own.
    ///
    /// # Safety
    /// `stream` is a default stream, or outlives the context and its graphs.
    pub unsafe fn new(device: Device, stream: Option<usize>) -> Result<Arc<Self>> {
        let queue = match device {
            Device::Cpu => None,
            // SAFETY: the caller's promise, or a stream that `drop` destroys.
            Device::Cuda(ordinal) => Some(unsafe {
                let gpu = tenon_cuda::Context::of(ordinal, stream.unwrap_or(0))?;
                Stream::new(gpu, stream.map_or_else(|| gpu.create_stream(), Ok)?)
            }),
        };
        Ok(Arc::new_cyclic(|own| Self {
            device,
            stream: queue,
            owns_stream: stream.is_none(),
            pool: Pool::new(queue.map(|stream| stream.context)),
            capture: Mutex::new(None),
            allocator: Lent(tenon_allocator {
                allocate: Some(allocate),
                context: own.as_ptr() as _,
                ..Growable::new()
            }),
        }))
    }

    /// `exec` with this context's stream and allocator. It is valid while the context lives.
    pub fn lend_to(&self, exec: tenon_exec) -> tenon_exec {
        tenon_exec { stream: self.stream.map_or(0, |stream| stream.raw()) as _, allocator: &self.allocator.0, ..exec }
    }

    /// The same for checked settings.
    ///
    /// # Safety
    /// The context outlives the result's use.
    pub unsafe fn lend(&self, settings: &Exec) -> Result<Exec> {
        // SAFETY: the caller's promise.
        Ok(settings.in_place_of(&unsafe { Exec::read(&self.lend_to(Growable::new())) }?))
    }

    /// Reused, in the stream's order, once it is released.
    pub fn allocate(&self, bytes: usize) -> Result<Lease> {
        self.pool.take(bytes, self.stream.map_or(Ok(None), |stream| stream.capture())?)
    }

    pub fn trim(&self) {
        self.pool.trim(None);
    }

    /// # Safety
    /// Both sides hold `bytes` until the copy is made.
    pub unsafe fn copy(&self, target: usize, source: usize, bytes: usize, wait: bool) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { crate::queue::copy(self.stream.as_ref(), target, source, bytes, wait) }
    }

    pub fn synchronize(&self) -> Result<()> {
        self.stream.map_or(Ok(()), |stream| stream.synchronize())
    }

    fn gpu_stream(&self) -> Result<Stream> {
        self.stream.ok_or_else(|| Error::Invalid("only a context on a GPU can record a graph".into()))
    }

    pub fn begin_capture(&self) -> Result<()> {
        let stream = self.gpu_stream()?;
        stream.expect_capturable()?;
        require!(stream.capture()?.is_none(), "the stream is already being captured");
        // It may have begun although a call failed.
        let begun =
            stream.begin_capture().and_then(|()| stream.capture()).inspect_err(|_| _ = stream.end_capture(false));
        *self.capture.lock().unwrap_or_else(PoisonError::into_inner) = begun?;
        Ok(())
    }

    /// Ends the capture whatever happens, and makes a graph of it if that is `wanted`.
    pub fn end_capture(self: &Arc<Self>, wanted: bool) -> Result<Option<Graph>> {
        let stream = self.gpu_stream()?;
        let capture = self.capture.lock().unwrap_or_else(PoisonError::into_inner).take();
        let capture = capture.ok_or_else(|| Error::Invalid("no capture has begun in this context".into()))?;
        // Dropping it retires the capture's memory.
        let mut graph = Graph { context: self.clone(), capture, raw: 0 };
        graph.raw = stream.end_capture(wanted)?;
        Ok(wanted.then_some(graph))
    }

    /// Records what `work` queues.
    pub fn capture<T>(self: &Arc<Self>, work: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
        self.begin_capture()?;
        let result = catch(work);
        let graph = self.end_capture(result.is_ok());
        let result = result?;
        Ok((graph?.expect("it was wanted"), result))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(stream) = self.stream.filter(|_| self.owns_stream) {
            // SAFETY: `new` made it, and the graphs that used it are gone.
            unsafe { stream.context.destroy_stream(stream.raw()) };
        }
    }
}

pub struct Graph {
    context: Arc<Context>,
    capture: u64,
    raw: usize,
}

impl Graph {
    /// # Safety
    /// The memory that the graph uses, but did not allocate, is alive.
    pub unsafe fn replay(&self) -> Result<()> {
        // SAFETY: the caller's promise; the pool keeps the rest.
        unsafe { self.context.gpu_stream()?.launch_graph(self.raw) }
    }

    /// The same on another stream of its GPU.
    ///
    /// # Safety
    /// As for [`Self::replay`].
    pub unsafe fn replay_in(&self, queue: &Queue) -> Result<()> {
        assert_eq!(queue.device, self.context.device);
        // SAFETY: the caller's promise.
        unsafe { queue.stream.as_ref().expect("a graph is on a GPU").launch_graph(self.raw) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Some(stream) = self.context.stream.filter(|_| self.raw != 0) {
            // SAFETY: it is this value's own.
            unsafe { stream.context.destroy_graph(self.raw) };
        }
        self.context.pool.retire(self.capture);
    }
}

impl Lease {
    pub(crate) fn export(self) -> tenon_memory {
        unsafe extern "C" fn release(owner: *mut c_void) {
            // SAFETY: it is the handle below, and is released once.
            unsafe { destroy_handle(owner.cast::<Lease>()) }
        }
        tenon_memory { data: self.address as _, owner: new_handle(self).cast(), release: Some(release) }
    }
}

unsafe extern "C" fn allocate(
    context: *mut c_void,
    device: tenon_device,
    stream: *mut c_void,
    bytes: usize,
    memory: *mut tenon_memory,
    error: *mut tenon_error,
) -> tenon_status {
    // SAFETY: an allocator's `context` is passed back to it, and the other pointers are its caller's.
    unsafe {
        guard("allocate", error, || {
            let (context, device) =
                (read_handle("context", context.cast::<Context>())?, Device::from_abi("device", device)?);
            require!(device == context.device, "the tensors are on {device} but the context is on {}", context.device);
            require!(
                context.stream.is_none_or(|own| own.raw() == stream as usize),
                "exec.stream is not the stream of the allocator's context"
            );
            require!(!memory.is_null(), "memory is null");
            write_result("memory", memory, context.allocate(bytes)?.export())
        })
    }
}
