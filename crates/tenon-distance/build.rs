fn main() {
    tenon_build::embed_kernels("distance", "crates/tenon-distance/src/cuda/params.rs");
    tenon_build::link_shared_library("distance");
}
