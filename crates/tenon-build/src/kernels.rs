//! Compiles a folder of `kernels/` and writes the Rust that embeds it.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::arch::{self, Arch};
use crate::nvcc::Nvcc;
use crate::{Result, headers, repository_root, setting};

const COMMON_PARAMS: &str = "crates/tenon-cuda/src/params.rs";

/// Makes one image of each `kernels/<folder>/*.cu`, and `$OUT_DIR/kernels.rs` with a `Module` for each, named
/// after the file. The kernels see the structs in the Rust file `params` as `<folder>_params.h`.
///
/// Without nvcc the modules are empty. A failure ends the build script.
pub fn embed_kernels(folder: &str, params: &str) {
    if let Err(error) = try_embed(folder, params) {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn try_embed(folder: &str, params: &str) -> Result<()> {
    let (root, out) = (repository_root(), PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")));
    for input in ["kernels/common", &format!("kernels/{folder}"), COMMON_PARAMS, params, "include/tenon/common.h"] {
        println!("cargo::rerun-if-changed=../../{input}");
    }
    std::fs::write(out.join("common_params.h"), headers::kernel_params(&root.join(COMMON_PARAMS))?)?;
    std::fs::write(out.join(format!("{folder}_params.h")), headers::kernel_params(&root.join(params))?)?;

    let mut sources: Vec<_> =
        root.join("kernels").join(folder).read_dir()?.flatten().map(|entry| entry.path()).collect();
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "cu"));
    sources.sort();
    let image_of = |source: &Path| out.join(source.file_name().unwrap_or_default()).with_extension("fatbin");

    let nvcc = Nvcc::find()?;
    let mut archs = Arch::parse_list(&setting("TENON_CUDA_ARCHS").unwrap_or(arch::DEFAULT.into()))?;
    let includes = [root.join("kernels"), root.join("include"), out.clone()];
    let kernels = match &nvcc {
        Some(nvcc) => in_parallel(&sources, |source| {
            nvcc.compile(source, &image_of(source), &archs, &includes.each_ref().map(PathBuf::as_path))
        })?,
        None => {
            println!(
                "cargo::warning=no nvcc of CUDA 12 or later: building for the CPU only. Set TENON_NVCC to add the GPU."
            );
            archs.clear();
            sources
                .iter()
                .map(|source| std::fs::write(image_of(source), []).map(|()| Vec::new()))
                .collect::<std::io::Result<_>>()?
        }
    };

    let (major, minor) = nvcc.map_or((0, 0), |nvcc| nvcc.version);
    let targets = archs.iter().map(Arch::to_string).collect::<Vec<_>>().join(" ");
    let cuda = if archs.is_empty() { "CPU only".into() } else { format!("CUDA {major}.{minor}: {targets}") };
    println!("cargo::rustc-env=TENON_KERNELS={cuda}");
    println!("cargo::rustc-env=TENON_TARGETS={targets}");
    let mut code = format!("#[allow(dead_code)]\npub const CUDA_MAJOR: i32 = {major};\n");
    for (source, kernels) in sources.iter().zip(kernels) {
        let name = source.file_stem().unwrap_or_default().to_string_lossy().to_uppercase();
        let image = image_of(source);
        let _ = writeln!(code, "static {name}_IMAGE: &Image<[u8]> = &Image(*include_bytes!({image:?}));");
        let _ = writeln!(code, "pub static {name}: Module = Module::new({name}_IMAGE, &{kernels:?});");
    }
    let names =
        sources.iter().map(|source| format!("&{}", source.file_stem().unwrap_or_default().display()).to_uppercase());
    let _ = writeln!(code, "pub static ALL: &[&Module] = &[{}];", names.collect::<Vec<_>>().join(", "));
    Ok(std::fs::write(out.join("kernels.rs"), code)?)
}

fn in_parallel<T: Send>(sources: &[PathBuf], work: impl Fn(&Path) -> Result<T> + Sync) -> Result<Vec<T>> {
    let jobs = std::env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    let mut results: Vec<_> = sources.iter().map(|_| None).collect();
    let queue = Mutex::new(sources.iter().zip(&mut results));
    let next = || queue.lock().ok()?.next();
    std::thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                while let Some((source, result)) = next() {
                    *result = Some(work(source));
                }
            });
        }
    });
    results.into_iter().flatten().collect()
}
