fn main() {
    tenon_build::export_library("features");
}
