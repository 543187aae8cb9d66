fn main() {
    tenon_build::link_shared_library("doctor");
    println!("cargo::rustc-env=TENON_SO_VERSION={}", tenon_build::SO_VERSION);
}
