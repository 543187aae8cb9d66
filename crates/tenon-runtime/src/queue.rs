//! One call's stream on one device: where it allocates, copies and waits.

use bytemuck::Pod;
use half::{bf16, f16};
use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Exec, Result, Tensor, require, supported};
use tenon_cuda::{Context, Stream};

use crate::Array;

pub struct Queue {
    pub exec: Exec,
    pub device: Device,
    pub(crate) stream: Option<Stream>,
}

/// Where work was queued, which decides who may use its results without a wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Place {
    /// The work has been waited for.
    #[default]
    Done,
    /// By its id, which is never reused.
    Stream(u64),
    /// The driver tells no id during a capture, but until that ends the stream's handle is its own.
    Capture { id: u64, stream: usize },
}

impl Place {
    /// Whether work queued here has run by the time that later work at `other` does. That of a capture runs only when
    /// its own graph is replayed, which may be on any stream.
    pub fn precedes(self, other: Self) -> bool {
        self == Self::Done || self == other
    }
}

impl Queue {
    pub fn new(exec: &Exec, device: Device) -> Result<Self> {
        let stream = match device {
            Device::Cpu => None,
            // SAFETY: whoever made the `Exec` promised a valid stream.
            Device::Cuda(ordinal) => Some(unsafe { Stream::new(Context::of(ordinal, exec.stream)?, exec.stream) }),
        };
        Ok(Self { exec: exec.without_workspace(), device, stream })
    }

    pub fn place(&self) -> Result<Place> {
        let Some(stream) = &self.stream else { return Ok(Place::Done) };
        match stream.capture()? {
            Some(id) => Ok(Place::Capture { id, stream: stream.raw() }),
            None => stream.id().map(Place::Stream),
        }
    }

    pub fn empty(&self, dtype: DType, shape: &[usize]) -> Result<Array> {
        Array::new(&self.exec, self.device, dtype, shape)
    }

    /// A copy of a caller's tensor with the same strides.
    pub fn snapshot(&self, tensor: &Tensor) -> Result<Array> {
        require!(
            tensor.device == self.device,
            "{} is on {}; it must be on {}",
            tensor.name,
            tensor.device,
            self.device
        );
        self.fetch(tensor)
    }

    /// The same for one that may be on the host, and must then live until the stream has been waited for.
    pub fn fetch(&self, tensor: &Tensor) -> Result<Array> {
        Operands::default().reading([tensor]).admit(&self.exec, 0)?;
        let (reach, size) = (tensor.reach(), tensor.dtype.size());
        let span = self.empty(tensor.dtype, &[reach.len()])?;
        // SAFETY: the tensor has been admitted, and the span is as long as its reach.
        unsafe {
            self.copy(
                span.address(),
                tensor.address().wrapping_add_signed(reach.start * size as isize),
                reach.len() * size,
            )
        }?;
        Ok(span.view(tensor.dtype, reach.start.unsigned_abs() * size, tensor.shape(), tensor.strides()))
    }

    /// A copy of an array's first rows, so that the rest can be freed.
    pub fn first_rows(&self, array: &Array, rows: usize) -> Result<Array> {
        let kept = array.rows(0..rows);
        if rows == array.tensor().shape()[0] { Ok(kept) } else { self.snapshot(kept.tensor()) }
    }

    /// A new array that starts with `bytes`. It waits.
    pub fn upload(&self, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Array> {
        let array = self.empty(dtype, shape)?;
        assert!(bytes.len() <= array.tensor().count() * dtype.size());
        // SAFETY: both sides have that many bytes until the wait is over.
        unsafe { self.copy_and_wait(array.address(), bytes.as_ptr() as usize, bytes.len()) }.map(|()| array)
    }

    /// The same for a model's weights, narrowed to a float type.
    pub fn upload_weights(&self, dtype: DType, shape: &[usize], mut values: Vec<f32>) -> Result<Array> {
        let overflowing = values.iter().find(|&&value| value.is_finite() && f16::from_f32(value).is_infinite());
        if let (DType::F16, Some(value)) = (dtype, overflowing) {
            supported!(false, "a weight of {value} does not fit float16; choose a wider type");
        }
        let count = values.len();
        if dtype.is_half() {
            // In place, since each narrow value lies before the wide ones that are still to be read.
            for at in 0..count {
                let bits = if dtype == DType::F16 {
                    f16::from_f32(values[at]).to_bits()
                } else {
                    bf16::from_f32(values[at]).to_bits()
                };
                bytemuck::cast_slice_mut::<_, u16>(&mut values)[at] = bits;
            }
        }
        self.upload(dtype, shape, &bytemuck::cast_slice(&values)[..count * dtype.size()])
    }

    /// Overwrites the start of an array with an admitted tensor that is row-major, on this device or the host.
    ///
    /// # Safety
    /// The source lives until the copy is made.
    pub unsafe fn overwrite(&self, target: &Array, source: &Tensor) -> Result<()> {
        let bytes = source.count() * source.dtype.size();
        assert!(source.is_row_major() && bytes <= target.tensor().count() * target.tensor().dtype.size());
        // SAFETY: the caller's promise, and both sides have that many bytes.
        unsafe { self.copy(target.address(), source.address(), bytes) }
    }

    /// For a call that will wait, before it queues anything.
    pub fn expect_no_capture(&self) -> Result<()> {
        self.stream.map_or(Ok(()), |stream| stream.expect_no_capture())
    }

    pub fn synchronize(&self) -> Result<()> {
        self.stream.map_or(Ok(()), |stream| stream.synchronize())
    }

    /// Waits for the stream, and fills `values` from the start of an admitted tensor without gaps.
    pub fn download<T: Pod>(&self, tensor: &Tensor, values: &mut [T]) -> Result<()> {
        assert!(size_of_val(values) <= tensor.reach().end as usize * tensor.dtype.size());
        // SAFETY: both sides have that many bytes until the wait is over, and any bytes are a `T`.
        unsafe { self.copy_and_wait(values.as_mut_ptr() as usize, tensor.address(), size_of_val(values)) }
    }

    unsafe fn copy(&self, target: usize, source: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { copy(self.stream.as_ref(), target, source, bytes, false) }
    }

    unsafe fn copy_and_wait(&self, target: usize, source: usize, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { copy(self.stream.as_ref(), target, source, bytes, true) }
    }
}

/// In a stream's order, or without one on the host.
///
/// # Safety
/// Both sides hold `bytes` until the copy is made.
pub(crate) unsafe fn copy(
    stream: Option<&Stream>,
    target: usize,
    source: usize,
    bytes: usize,
    wait: bool,
) -> Result<()> {
    let Some(stream) = stream else {
        if bytes > 0 {
            // SAFETY: the caller's promise.
            unsafe { std::ptr::copy(source as *const u8, target as *mut u8, bytes) };
        }
        return Ok(());
    };
    // A graph would keep the host's address.
    if wait {
        stream.expect_no_capture()?;
    }
    if bytes > 0 {
        // SAFETY: the caller's promise.
        unsafe { stream.copy(target, source, bytes) }?;
    }
    if wait { stream.synchronize() } else { Ok(()) }
}
