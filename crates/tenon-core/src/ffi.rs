//! The C boundary: the panic guard, and reading structs that may come from another version.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::mem::{MaybeUninit, size_of};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::abi::*;
use crate::{Error, Result, require, supported};

/// No struct will grow this large, so a larger `struct_size` was never set.
const MAX_STRUCT_SIZE: usize = 4096;

/// Runs the body of an export, and turns its error or panic into a status and a message.
///
/// # Safety
/// `error` is null or writable.
pub unsafe fn guard(operator: &str, error: *mut tenon_error, body: impl FnOnce() -> Result<()>) -> tenon_status {
    let result = catch(body);
    let status = result.as_ref().map_or_else(Error::status, |()| TENON_OK);
    if !error.is_null() {
        let (driver_code, message) = match &result {
            Ok(()) => (0, String::new()),
            Err(cause) => (cause.driver_code(), format!("{operator}: {cause}")),
        };
        // SAFETY: `error` is writable. It may be uninitialised, so no reference to it is made.
        unsafe {
            (&raw mut (*error).status).write_unaligned(status);
            (&raw mut (*error).driver_code).write_unaligned(driver_code);
            write_text(&raw mut (*error).message, &message);
        }
    }
    status
}

/// The reverse of [`guard`], for a call to an export or a callback.
pub fn outcome(export: impl FnOnce(*mut tenon_error) -> tenon_status) -> Result<()> {
    let mut error = tenon_error { status: TENON_OK, driver_code: 0, message: [0; _] };
    let (status, text) = (export(&mut error), bytemuck::cast_slice::<_, u8>(&error.message[..]));
    if status == TENON_OK {
        return Ok(());
    }
    let (message, driver_code) =
        (CStr::from_bytes_until_nul(text).unwrap_or_default().to_string_lossy().into(), error.driver_code);
    Err(match status {
        TENON_ERROR_INVALID_ARGUMENT => Error::Invalid(message),
        TENON_ERROR_UNSUPPORTED => Error::Unsupported(message),
        TENON_ERROR_OUT_OF_MEMORY => Error::OutOfMemory { message, driver_code },
        TENON_ERROR_CUDA_UNAVAILABLE => Error::CudaUnavailable { message, driver_code },
        TENON_ERROR_CUDA => Error::Cuda { message, driver_code },
        TENON_ERROR_CUDA_CONTEXT_RUINED => Error::ContextRuined { message, driver_code },
        _ => Error::Internal(message),
    })
}

/// Writes as many whole characters as fit, and a NUL.
unsafe fn write_text<const N: usize>(target: *mut [c_char; N], text: &str) {
    let length = (0..=text.len().min(N - 1)).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    // SAFETY: `length + 1 <= N`, and the caller promises that `target` is writable.
    unsafe {
        target.cast::<u8>().copy_from_nonoverlapping(text.as_ptr(), length);
        target.cast::<u8>().add(length).write(0);
    }
}

/// Tests set this to n to make the n-th fault point from now panic. The C ABI cannot reach it.
pub static PANIC_COUNTDOWN: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub fn fault_point() {
    assert!(PANIC_COUNTDOWN.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) != Ok(1), "an injected panic");
}

thread_local!(static CATCHING: Cell<bool> = const { Cell::new(false) });

/// Runs `body` and turns a panic into [`Error::Internal`], printing nothing.
pub fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // Each shared library has a private copy of the standard library, so the host's hook is untouched.
    static SILENCE: Once = Once::new();
    SILENCE.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !CATCHING.get() {
                print(panic);
            }
        }));
    });
    let outer = CATCHING.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        fault_point();
        body()
    }));
    CATCHING.set(outer);
    outcome.unwrap_or_else(|payload| Err(Error::Internal(panic_text(&*payload).into())))
}

fn panic_text(payload: &(dyn Any + Send)) -> &str {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap_or("a panic without a message")
}

/// An argument struct that starts with `struct_size` and only grows at the end.
///
/// # Safety
/// The type is `repr(C)`, starts with a `usize`, and every bit pattern is a valid value.
pub unsafe trait Growable: Copy {
    /// The size in the first release that had the struct.
    const FIRST_SIZE: usize;

    /// Every field at its default.
    fn new() -> Self {
        // SAFETY: the trait's contract.
        unsafe {
            let mut value = MaybeUninit::<Self>::zeroed();
            value.as_mut_ptr().cast::<usize>().write(size_of::<Self>());
            value.assume_init()
        }
    }
}

/// Implements [`Growable`] for `repr(C)` structs of integers, floats and nullable pointers.
#[macro_export]
macro_rules! growable {
    ($($name:ty => $first_size:expr),+ $(,)?) => {$(
        const _: () = assert!(std::mem::offset_of!($name, struct_size) == 0 && size_of::<$name>() >= $first_size);
        // SAFETY: `struct_size` comes first, and the macro is used only on plain C structs.
        unsafe impl $crate::ffi::Growable for $name {
            const FIRST_SIZE: usize = $first_size;
        }
    )+};
}

