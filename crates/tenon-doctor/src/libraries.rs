//! The CUDA libraries that are mapped, and how they can be at odds.

use std::ffi::{CStr, CString, OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tenon_cuda::loader::{Library, mapped_libraries};

use crate::report::{Mapped, Report};

const FAMILIES: [&str; 14] = [
    "cuda",
    "cublas",
    "cudnn",
    "cufft",
    "cufile",
    "cupti",
    "curand",
    "cusolver",
    "cusparse",
    "nccl",
    "nvJitLink",
    "nvrtc",
    "nvshmem",
    "nvinfer",
];

/// `cublas` for both `libcublas.so.12` and `libcublas-<hash>.so.12`.
fn name_of(file: &[u8]) -> Option<&str> {
    let name = str::from_utf8(file).ok()?.strip_prefix("lib")?.split(['.', '-']).next()?;
    FAMILIES.iter().any(|family| name.starts_with(family)).then_some(name)
}

fn path_of(name: &CStr) -> PathBuf {
    OsStr::from_bytes(name.to_bytes()).into()
}

fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

/// What a library says of itself, where asking needs no context.
fn own_version(found_as: &CStr, name: &str) -> Option<String> {
    let library = Library::already_mapped(found_as).ok()?;
    // SAFETY: these are the signatures in each library's header, and the pointers are to locals.
    unsafe {
        if name == "cudart" {
            let mut version = 0;
            let code = library.function::<unsafe extern "C" fn(*mut c_int) -> c_int>("cudaRuntimeGetVersion\0").ok()?(
                &mut version,
            );
            return (code == 0).then(|| format!("{}.{}", version / 1000, version % 1000 / 10));
        }
        let ask = library
            .function::<unsafe extern "C" fn(c_int, *mut c_int) -> c_int>(&format!("{name}GetProperty\0"))
            .ok()?;
        let part = |which| {
            let mut value = 0;
            (ask(which, &mut value) == 0).then(|| value.to_string())
        };
        Some([part(0)?, part(1)?, part(2)?].join("."))
    }
}

fn describe(found_as: &CString) -> Option<Mapped> {
    let (name, path) = (name_of(path_of(found_as).file_name()?.as_bytes())?.to_owned(), resolved(&path_of(found_as)));
    let from_file_name = || Some(path.file_name()?.to_str()?.split_once(".so.")?.1.to_owned());
    let version = own_version(found_as, &name).or_else(from_file_name).unwrap_or("unknown".into());
    Some(Mapped { name, found_as: path_of(found_as), path, version })
}

/// Where the mapped libtorch keeps its own CUDA libraries: beside it, or in the `nvidia` packages of its Python.
fn libtorch_folders() -> Vec<PathBuf> {
    let own = mapped_libraries(|file| file.starts_with(b"libtorch_cuda.so"))
        .into_iter()
        .filter_map(|path| Some(path_of(&path).parent()?.to_owned()));
    own.flat_map(|folder| {
        let packages = folder.join("../../nvidia").read_dir().into_iter().flatten().flatten();
        packages.map(|package| package.path().join("lib")).chain([folder])
    })
    .collect()
}

pub fn examine(report: &mut Report) {
    let libraries: Vec<_> = mapped_libraries(|file| name_of(file).is_some()).iter().filter_map(describe).collect();
    let named = |name: &'static str| libraries.iter().filter(move |library| library.name == name);
    let listed = |library: &Mapped| format!("{} ({})", library.path.display(), library.version);

    if named("cublas").count() > 1 {
        let copies = named("cublas").map(listed).collect::<Vec<_>>().join(" and ");
        report.problems.push(("two-cublas", format!("more than one cuBLAS is loaded: {copies}; remove CUDA::cublas and -lcublas from the link line, so that only libtorch's is")));
    }
    for cublas in named("cublas").filter(|cublas| named("cublasLt").all(|light| light.version != cublas.version)) {
        let Some(light) = named("cublasLt").next() else { continue };
        report.problems.push(("cublas-mismatch", format!("cuBLAS and cuBLASLt do not match: {} and {}; take the folder of one off LD_LIBRARY_PATH, so that both come from one release", listed(cublas), listed(light))));
    }
    let folders = libtorch_folders();
    for library in &libraries {
        let own: Vec<_> = folders
            .iter()
            .filter_map(|folder| folder.join(library.found_as.file_name()?).canonicalize().ok())
            .collect();
        let folder = library.found_as.parent().unwrap_or(&library.path);
        if folder.ends_with("stubs") || library.path.parent().is_some_and(|folder| folder.ends_with("stubs")) {
            report.problems.retain(|(code, _)| library.name != "cuda" || *code != "stub");
            report.problems.push(("stub", format!("{} is a toolkit's stub, which is only for linking; take {} off LD_LIBRARY_PATH and the program's rpath", library.path.display(), folder.display())));
        } else if !own.is_empty() && !own.contains(&library.path) {
            report.problems.push((
                "shadowed",
                format!(
                    "{} shadows libtorch's {}; take {} off LD_LIBRARY_PATH and the program's rpath",
                    listed(library),
                    own[0].display(),
                    folder.display()
                ),
            ));
        }
    }
    for runtime in named("cudart").filter(|_| !report.gpus.is_empty()) {
        let major = runtime.version.split('.').next().and_then(|major| major.parse::<i32>().ok());
        if let Some(release) = report.driver_release().filter(|_| major.map(|major| 1000 * major) > report.driver) {
            report.problems.push(("old-driver", format!("the NVIDIA driver is too old for {}: it supports CUDA {release}; update it, or use a libtorch built for that CUDA", listed(runtime))));
        }
    }
    report.libraries = libraries;
}
