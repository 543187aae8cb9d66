//! One call's use of a GPU: the right context for its duration, and launches on the caller's stream.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::CUlaunchAttributeID::{
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION as CLUSTER, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION as OVERLAP,
};
use cudarc::driver::sys::{
    CUcontext, CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION, CUlaunchAttribute, CUlaunchAttributeValue,
    CUlaunchAttributeValue_union__bindgen_ty_1 as ClusterShape, CUlaunchConfig, CUmemorytype, CUpointer_attribute::*,
    CUstream,
};
use tenon_core::exec::CublasUse;
use tenon_core::ffi::{catch, fault_point};
use tenon_core::{Error, Exec, Result, Tensor, require};

use crate::device::DeviceInfo;
use crate::driver::{Driver, call};
use crate::{Limits, Module, cublas};

/// Null, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD` name a stream of whichever context is current.
const LAST_DEFAULT_STREAM: usize = 2;

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub blocks: [usize; 3],
    pub shared_bytes: usize,
    /// Whether the blocks along the second axis are one cluster.
    pub clustered: bool,
}

impl Launch {
    pub const THREADS: u32 = crate::params::BLOCK_THREADS;
    /// The largest cluster that every GPU with clusters can hold.
    pub const MAX_CLUSTER: usize = 8;

    pub fn blocks(blocks: usize) -> Self {
        Self { blocks: [blocks, 1, 1], shared_bytes: 0, clustered: false }
    }

    /// For a kernel whose threads stride over `items`, however many there are.
    pub fn striding(items: usize) -> Self {
        Self::blocks(items.div_ceil(Self::THREADS as usize).min(1 << 20))
    }
}

pub struct Gpu {
    pub(crate) driver: &'static Driver,
    pub(crate) context_id: u64,
    pub(crate) stream: CUstream,
    pub(crate) cublas: CublasUse,
    pub(crate) device: &'static DeviceInfo,
    capturing: Cell<Option<bool>>,
}

impl Gpu {
    /// Runs `work` in a context on GPU `ordinal`, and leaves the thread's context as it was. The context is the
    /// stream's, else the current one if it is on that GPU, else the GPU's primary context.
    pub fn with<T>(ordinal: i32, exec: &Exec, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let (driver, device, stream) = (Driver::get()?, DeviceInfo::of(ordinal)?, exec.stream as CUstream);
        let current_device = || {
            let mut handle = -1;
            // SAFETY: the pointer is to a local.
            unsafe { call!(driver, cuCtxGetDevice(&mut handle)) }.map(|()| handle)
        };
        let (mut current, mut context) = (null_mut(), null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuCtxGetCurrent(&mut current)) }?;
        if exec.stream > LAST_DEFAULT_STREAM {
            // SAFETY: whoever made the `Exec` promised a valid stream.
            unsafe { call!(driver, cuStreamGetCtx(stream, &mut context)) }?;
        } else if !current.is_null() && current_device()? == device.handle {
            context = current;
        } else {
            context = primary_context(driver, device)?;
        }

