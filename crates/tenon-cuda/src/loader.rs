//! The dynamic loader. cudarc's own is not used: it panics on a missing library or symbol, may pick a
//! toolkit's stub driver, and maps a second cuBLAS beside the host's.

use std::ffi::{CStr, CString, c_int, c_void};

/// An open shared library. It is never closed, because handles and contexts made from it live on.
pub struct Library(*mut c_void);

impl Library {
    /// The loader's own message on failure.
    pub fn open(name: &CStr) -> Result<Self, String> {
        Self::with_flags(name, libc::RTLD_NOW | libc::RTLD_LOCAL)
    }

    pub fn already_mapped(path: &CStr) -> Result<Self, String> {
        Self::with_flags(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD)
    }

    fn with_flags(name: &CStr, flags: c_int) -> Result<Self, String> {
        // SAFETY: `name` is a C string, and `dlerror` returns null or a C string that is copied at once.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), flags);
            if !handle.is_null() {
                return Ok(Self(handle));
            }
            let reason = libc::dlerror();
            Err(if reason.is_null() {
                "not loaded".into()
            } else {
                CStr::from_ptr(reason).to_string_lossy().into_owned()
            })
        }
    }

    /// # Safety
    /// `F` is the type of a pointer to the function `name`, which ends in NUL.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller's promise; the handle is open.
        unsafe {
            let address = libc::dlsym(self.0, name.as_ptr().cast());
            if address.is_null() {
                Err(name.trim_end_matches('\0').into())
            } else {
                Ok(std::mem::transmute_copy(&address))
            }
        }
    }
}

/// Declares a struct of C functions that return an integer status, and a `bind` that looks them all up and
/// fails with the name of a missing one. cudarc's status enums lack newer codes, so they cannot be received.
#[macro_export]
macro_rules! function_table {
    ($table:ident { $($name:ident($($argument:ty),*);)+ }) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> i32,)+
        }

        impl $table {
            fn bind(library: &$crate::loader::Library) -> std::result::Result<Self, String> {
                // SAFETY: each signature is that of the library's header.
                unsafe { Ok(Self { $($name: library.function(concat!(stringify!($name), "\0"))?,)+ }) }
            }
        }
    };
}

/// The paths of the mapped libraries whose file name passes `wanted`.
pub fn mapped_libraries(wanted: fn(&[u8]) -> bool) -> Vec<CString> {
    type Search = (fn(&[u8]) -> bool, Vec<CString>);
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, and `search` is the local below.
        let (name, (wanted, found)) = unsafe { ((*info).dlpi_name, &mut *search.cast::<Search>()) };
        if !name.is_null() {
            // SAFETY: the loader's names are C strings.
            let path = unsafe { CStr::from_ptr(name) };
            if path.to_bytes().rsplit(|&byte| byte == b'/').next().is_some_and(*wanted) {
                found.push(path.into());
            }
        }
        0
    }
    let mut search: Search = (wanted, Vec::new());
    // SAFETY: `visit` matches the callback's contract and does not unwind.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}