growable!(tenon_exec => 56, tenon_epilogue => 48, tenon_allocator => 24);

/// Copies the caller's struct. Fields that an older caller lacks become zero; fields from a newer header
/// must be zero.
///
/// # Safety
/// `pointer` is null or points at `struct_size` readable bytes.
pub unsafe fn read_struct<T: Growable>(name: &str, pointer: *const T) -> Result<T> {
    require!(!pointer.is_null(), "{name} is null");
    // SAFETY: every such struct starts with its size.
    let size = unsafe { pointer.cast::<usize>().read_unaligned() };
    require!(
        (T::FIRST_SIZE..=MAX_STRUCT_SIZE).contains(&size),
        "{name}.struct_size is {size}; set it to the size of the struct, which is {} in this version",
        size_of::<T>()
    );
    // SAFETY: the caller promises `size` readable bytes.
    let bytes = unsafe { std::slice::from_raw_parts(pointer.cast::<u8>(), size) };
    let (known, tail) = bytes.split_at(size.min(size_of::<T>()));
    supported!(
        tail.iter().all(|&byte| byte == 0),
        "{name} sets a field past byte {}, which needs a newer Tenon than {}",
        size_of::<T>(),
        env!("CARGO_PKG_VERSION")
    );
    // The copy keeps its own size, so that it can be passed on.
    const SIZE: usize = size_of::<usize>();
    let mut value = T::new();
    // SAFETY: `known` is no longer than `T`, for which every bit pattern is valid.
    unsafe {
        (&raw mut value).cast::<u8>().add(SIZE).copy_from_nonoverlapping(known[SIZE..].as_ptr(), known.len() - SIZE)
    };
    Ok(value)
}

/// Stores a result where the caller asked for it.
///
/// # Safety
/// `target` is null or writable.
pub unsafe fn write_result<T>(name: &str, target: *mut T, value: T) -> Result<()> {
    require!(!target.is_null(), "{name} is null");
    // SAFETY: the caller's promise.
    unsafe { target.write_unaligned(value) };
    Ok(())
}

/// Borrows what a handle stands for.
///
/// # Safety
/// `handle` is null or from [`new_handle`], and is not destroyed while the result is used.
pub unsafe fn read_handle<'a, T>(name: &str, handle: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { handle.as_ref() }.ok_or_else(|| Error::Invalid(format!("{name} is null")))
}

pub fn new_handle<T: Send + Sync>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// The body of a `_destroy` export.
///
/// # Safety
/// `handle` is null or from [`new_handle`], and is not used again.
pub unsafe fn destroy_handle<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: the caller's promise.
        let owned = unsafe { Box::from_raw(handle) };
        _ = catch(|| {
            drop(owned);
            Ok(())
        });
    }
}

/// The calling crate's version as a static C string.
#[macro_export]
macro_rules! version {
    () => {
        concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
    };
}

/// The calling crate's name, version and embedded kernels as a static C string.
#[macro_export]
macro_rules! build_info {
    () => {
        concat!(env!("CARGO_PKG_NAME"), " ", env!("CARGO_PKG_VERSION"), " (", env!("TENON_KERNELS"), ")\0")
            .as_ptr()
            .cast()
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(body: impl FnOnce() -> Result<()>) -> (tenon_status, String) {
        let mut error = tenon_error { status: -1, driver_code: -1, message: [1; 1016] };
        // SAFETY: `error` is a local.
        let status = unsafe { guard("op", &mut error, body) };
        assert_eq!(status, error.status);
        let text = CStr::from_bytes_until_nul(bytemuck::cast_slice(&error.message[..])).unwrap();
        (status, text.to_str().unwrap().into())
    }

    #[test]
    fn a_panic_becomes_a_status() {
        let (status, message) = run(|| panic!("index {}", 7));
        assert_eq!(status, TENON_ERROR_INTERNAL);
        assert_eq!(message, "op: internal fault, please report it: index 7");
    }

    #[test]
    fn success_clears_the_message() {
        assert_eq!(run(|| Ok(())), (TENON_OK, String::new()));
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let (_, message) = run(|| Err(Error::Invalid("é".repeat(2000))));
        assert_eq!(message.len(), 1014);
    }

    #[test]
    fn a_newer_struct_is_accepted_only_with_a_zero_tail() {
        let read = |words: [usize; 9]| {
            // SAFETY: no size used below passes the array's.
            unsafe { read_struct::<tenon_exec>("exec", words.as_ptr().cast()) }.map(|exec| exec.workspace_bytes)
        };
        assert_eq!(read([72, 0, 0, 5, 0, 0, 0, 0, 0]).unwrap(), 5);
        assert_eq!(read([72, 0, 0, 5, 0, 0, 0, 0, 1]).unwrap_err().status(), TENON_ERROR_UNSUPPORTED);
        assert_eq!(read([48, 0, 0, 5, 0, 0, 0, 0, 0]).unwrap_err().status(), TENON_ERROR_INVALID_ARGUMENT);
    }
}
