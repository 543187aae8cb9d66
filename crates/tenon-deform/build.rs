fn main() {
    tenon_build::embed_kernels("deform", "crates/tenon-deform/src/cuda/params.rs");
    tenon_build::link_shared_library("deform");
}
