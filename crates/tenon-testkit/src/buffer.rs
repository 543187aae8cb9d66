//! Poisoned memory between guard bands, on either device.

use tenon_core::Device;

use crate::gpu;

/// NaN in every float type, and -1 as an integer.
pub const POISON: u8 = 0xff;

pub struct Buffer {
    device: Device,
    /// Keeps CPU memory alive.
    _host: Vec<u8>,
    base: usize,
    guard: usize,
    bytes: usize,
}

impl Buffer {
    /// Aligned to 256 bytes. `TENON_TEST_NO_GUARDS` drops the bands, so that a sanitizer sees every overrun.
    pub fn new(device: Device, bytes: usize) -> Self {
        let guard = if std::env::var_os("TENON_TEST_NO_GUARDS").is_some() { 0 } else { 1024 };
        let total = (bytes + 2 * guard).max(1);
        let mut host = vec![POISON; if device == Device::Cpu { total + 256 } else { 0 }];
        let base = if device == Device::Cpu {
            (host.as_mut_ptr() as usize).next_multiple_of(256)
        } else {
            gpu::allocate(total)
        };
        if device != Device::Cpu {
            gpu::fill(base, POISON, total);
        }
        Self { device, _host: host, base, guard, bytes }
    }

    /// GPU memory that only takes up room, if there is that much.
    pub fn unused(bytes: usize) -> Option<Self> {
        gpu::try_allocate(bytes).map(|base| Self { device: Device::Cuda(0), _host: Vec::new(), base, guard: 0, bytes })
    }

    pub fn address(&self) -> usize {
        self.base + self.guard
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn write(&self, bytes: &[u8]) {
        assert!(bytes.len() <= self.bytes);
        match self.device {
            // SAFETY: checked to be inside the buffer.
            Device::Cpu => unsafe { (self.address() as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) },
            Device::Cuda(_) => gpu::upload(self.address(), bytes),
        }
    }

    /// The contents, once the guard bands have been found whole.
    pub fn read(&self) -> Vec<u8> {
        self.assert_guards();
        self.fetch(self.address(), self.bytes)
    }

    pub fn assert_guards(&self) {
        for (side, start) in [("before", self.base), ("after", self.address() + self.bytes)] {
            assert!(self.fetch(start, self.guard).iter().all(|&byte| byte == POISON), "a write landed {side} a buffer");
        }
    }

    fn fetch(&self, address: usize, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        match self.device {
            // SAFETY: callers stay inside the buffer and its bands.
            Device::Cpu => unsafe { bytes.as_mut_ptr().copy_from(address as *const u8, count) },
            Device::Cuda(_) => gpu::download(address, &mut bytes),
        }
        bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.device != Device::Cpu {
            gpu::free(self.base);
        }
    }
}
