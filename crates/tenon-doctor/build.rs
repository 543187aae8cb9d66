fn main() {
    println!("cargo::rustc-env=TENON_SO_VERSION={}", tenon_build::SO_VERSION);
}
