//! What a library's self-test needs: small tensors on either device. It is the only code that allocates GPU memory.

use std::ptr::null;

use tenon_core::abi::*;
use tenon_core::ffi::{catch, guard, outcome, read_struct};
use tenon_core::{DType, Device, Error, Exec, Result, Tensor, require};

use crate::Gpu;
use crate::driver::call;

pub struct SelfTest<'a> {
    exec: tenon_exec,
    device: Device,
    gpu: Option<&'a Gpu>,
    on_host: Vec<Vec<u8>>,
    on_gpu: Vec<u64>,
}

impl SelfTest<'_> {
    /// Zeroed memory, with `start` at its start.
    pub fn memory(&mut self, bytes: usize, start: &[u8]) -> Result<usize> {
        let (mut host, padded) = (Vec::new(), bytes + TENON_WORKSPACE_ALIGNMENT);
        host.try_reserve_exact(padded).map_err(|_| Error::OutOfMemory {
            message: format!("{padded} bytes cannot be allocated; free some and retry"),
            driver_code: 0,
        })?;
        host.resize(padded, 0u8);
        let first = host.as_ptr().align_offset(TENON_WORKSPACE_ALIGNMENT);
        host[first..][..start.len()].copy_from_slice(start);
        let source = host[first..].as_mut_ptr();
        self.on_host.push(host);
        let Some(gpu) = self.gpu else { return Ok(source as usize) };
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(gpu.driver, cuMemAlloc_v2(&mut address, bytes.max(1))) }?;
        self.on_gpu.push(address);
        // SAFETY: both sides have `bytes` bytes, and `self` keeps them.
        unsafe { call!(gpu.driver, cuMemcpyHtoDAsync_v2(address, source.cast(), bytes, gpu.stream)) }?;
        Ok(address as usize)
    }

    /// A float32 or int32 tensor that starts with `values`; the rest, and any other type, is zeros.
    pub fn tensor(&mut self, dtype: DType, shape: &'static [i64], values: &[f32]) -> Result<tenon_tensor> {
        let encode =
            |&value: &f32| if dtype == DType::F32 { value.to_ne_bytes() } else { (value as i32).to_ne_bytes() };
        let start: Vec<u8> = values.iter().flat_map(encode).collect();
        let data = self.memory(shape.iter().product::<i64>() as usize * dtype.size(), &start)? as _;
        Ok(tenon_tensor {
            data,
            device: self.device.to_abi(),
            ndim: shape.len() as i32,
            dtype: dtype.to_abi(),
            shape: shape.as_ptr(),
            strides: null(),
            byte_offset: 0,
        })
    }

    /// # Safety
    /// `args` points only at live values, and its tensors are from [`Self::tensor`].
    pub unsafe fn run<A>(
        &mut self,
        query: unsafe extern "C" fn(*const tenon_exec, *const A, *mut usize, *mut tenon_error) -> tenon_status,
        export: unsafe extern "C" fn(*const tenon_exec, *const A, *mut tenon_error) -> tenon_status,
        args: &A,
    ) -> Result<()> {
        let mut workspace_bytes = 0;
        // SAFETY: the caller's promise.
        outcome(|error| unsafe { query(&self.exec, args, &mut workspace_bytes, error) })?;
        let exec = tenon_exec { workspace: self.memory(workspace_bytes, &[])? as _, workspace_bytes, ..self.exec };
        // SAFETY: the caller's promise, and the workspace lives as long as `self`.
        outcome(|error| unsafe { export(&exec, args, error) })
    }

    /// Compares the start of a float32 or int32 tensor with values that every precision gives exactly.
    ///
    /// # Safety
    /// `tensor` is from [`Self::tensor`].
    pub unsafe fn expect(&self, name: &'static str, tensor: &tenon_tensor, expected: &[f32]) -> Result<()> {
        // SAFETY: the caller's promise.
        let (tensor, mut words) = (unsafe { Tensor::read(name, tensor) }?, vec![0u32; expected.len()]);
        assert!(tensor.count() >= words.len());
        // SAFETY: both sides hold that many words.
        unsafe {
            match self.gpu {
                None => words.as_mut_ptr().copy_from(tensor.address() as _, words.len()),
                Some(gpu) => {
                    call!(
                        gpu.driver,
                        cuMemcpyDtoHAsync_v2(
                            words.as_mut_ptr().cast(),
                            tensor.address() as u64,
                            4 * words.len(),
                            gpu.stream
                        )
                    )?;
                    call!(gpu.driver, cuStreamSynchronize(gpu.stream))?;
                }
            }
        }
        let got: Vec<_> = words
            .into_iter()
            .map(|word| if tensor.dtype == DType::F32 { f32::from_bits(word) } else { word as i32 as f32 })
            .collect();
        let close = got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-5);
        if close { Ok(()) } else { Err(Error::Internal(format!("{name} gave {got:?} instead of {expected:?}"))) }
    }
}

impl SelfTest<'_> {
    /// Not a destructor, since those make no CUDA call.
    fn release(self) {
        let Some(gpu) = self.gpu else { return };
        // SAFETY: the memory is this value's own, and the wait ends its use. Nothing can be done about a failure.
        unsafe {
            (gpu.driver.cuStreamSynchronize)(gpu.stream);
            self.on_gpu.iter().for_each(|&address| _ = (gpu.driver.cuMemFree_v2)(address));
        }
    }
}

/// The body of a `_self_test` export.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn self_test(
    exec: *const tenon_exec,
    device: tenon_device,
    error: *mut tenon_error,
    test: fn(&mut SelfTest) -> Result<()>,
) -> tenon_status {
    // SAFETY: the caller's promise.
    unsafe {
        guard("self_test", error, || {
            let (checked, exec, device) =
                (Exec::read(exec)?, read_struct("exec", exec)?, Device::from_abi("device", device)?);
            let on = |gpu: Option<&Gpu>| {
                let mut state = SelfTest { exec, device, gpu, on_host: Vec::new(), on_gpu: Vec::new() };
                let result = catch(|| test(&mut state));
                state.release();
                result
            };
            let Device::Cuda(ordinal) = device else { return on(None) };
            Gpu::with(ordinal, &checked, |gpu| {
                require!(!gpu.is_capturing()?, "exec.stream is being captured, so the call cannot wait for it");
                on(Some(gpu))
            })
        })
    }
}
