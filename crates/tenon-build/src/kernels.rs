//! Compiles a folder of `kernels/` and writes the Rust that embeds it.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::arch::{self, Arch};
use crate::nvcc::Nvcc;
use crate::{Result, declarations, exit_on_failure, headers, repository_root, setting};

const COMMON_PARAMS: &str = "crates/tenon-cuda/src/params.rs";

/// Makes one image of each `kernels/<folder>/*.cu`, and `$OUT_DIR/kernels.rs` with a typed static for each kernel,
/// named like it without the folder. The kernels see the structs of the crate's `src/params.rs` as `<folder>_params.h`.
///
/// In a build for the CPU only, the images are empty. A failure ends the build script.
pub fn embed_kernels(folder: &str) {
    let params = if folder == "common" { COMMON_PARAMS.into() } else { format!("crates/tenon-{folder}/src/params.rs") };
    exit_on_failure(try_embed(folder, &params));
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
    sources.sort();
    let declared =
        declarations::find(&sources.iter().map(std::fs::read_to_string).collect::<std::io::Result<String>>()?)?;
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "cu"));
    let image_of = |source: &Path| out.join(source.file_name().unwrap_or_default()).with_extension("fatbin");

    let nvcc = Nvcc::find()?;
    let archs = nvcc.as_ref().map(architectures).transpose()?.unwrap_or_default();
    let includes = [root.join("kernels"), root.join("include"), out.clone()];
    let kernels = match &nvcc {
        Some(nvcc) => in_parallel(&sources, |source| {
            nvcc.compile(source, &image_of(source), &archs, &includes.each_ref().map(PathBuf::as_path))
        })?,
        None => sources
            .iter()
            .map(|source| std::fs::write(image_of(source), []).map(|()| Vec::new()))
            .collect::<std::io::Result<_>>()?,
    };

    let (major, minor) = nvcc.map_or((0, 0), |nvcc| nvcc.version);
    let targets = archs.iter().map(Arch::to_string).collect::<Vec<_>>().join(" ");
    let cuda = if archs.is_empty() { "CPU only".into() } else { format!("CUDA {major}.{minor}: {targets}") };
    println!("cargo::rustc-env=TENON_KERNELS={cuda}");
    println!("cargo::rustc-env=TENON_TARGETS={targets}");
    let mut code = format!("#[allow(dead_code)]\npub const CUDA_MAJOR: i32 = {major};\n");
    for (index, (source, kernels)) in sources.iter().zip(&kernels).enumerate() {
        let _ = writeln!(code, "static IMAGE_{index}: &Image<[u8]> = &Image(*include_bytes!({:?}));", image_of(source));
        let _ = writeln!(code, "static MODULE_{index}: Module = Module::new(IMAGE_{index}, &{kernels:?});");
    }
    let modules = |wanted: &dyn Fn(&[String]) -> bool| {
        let chosen = kernels.iter().enumerate().filter(|(_, kernels)| wanted(kernels));
        chosen.map(|(index, _)| format!("&MODULE_{index}")).collect::<Vec<_>>().join(", ")
    };
    let _ = writeln!(code, "pub static ALL: &[&Module] = &[{}];", modules(&|_| true));
    for (name, declaration) in &declared {
        let holders = modules(&|kernels| kernels.iter().any(|kernel| declaration.covers(name, kernel)));
        let constant = name.strip_prefix(&format!("{folder}_")).unwrap_or(name).to_uppercase();
        let kernel = format!("Kernel::new({name:?}, &[{holders}])");
        let (kind, value) =
            if declaration.is_family { ("Family", format!("Family({kernel})")) } else { ("Kernel", kernel) };
        let _ = writeln!(
            code,
            "#[allow(dead_code)]\npub static {constant}: {kind}<crate::params::{}> = {value};",
            declaration.params
        );
    }
    Ok(std::fs::write(out.join("kernels.rs"), code)?)
}

fn architectures(nvcc: &Nvcc) -> Result<Vec<Arch>> {
    let is_arm = std::env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|name| name == "aarch64");
    Arch::parse_list(&match setting("TENON_CUDA_ARCHS") {
        None => arch::default_list(nvcc.version, is_arm),
        Some(list) if list == "native" => arch::native_list()?,
        Some(list) => list,
    })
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
