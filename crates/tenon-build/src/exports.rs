//! A library's C functions. They are written in its crate's `ffi` folder without `no_mangle`, since every shared library
//! that links the crate would export them too; its crate in `capi` does that.

use std::path::PathBuf;

use crate::{Result, SO_VERSION, exit_on_failure, repository_root};

const STARTS: [&str; 2] = ["pub unsafe extern \"C\" fn ", "pub extern \"C\" fn "];

fn folder(library: &str) -> PathBuf {
    repository_root().join(format!("crates/tenon-{library}/src/ffi"))
}

/// The files of a library's `ffi` folder as one, with its functions marked as exports.
pub fn source(library: &str) -> Result<String> {
    let mut files: Vec<_> = folder(library).read_dir()?.flatten().map(|entry| entry.path()).collect();
    files.sort();
    let mut text = String::new();
    for file in files {
        for line in std::fs::read_to_string(file)?
            .lines()
            .filter(|line| !["//!", "#![", "mod "].iter().any(|start| line.starts_with(start)))
        {
            if STARTS.iter().any(|start| line.starts_with(start)) {
                text += "#[unsafe(no_mangle)]\n";
            }
            text.extend([line, "\n"]);
        }
    }
    Ok(text)
}

/// For a crate in `capi`: writes `$OUT_DIR/exports.rs`, which forwards each function to `library::ffi`, and names the
/// shared library. That stays mapped after `dlclose`, since its threads may still run.
pub fn export_library(library: &str) {
    println!("cargo::rerun-if-changed=../../tenon-{library}/src/ffi");
    for argument in [&format!("-soname,libtenon_{library}.so.{SO_VERSION}"), "-z,nodelete", "-z,defs"] {
        println!("cargo::rustc-link-arg-cdylib=-Wl,{argument}");
    }
    let file = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("exports.rs");
    exit_on_failure(source(library).and_then(|source| Ok(std::fs::write(file, forwarders(&source))?)));
}

fn forwarders(source: &str) -> String {
    let mut code = String::from("#[allow(unused_imports)]\nuse {library::ffi::*, std::ffi::*, tenon_core::abi::*};\n");
    for function in source.split("#[unsafe(no_mangle)]\n").skip(1) {
        let head = function.split(" {").next().unwrap_or_default();
        let (name, parameters) = head.split_once("fn ").and_then(|(_, rest)| rest.split_once('(')).unwrap_or_default();
        let arguments: Vec<_> = parameters.split(',').filter_map(|each| Some(each.split_once(':')?.0.trim())).collect();
        let call = format!("library::ffi::{name}({})", arguments.join(", "));
        let body = if head.starts_with(STARTS[0]) {
            format!("// SAFETY: the C caller's promise.\nunsafe {{ {call} }}")
        } else {
            call
        };
        code += &format!("#[unsafe(no_mangle)]\n#[allow(clippy::missing_safety_doc)]\n{head} {{\n{body}\n}}\n");
    }
    code
}
