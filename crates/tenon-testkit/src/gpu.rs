//! The test's own use of the GPU. Everything here panics without one, so a GPU test cannot pass unrun.

use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys;

macro_rules! driver {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: test code; pointers are to locals or to buffers of the stated length.
        assert_eq!(unsafe { sys::$name($($argument),*) } as i32, 0, stringify!($name))
    };
}

/// Makes GPU 0's primary context current on this thread.
pub fn enter() {
    static CONTEXT: OnceLock<usize> = OnceLock::new();
    let context = *CONTEXT.get_or_init(|| {
        let mut context = null_mut();
        driver!(cuInit(0));
        driver!(cuDevicePrimaryCtxRetain(&mut context, 0));
        context as usize
    });
    driver!(cuCtxSetCurrent(context as sys::CUcontext));
}

pub fn leave() {
    driver!(cuCtxSetCurrent(null_mut()));
}

pub fn has_context() -> bool {
    let mut context = null_mut();
    driver!(cuCtxGetCurrent(&mut context));
    !context.is_null()
}

/// A stream that does not wait for the default one.
pub struct Stream(sys::CUstream);

thread_local!(static OWN: Stream = Stream::create());

impl Stream {
    fn create() -> Self {
        enter();
        let mut stream = null_mut();
        driver!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32));
        Self(stream)
    }

    /// This thread's stream, on which all its test traffic runs.
    pub fn own() -> sys::CUstream {
        OWN.with(|stream| stream.0)
    }
}

pub fn synchronize() {
    driver!(cuStreamSynchronize(Stream::own()));
}

pub fn synchronize_default_stream() {
    driver!(cuStreamSynchronize(null_mut()));
}

pub(crate) fn allocate(bytes: usize) -> usize {
    enter();
    let mut address = 0;
    driver!(cuMemAlloc_v2(&mut address, bytes));
    address as usize
}

pub(crate) fn try_allocate(bytes: usize) -> Option<usize> {
    let mut address = 0;
    // SAFETY: the pointer is to a local.
    (unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) } as i32 == 0).then_some(address as usize)
}

pub fn free_bytes() -> usize {
    let (mut free, mut total) = (0, 0);
    driver!(cuMemGetInfo_v2(&mut free, &mut total));
    free
}

pub(crate) fn free(address: usize) {
    // SAFETY: the address came from `allocate`. A failure only follows one that a test has reported.
    let _ = unsafe { sys::cuMemFree_v2(address as u64) };
}

pub(crate) fn fill(address: usize, byte: u8, bytes: usize) {
    driver!(cuMemsetD8Async(address as u64, byte, bytes, Stream::own()));
    synchronize();
}

pub(crate) fn upload(address: usize, bytes: &[u8]) {
    driver!(cuMemcpyHtoDAsync_v2(address as u64, bytes.as_ptr().cast(), bytes.len(), Stream::own()));
    synchronize();
}

pub(crate) fn download(address: usize, bytes: &mut [u8]) {
    driver!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address as u64, bytes.len(), Stream::own()));
    synchronize();
}

pub struct Graph(sys::CUgraphExec);

impl Graph {
    /// Records what `work` queues on this thread's stream.
    pub fn capture(work: impl FnOnce()) -> Self {
        let (stream, mut graph, mut runnable) = (Stream::own(), null_mut(), null_mut());
        driver!(cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
        work();
        driver!(cuStreamEndCapture(stream, &mut graph));
        driver!(cuGraphInstantiateWithFlags(&mut runnable, graph, 0));
        driver!(cuGraphDestroy(graph));
        Self(runnable)
    }

    pub fn replay(&self) {
        driver!(cuGraphLaunch(self.0, Stream::own()));
        synchronize();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is this value's own.
        let _ = unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}

/// The time of one `work`, from the best of a few replays of twenty.
pub fn microseconds(work: impl Fn()) -> f64 {
    let graph = Graph::capture(|| (0..20).for_each(|_| work()));
    let time = |_| {
        let start = std::time::Instant::now();
        graph.replay();
        start.elapsed().as_secs_f64() * 1e6 / 20.0
    };
    (0..3).map(time).fold(f64::INFINITY, f64::min)
}

pub fn limits() -> tenon_cuda::Limits {
    tenon_cuda::Limits::of(0, &crate::Runner::new(tenon_core::Device::Cuda(0), 0).exec()).unwrap()
}
