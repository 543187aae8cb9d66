//! A model's file, by its path or as its bytes.

use std::ffi::{CStr, OsStr, c_char};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tenon_core::abi::tenon_tensor;
use tenon_core::cpu::Cells;
use tenon_core::memory::{Operands, room_for};
use tenon_core::{DType, Device, Error, Exec, Result, Tensor, require, supported};

/// Protobuf's own limit, and far more than any weights here.
pub const MAX_FILE_BYTES: usize = i32::MAX as usize;

/// Gives a file's bytes to `parse`. A refusal names the path.
pub fn parse_path<T>(path: &Path, parse: impl FnOnce(Vec<u8>) -> Result<T>) -> Result<T> {
    read(path).and_then(parse).map_err(|error| error.within(path.display()))
}

/// The same for a call's `path` and `file`, of which one is null.
///
/// # Safety
/// The pointers are a C caller's.
pub unsafe fn parse_either<T>(
    exec: &Exec,
    path: *const c_char,
    file: *const tenon_tensor,
    parse: impl FnOnce(Vec<u8>) -> Result<T>,
) -> Result<T> {
    require!(path.is_null() != file.is_null(), "give either path or file");
    // SAFETY: the caller's promise.
    unsafe {
        match Tensor::read_optional("file", file)? {
            Some(file) => parse(bytes_of(&file, exec)?),
            None => parse_path(OsStr::from_bytes(CStr::from_ptr(path).to_bytes()).as_ref(), parse),
        }
    }
}

fn room_for_file(size: usize) -> Result<Vec<u8>> {
    supported!(size <= MAX_FILE_BYTES, "it has {size} bytes; the limit is 2^31 - 1");
    room_for(size)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |error: std::io::Error| Error::Invalid(format!("it cannot be read: {error}"));
    let metadata = std::fs::metadata(path).map_err(unreadable)?;
    require!(metadata.is_file(), "it is not a file");
    let mut bytes = room_for_file(metadata.len() as usize)?;
    std::fs::File::open(path).and_then(|file| file.take(metadata.len()).read_to_end(&mut bytes)).map_err(unreadable)?;
    Ok(bytes)
}

fn bytes_of(file: &Tensor, exec: &Exec) -> Result<Vec<u8>> {
    let [size] = file.sizes("[bytes]")?;
    file.expect_dtype(DType::U8)?;
    require!(file.device == Device::Cpu, "file is on {}; it must be on the CPU", file.device);
    Operands::default().reading([file]).admit(exec, 0)?;
    let (mut bytes, cells) = (room_for_file(size)?, Cells::<u8>::new(file));
    bytes.extend((0..size).map(|at| cells.get(file.offset([at]))));
    Ok(bytes)
}
