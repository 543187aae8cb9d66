//! One call's use of a GPU: the right context for its duration, and launches on the caller's stream.

use std::cell::Cell;
use std::ptr::null_mut;

use cudarc::driver::sys::CUlaunchAttributeID::{
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION as CLUSTER, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION as OVERLAP,
};
use cudarc::driver::sys::{
    CUfunction_attribute::CU_FUNC_ATTRIBUTE_PTX_VERSION, CUlaunchAttribute, CUlaunchAttributeValue,
    CUlaunchAttributeValue_union__bindgen_ty_1 as ClusterShape, CUlaunchConfig, CUmemorytype, CUpointer_attribute::*,
    CUstream,
};
use tenon_core::exec::CublasUse;
use tenon_core::{Error, Exec, Result, Tensor, require};

use crate::device::DeviceInfo;
use crate::driver::{Driver, call};
use crate::{Context, Kernel, Launch, Limits};

pub(crate) struct Queue {
    pub driver: &'static Driver,
    pub context_id: u64,
    pub stream: CUstream,
    pub cublas: CublasUse,
    pub device: &'static DeviceInfo,
    capturing: Cell<Option<bool>>,
}

impl Queue {
    /// Runs `work` in the context that [`Context::of`] picks, and leaves the thread's as it was.
    pub fn with<T>(ordinal: i32, exec: &Exec, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let (driver, device, stream) = (Driver::get()?, DeviceInfo::of(ordinal)?, exec.stream as CUstream);
        // SAFETY: whoever made the `Exec` promised a valid stream.
        let context = unsafe { Context::on(driver, device.handle, exec.stream) }?;
        context.enter(|| {
            let mut context_id = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(driver, cuCtxGetId(context.raw as _, &mut context_id)) }?;
            let queue = Self { driver, context_id, stream, cublas: exec.cublas, device, capturing: Cell::new(None) };
            queue.learn_limits()?;
            work(&queue)
        })
    }

    /// Only a loaded kernel knows its image: `CUDA_FORCE_PTX_JIT`, for one, makes the driver pass over machine code.
    fn learn_limits(&self) -> Result<()> {
        let &DeviceInfo { multiprocessors, shared_bytes, has_slow_tf32, ref limits, .. } = self.device;
        if limits.get().is_none() {
            let (probe, mut arch) = (crate::kernels::PROBE.function(self)?, 0);
            // SAFETY: the pointer is to a local, and the function has just been loaded.
            unsafe { call!(self.driver, cuFuncGetAttribute(&mut arch, CU_FUNC_ATTRIBUTE_PTX_VERSION, probe)) }?;
            _ = limits.set(Limits { image_arch: arch as u32, multiprocessors, shared_bytes, has_slow_tf32 });
        }
        Ok(())
    }

    pub fn limits(&self) -> Limits {
        *self.device.limits.get().expect("`with` has learnt them")
    }

    pub fn is_capturing(&self) -> Result<bool> {
        if let Some(known) = self.capturing.get() {
            return Ok(known);
        }
        let mut status = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.driver, cuStreamIsCapturing(self.stream, &mut status)) }?;
        self.capturing.set(Some(status != 0));
        Ok(status != 0)
    }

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

    /// In a graph, the kernel's start overlaps the end of the one before it, for which every kernel first waits. Outside
    /// one, the host is the slower side.
    pub fn launch<P: Copy>(&self, kernel: &Kernel<P>, launch: Launch, params: &P) -> Result<()> {
        if launch.blocks.iter().zip([i32::MAX as usize, 65535, 65535]).any(|(&blocks, limit)| blocks > limit) {
            return Err(Error::Internal(format!("{} was planned with {:?} blocks", kernel.name(), launch.blocks)));
        }
        let (function, [x, y, z]) = (kernel.function(self)?, launch.blocks.map(|blocks| blocks as u32));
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
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let arguments = [std::ptr::from_ref(params).cast()];
        // SAFETY: the kernel takes one `P`, whose memory has been admitted; the driver copies it before returning.
        unsafe { call!(self.driver, cuLaunchKernelEx(&config, function, arguments.as_ptr(), null_mut())) }
    }
}
