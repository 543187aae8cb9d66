//! C and CUDA headers generated from Rust, so that both sides of a boundary have one definition.

use std::io::Write;
use std::path::Path;

use cbindgen::{Builder, Config, DocumentationStyle, ItemType, Language, Style};

use crate::{Result, exports, repository_root};

/// The libraries that have a public header.
pub const LIBRARIES: &[&str] = &["runtime", "deform", "sparse", "distance", "network", "features", "doctor"];

/// The text of `include/tenon/<name>.h`, where `name` is `common` or a library.
pub fn public(name: &str) -> Result<String> {
    let (text, includes) = match name {
        "common" => (
            std::fs::read_to_string(repository_root().join("crates/tenon-core/src/abi.rs"))?,
            vec!["stddef.h", "stdint.h"],
        ),
        _ => (exports::source(name)?, vec!["tenon/common.h"]),
    };
    let config = Config {
        language: Language::C,
        header: Some(
            "// Generated from the Rust sources by `make headers`. The conventions are in docs/c-abi.md.".into(),
        ),
        include_guard: Some(format!("TENON_{}_H", name.to_uppercase())),
        sys_includes: includes.into_iter().map(String::from).collect(),
        cpp_compat: true,
        style: Style::Both,
        ..base_config()
    };
    let mut source = tempfile::Builder::new().suffix(".rs").tempfile()?;
    source.write_all(text.as_bytes())?;
    generate(config, source.path())
}

/// The `repr(C)` structs and constants of one Rust file, for kernels to include.
pub fn kernel_params(source: &Path) -> Result<String> {
    let config =
        Config { pragma_once: true, sys_includes: vec!["stdint.h".into()], documentation: false, ..base_config() };
    generate(config, source)
}

fn base_config() -> Config {
    let mut config = Config {
        no_includes: true,
        usize_is_size_t: true,
        line_length: 120,
        documentation_style: DocumentationStyle::C99,
        ..Config::default()
    };
    config.export.item_types =
        vec![ItemType::Constants, ItemType::OpaqueItems, ItemType::Structs, ItemType::Typedefs, ItemType::Functions];
    config
}

fn generate(mut config: Config, source: &Path) -> Result<String> {
    // cbindgen drops a type that no function mentions unless it is named.
    let text = std::fs::read_to_string(source)?;
    let declared = text.lines().filter_map(|line| line.strip_prefix("pub struct ").or(line.strip_prefix("pub type ")));
    config.export.include.extend(declared.filter_map(|rest| rest.split([' ', '(']).next()).map(String::from));
    let mut header = Vec::new();
    Builder::new().with_src(source).with_config(config).generate()?.write(&mut header);
    Ok(String::from_utf8_lossy(&header).into_owned())
}
