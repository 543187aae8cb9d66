//! An allocator without a pool, so that sanitizers see every block's bounds and a leak shows at once.

use std::ffi::c_void;

use tenon_core::abi::*;
use tenon_core::ffi::guard;
use tenon_core::{Device, Error, supported};
use tenon_cuda::Context;

use crate::scene::MOST_BYTES;

pub fn exact() -> *const tenon_allocator {
    const {
        &tenon_allocator {
            struct_size: size_of::<tenon_allocator>(),
            allocate: Some(allocate),
            context: std::ptr::null_mut(),
        }
    }
}

unsafe extern "C" fn allocate(
    _: *mut c_void,
    device: tenon_device,
    stream: *mut c_void,
    bytes: usize,
    memory: *mut tenon_memory,
    error: *mut tenon_error,
) -> tenon_status {
    unsafe extern "C" fn release(owner: *mut c_void) {
        // SAFETY: it is the box below. Freeing waits for the GPU.
        unsafe {
            let (context, address) = *Box::from_raw(owner.cast::<(Context, usize)>());
            context.free(address);
        }
    }
    // SAFETY: the pointers and the stream are the library's.
    unsafe {
        guard("allocate", error, || {
            supported!(bytes <= MOST_BYTES, "the tests give no more than {MOST_BYTES} bytes");
            *memory = match Device::from_abi("device", device)? {
                Device::Cuda(ordinal) => {
                    let context = Context::of(ordinal, stream as usize)?;
                    let address = context.allocate(bytes)?;
                    tenon_memory {
                        data: address as _,
                        owner: Box::into_raw(Box::new((context, address))).cast(),
                        release: Some(release),
                    }
                }
                Device::Cpu => {
                    let mut data = std::ptr::null_mut();
                    if libc::posix_memalign(&mut data, TENON_WORKSPACE_ALIGNMENT, bytes) != 0 {
                        return Err(Error::OutOfMemory { message: "no host memory".into(), driver_code: 0 });
                    }
                    tenon_memory { data, owner: data, release: Some(libc::free) }
                }
            };
            Ok(())
        })
    }
}
