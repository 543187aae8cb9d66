//! What Tenon's build scripts share: compiling and embedding kernels, headers, and link arguments.

mod arch;
mod declarations;
mod exports;
pub mod headers;
mod kernels;
mod nvcc;

use std::path::{Path, PathBuf};

pub use exports::export_library;
pub use kernels::embed_kernels;

/// The `N` of `libtenon_*.so.N`. It would change only with a break of the ABI.
pub const SO_VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error("{0}")]
    Message(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Header(#[from] cbindgen::Error),
    #[error(transparent)]
    HostCompiler(#[from] cc::Error),
}

pub type Result<T> = std::result::Result<T, BuildError>;

/// Asked of cargo at run time, since another checkout may have compiled this crate into a shared target folder.
pub fn repository_root() -> PathBuf {
    let package = std::env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    Path::new(&package)
        .ancestors()
        .find(|folder| folder.join("kernels").is_dir())
        .expect("a crate is in the tree")
        .into()
}

fn exit_on_failure(result: Result<()>) {
    if let Err(error) = result {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

/// A build setting from the environment; empty counts as unset.
fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
