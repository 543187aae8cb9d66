//! What a GPU can do, and which of the embedded images it will run.

use std::sync::{OnceLock, PoisonError, RwLock};

use cudarc::driver::sys::{CUdevice, CUdevice_attribute::*};
use tenon_core::{Error, Exec, Result, require};

use crate::Gpu;
use crate::driver::{Driver, call};
use crate::kernels::BUILD;

/// How the kernels were compiled.
pub struct Build {
    pub cuda_major: i32,
    /// nvcc's names, such as `sm_80 compute_80 sm_90a`. Empty without nvcc.
    pub targets: &'static str,
}

impl Build {
    /// The architecture of the best image for a GPU: machine code if some fits, else PTX. The driver can be told to
    /// take another, so no plan relies on this.
    fn image_for(&self, capability: u32) -> Option<u32> {
        let fitting = self.targets.split_whitespace().filter_map(|target| {
            let (kind, name) = target.split_once('_')?;
            let arch: u32 = name.trim_end_matches('a').parse().ok()?;
            let machine_code = kind == "sm";
            let runs = arch <= capability && (!machine_code || arch / 10 == capability / 10);
            (if name.ends_with('a') { arch == capability } else { runs }).then_some((machine_code, arch))
        });
        fitting.max().map(|(_, arch)| arch)
    }
}

/// What a plan needs to know of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The architecture that the kernels in use were compiled for, such as 80.
    pub image_arch: u32,
    pub multiprocessors: usize,
    /// The most that one block can have.
    pub shared_bytes: usize,
    /// Whether its tensor cores multiply TF32 no faster than its other cores do float32.
    pub has_slow_tf32: bool,
}

impl Limits {
    /// For plans made without a GPU.
    pub const H100: Self = Self { image_arch: 90, multiprocessors: 132, shared_bytes: 227 << 10, has_slow_tf32: false };
    pub const T4: Self = Self { image_arch: 75, multiprocessors: 40, shared_bytes: 64 << 10, has_slow_tf32: false };
    pub const RTX_3090: Self =
        Self { image_arch: 80, multiprocessors: 82, shared_bytes: 99 << 10, has_slow_tf32: true };
    pub const ORIN_NANO: Self =
        Self { image_arch: 80, multiprocessors: 8, shared_bytes: 163 << 10, has_slow_tf32: false };

    /// Whether Hopper's routes serve. PTX for sm_90 also runs on later chips, some of which lack the shared memory.
    pub fn is_hopper(&self) -> bool {
        self.image_arch == 90 && self.shared_bytes >= Self::H100.shared_bytes
    }

    /// Whether the kernels in use multiply with `mma.sync` and have no clusters.
    pub fn is_ampere_class(&self) -> bool {
        self.image_arch >= 80 && self.image_arch != 90
    }

    /// The first time, this loads a kernel in the context that a call with `exec` would use.
    pub fn of(ordinal: i32, exec: &Exec) -> Result<Self> {
        DeviceInfo::of(ordinal)?
            .limits
            .get()
            .map_or_else(|| Gpu::with(ordinal, exec, |gpu| Ok(gpu.limits())), |known| Ok(*known))
    }
}

/// The architecture of this build's best image for a GPU. Needs no context.
pub fn best_image(ordinal: i32) -> Result<u32> {
    Ok(DeviceInfo::of(ordinal)?.best_image)
}

/// How many GPUs the process sees.
pub fn count() -> Result<i32> {
    let (driver, mut count) = (Driver::get()?, 0);
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuDeviceGetCount(&mut count)) }.map(|()| count)
}

pub(crate) fn handle(driver: &Driver, ordinal: i32) -> Result<CUdevice> {
    let (count, mut handle) = (count()?, 0);
    require!(ordinal < count, "device_id is {ordinal}, but this process sees {count} GPUs, numbered from 0");
    // SAFETY: the pointer is to a local.
    unsafe { call!(driver, cuDeviceGet(&mut handle, ordinal)) }.map(|()| handle)
}

pub(crate) struct DeviceInfo {
    pub ordinal: i32,
    pub handle: CUdevice,
    best_image: u32,
    pub multiprocessors: usize,
    pub shared_bytes: usize,
    pub has_slow_tf32: bool,
    pub reads_pageable_memory: bool,
    pub driver_version: i32,
    /// Known once a kernel has been loaded.
    pub limits: OnceLock<Limits>,
}

impl DeviceInfo {
    pub fn of(ordinal: i32) -> Result<&'static Self> {
        static KNOWN: RwLock<Vec<&DeviceInfo>> = RwLock::new(Vec::new());
        let find = |known: &[&'static Self]| known.iter().copied().find(|info| info.ordinal == ordinal);
        if let Some(info) = find(&KNOWN.read().unwrap_or_else(PoisonError::into_inner)) {
            return Ok(info);
        }
        let (queried, mut known) = (Self::query(ordinal)?, KNOWN.write().unwrap_or_else(PoisonError::into_inner));
        Ok(find(&known).unwrap_or_else(|| {
            known.push(Box::leak(Box::new(queried)));
            known[known.len() - 1]
        }))
    }

    fn query(ordinal: i32) -> Result<Self> {
        let driver = Driver::get()?;
        let (handle, mut version) = (handle(driver, ordinal)?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver, cuDriverGetVersion(&mut version)) }?;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(driver, cuDeviceGetAttribute(&mut value, which, handle)) }.map(|()| value as u32)
        };
        let capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let best_image = BUILD.image_for(capability).ok_or_else(|| Error::CudaUnavailable {
            message: format!(
                "GPU {ordinal} is sm_{capability} and this Tenon has kernels only for {}; rebuild it with {capability} in TENON_CUDA_ARCHS",
                BUILD.targets
            ),
            driver_code: 0,
        })?;
        let mut name = [0u8; 256];
        // SAFETY: the pointer is to a local of that length.
        unsafe { call!(driver, cuDeviceGetName(name.as_mut_ptr(), name.len() as i32, handle)) }?;
        Ok(Self {
            // No attribute tells these from the workstation cards with the same chips, which are twice as fast.
            has_slow_tf32: String::from_utf8_lossy(&name).contains("GeForce"),
            ordinal,
            handle,
            best_image,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1) as usize,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?.max(48 << 10) as usize,
            driver_version: version,
            limits: OnceLock::new(),
            reads_pageable_memory: attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)? != 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Build;

    #[test]
    fn machine_code_is_preferred_and_ptx_serves_newer_chips() {
        let build = Build { cuda_major: 13, targets: "sm_75 sm_80 compute_80 sm_90a" };
        let images = [61, 75, 86, 90, 120].map(|capability| build.image_for(capability));
        assert_eq!(images, [None, Some(75), Some(80), Some(90), Some(80)]);
    }
}