        let borrowed = context != current;
        if borrowed {
            // SAFETY: the driver has just returned this context.
            unsafe { call!(driver, cuCtxPushCurrent_v2(context)) }?;
        }
        let result = catch(|| {
            if exec.stream > LAST_DEFAULT_STREAM {
                let on = current_device()?;
                require!(on == device.handle, "exec.stream belongs to GPU {on} but the tensors are on GPU {ordinal}");
            }
            let mut context_id = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(driver, cuCtxGetId(context, &mut context_id)) }?;
            let gpu = Self { driver, context_id, stream, cublas: exec.cublas, device, capturing: Cell::new(None) };
            gpu.learn_limits()?;
            work(&gpu)
        });
        // SAFETY: this undoes the push above.
        let restored = if borrowed { unsafe { call!(driver, cuCtxPopCurrent_v2(&mut context)) } } else { Ok(()) };
        result.and_then(|value| restored.map(|()| value))
    }

    /// Only a loaded kernel knows its image: `CUDA_FORCE_PTX_JIT`, for one, makes the driver pass over machine code.
    fn learn_limits(&self) -> Result<()> {
        let &DeviceInfo { multiprocessors, shared_bytes, ref limits, .. } = self.device;
        if limits.get().is_none() {
            let (probe, mut arch) = (crate::kernels::PROBE.function(self, "probe")?, 0);
            // SAFETY: the pointer is to a local, and the function has just been loaded.
            unsafe { call!(self.driver, cuFuncGetAttribute(&mut arch, CU_FUNC_ATTRIBUTE_PTX_VERSION, probe)) }?;
            _ = limits.set(Limits { image_arch: arch as u32, multiprocessors, shared_bytes });
        }
        Ok(())
    }

    pub fn limits(&self) -> Limits {
        *self.device.limits.get().expect("`with` has learnt them")
    }

    pub fn load(&self, modules: &[&Module]) -> Result<()> {
        modules.iter().try_for_each(|module| module.load_all(self))
    }

    /// Loads the shared kernels, and makes this thread's cuBLAS handle if the flags allow one.
    pub fn prepare_products(&self) -> Result<()> {
        cublas::Handle::of(self);
        self.load(crate::kernels::ALL)
    }

    pub(crate) fn is_capturing(&self) -> Result<bool> {
        if let Some(known) = self.capturing.get() {
            return Ok(known);
        }
        let mut status = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuStreamIsCapturing(self.stream, &mut status)) }?;
        self.capturing.set(Some(status != 0));
        Ok(status != 0)
    }

    /// Refuses memory that this GPU cannot reach, on which a kernel would fault and ruin the context.
    pub fn expect_reachable<'a>(
        &self,
        tensors: impl Iterator<Item = &'a Tensor>,
        workspace: Option<usize>,
    ) -> Result<()> {
        let named = tensors.map(|tensor| (tensor.name, tensor.address()));
        for (name, address) in named.chain(workspace.map(|address| ("workspace", address))) {
            let (mut kind, mut owner, mut managed) = (0u32, -1i32, 0u32);
            let wanted = [
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                CU_POINTER_ATTRIBUTE_IS_MANAGED,
            ];
            let answers = [(&raw mut kind).cast(), (&raw mut owner).cast(), (&raw mut managed).cast()];
            // SAFETY: each answer is a local of its attribute's size.
            unsafe {
                call!(self.driver, cuPointerGetAttributes(3, wanted.as_ptr(), answers.as_ptr(), address as u64))
            }?;
            let ordinal = self.device.ordinal;
            let elsewhere = kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 && managed == 0 && owner != ordinal;
            require!(!elsewhere, "{name} should be on GPU {ordinal}, but its memory is on GPU {owner}");
            // Memory that a graph allocates is unknown to the driver until the graph runs.
            require!(
                kind != 0 || self.device.reads_pageable_memory || self.is_capturing()?,
                "{name} should be on GPU {ordinal}, but {address:#x} is not CUDA memory"
            );
        }
        Ok(())
    }

    /// Waits for the stream and returns the first `N` numbers of an admitted int64 tensor without gaps.
    pub fn download<const N: usize>(&self, tensor: &Tensor) -> Result<[i64; N]> {
        assert!(tensor.dtype.size() == 8 && tensor.reach().end >= N as isize);
        require!(
            !self.is_capturing()?,
            "exec.stream is being captured, so the call cannot wait for it; make it after a replay"
        );
        let mut values = [0; N];
        // SAFETY: both sides hold `N` numbers, and a copy to pageable memory is done with it on return.
        unsafe {
            call!(
                self.driver,
                cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), tensor.address() as u64, 8 * N, self.stream)
            )?;
            call!(self.driver, cuStreamSynchronize(self.stream))?;
        }
        Ok(values)
    }

    /// Queues the kernel `name`, whose one argument is `params`. An empty launch does nothing.
    ///
    /// In a graph, the kernel's start overlaps the end of the one before it, for which every kernel first waits. Outside
    /// one, the host is the slower side.
    ///
    /// `P` must be the kernel's parameter struct, and the memory it points at must have been admitted.
    pub fn launch<P: Copy>(&self, module: &Module, name: &str, launch: Launch, params: &P) -> Result<()> {
        fault_point();
        if launch.blocks.contains(&0) {
            return Ok(());
        }
        if launch.blocks.iter().zip([i32::MAX as usize, 65535, 65535]).any(|(&blocks, limit)| blocks > limit) {
            return Err(Error::Internal(format!("{name} was planned with {:?} blocks", launch.blocks)));
        }
        let (function, [x, y, z]) = (module.function(self, name)?, launch.blocks.map(|blocks| blocks as u32));
        let mut attributes = [
            (CLUSTER, CUlaunchAttributeValue { clusterDim: ClusterShape { x: 1, y, z: 1 } }),
            (OVERLAP, CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 }),
        ]
        .map(|(id, value)| CUlaunchAttribute { id, pad: [0; 4], value });
        let overlaps = self.limits().image_arch >= 90 && self.device.driver_version >= 12030 && self.is_capturing()?;
        let attributes = &mut attributes[usize::from(!launch.clustered)..1 + usize::from(overlaps)];
        let config = CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: Launch::THREADS,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let arguments = [std::ptr::from_ref(params).cast()];
        // SAFETY: every kernel takes one struct generated from its Rust twin; the driver copies it before returning.
        unsafe { call!(self.driver, cuLaunchKernelEx(&config, function, arguments.as_ptr(), null_mut())) }
    }
}

/// Retained once and never released, since the caller's memory may live in it. `cudaDeviceReset` undoes that.
fn primary_context(driver: &Driver, device: &DeviceInfo) -> Result<CUcontext> {
    static RETAINED: Mutex<BTreeMap<i32, usize>> = Mutex::new(BTreeMap::new());
    let mut retained = RETAINED.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut flags, mut active, mut context) = (0, 0, null_mut());
    // SAFETY: the pointers are to locals.
    unsafe { call!(driver, cuDevicePrimaryCtxGetState(device.handle, &mut flags, &mut active)) }?;
    if let Some(&known) = retained.get(&device.ordinal).filter(|_| active != 0) {
        return Ok(known as CUcontext);
    }
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuDevicePrimaryCtxRetain(&mut context, device.handle)) }?;
    retained.insert(device.ordinal, context as usize);
    Ok(context)
}
