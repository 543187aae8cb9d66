fn main() {
    tenon_build::embed_kernels("dense");
}
