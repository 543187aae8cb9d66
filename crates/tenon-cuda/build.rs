fn main() {
    tenon_build::embed_kernels("common", "crates/tenon-cuda/src/params.rs");
}
