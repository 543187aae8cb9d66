//! What a library's self-test needs: small tensors on either device, and calls that allocate their own workspace.

use tenon_core::abi::*;
use tenon_core::ffi::{catch, guard, outcome, read_struct};
use tenon_core::{DType, Device, Error, Exec, Result, Tensor};

use crate::{Array, Context, Queue};

pub struct SelfTest {
    exec: tenon_exec,
    pub queue: Queue,
    arrays: Vec<Array>,
}

impl SelfTest {
    /// A float32 or int32 tensor that starts with `values`; the rest, and any other type, is zeros.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize], values: &[f32]) -> Result<tenon_tensor> {
        let encode =
            |&value: &f32| if dtype == DType::F32 { value.to_ne_bytes() } else { (value as i32).to_ne_bytes() };
        let mut bytes: Vec<u8> = values.iter().flat_map(encode).collect();
        bytes.resize(shape.iter().product::<usize>() * dtype.size(), 0);
        let array = self.queue.upload(dtype, shape, &bytes)?;
        // SAFETY: the array is alive, and stays so for as long as `self`.
        let raw = unsafe { *array.raw() };
        self.arrays.push(array);
        Ok(raw)
    }

    /// # Safety
    /// `args` points only at live values, and its tensors are from [`Self::tensor`].
    pub unsafe fn run<A>(
        &self,
        export: unsafe extern "C" fn(*const tenon_exec, *const A, *mut tenon_error) -> tenon_status,
        args: &A,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        outcome(|error| unsafe { export(&self.exec, args, error) })
    }

    /// Compares the start of a float32 or int32 tensor with values that every precision gives exactly.
    ///
    /// # Safety
    /// `tensor` is alive, without gaps and on the test's device.
    pub unsafe fn expect(&self, name: &'static str, tensor: &tenon_tensor, expected: &[f32]) -> Result<()> {
        // SAFETY: the caller's promise.
        let tensor = unsafe { Tensor::read(name, tensor) }?;
        let mut words = vec![0u32; expected.len().min(tensor.count())];
        self.queue.download(&tensor, &mut words)?;
        let got: Vec<_> = words
            .into_iter()
            .map(|word| if tensor.dtype == DType::F32 { f32::from_bits(word) } else { word as i32 as f32 })
            .collect();
        let close = got.len() == expected.len()
            && got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-5);
        if close { Ok(()) } else { Err(Error::Internal(format!("{name} gave {got:?} instead of {expected:?}"))) }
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
    // SAFETY: the caller's promise. The context outlives the `Exec` that borrows it.
    unsafe {
        guard("self_test", error, || {
            let (stream, device) = (Exec::read(exec)?.stream, Device::from_abi("device", device)?);
            let context = Context::new(device, Some(stream))?;
            let exec = context.lend_to(tenon_exec { workspace: std::ptr::null_mut(), ..read_struct("exec", exec)? });
            let mut state = SelfTest { exec, queue: Queue::new(&Exec::read(&exec)?, device)?, arrays: Vec::new() };
            catch(|| test(&mut state))
        })
    }
}
