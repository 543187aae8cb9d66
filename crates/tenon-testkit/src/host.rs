//! A program with a context, for the calls that allocate their own results.

use std::sync::Arc;

use tenon_core::abi::*;
use tenon_core::{Device, Exec, Tensor};
use tenon_runtime::{Context, Queue};

use crate::placed::decode;
use crate::{Array, Failure, Runner, call};

pub struct Host {
    raw: tenon_exec,
    pub queue: Queue,
    _context: Arc<Context>,
}

impl Host {
    /// On this thread's stream.
    pub fn new(device: Device) -> Self {
        let settings = Runner::new(device, 0).raw;
        // SAFETY: the thread's stream outlives the context, and that outlives the queue.
        unsafe {
            let context = Context::new(device, Some(settings.stream as usize)).unwrap();
            let raw = context.lend_to(settings);
            Self { raw, queue: Queue::new(&Exec::read(&raw).unwrap(), device).unwrap(), _context: context }
        }
    }

    pub fn call<A>(
        &self,
        export: unsafe extern "C" fn(*const tenon_exec, *const A, *mut tenon_error) -> tenon_status,
        args: &A,
    ) -> Result<(), Failure> {
        // SAFETY: tests build `args` from what they keep alive.
        call(|error| unsafe { export(&self.raw, args, error) })
    }

    /// The values of a row-major tensor.
    pub fn read(&self, tensor: &Tensor) -> Array {
        let mut bytes = vec![0; tensor.count() * tensor.dtype.size()];
        self.queue.download(tensor, &mut bytes).unwrap();
        let values = bytes.chunks(tensor.dtype.size()).map(|bytes| decode(tensor.dtype, bytes)).collect();
        Array { shape: tensor.shape().into(), values }
    }

    /// The same for a call's result, which it releases.
    #[allow(clippy::not_unsafe_ptr_arg_deref)]
    pub fn take(&self, array: *mut tenon_array) -> Array {
        // SAFETY: tests pass what a call has just written.
        unsafe {
            let values = self.read(&Tensor::read("a result", &(*array).tensor).unwrap());
            (*array).release.unwrap()(array);
            values
        }
    }
}
