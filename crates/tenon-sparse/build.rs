fn main() {
    tenon_build::embed_kernels("sparse", "crates/tenon-sparse/src/params.rs");
    tenon_build::link_shared_library("sparse");
}
