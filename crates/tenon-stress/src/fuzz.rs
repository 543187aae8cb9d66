//! A libFuzzer target over every entry point; see `make fuzz`.
#![no_main]

libfuzzer_sys::fuzz_target!(|recipe: &[u8]| {
    tenon_stress::hostile::attack(tenon_core::Device::Cpu, recipe);
});
