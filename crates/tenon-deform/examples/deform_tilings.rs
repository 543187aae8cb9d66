//! Times every GPU route and tiling of the benchmark cases beside the planner's choice, to fit its cost model.
//! Arguments restrict it to the cases named.

#[allow(dead_code)]
#[path = "../tests/deform/fixture.rs"]
mod fixture;

use tenon_core::Device;
use tenon_core::abi::TENON_FLAG_LOAD_CUBLAS;
use tenon_cuda::tiles::{Math, Split};
use tenon_deform::plan::{Route, fused_widths};
use tenon_testkit::deform::BENCHMARKS;
use tenon_testkit::{Arrangement, Precision, Rng, gpu};

fn main() {
    let names: Vec<String> = std::env::args().skip(1).collect();
    for case in BENCHMARKS.iter().filter(|case| names.is_empty() || names.iter().any(|name| name == case.name)) {
        let values = case.values(&mut Rng::with_seed(0), tenon_core::DType::F32);
        for precision in [Precision::F16, Precision::Tf32, Precision::F32] {
            let mut fixture =
                fixture::Fixture::new(case, &values, precision, Device::Cuda(0), [Arrangement::Contiguous; 2]);
            fixture.runner.raw.flags |= TENON_FLAG_LOAD_CUBLAS;
            let conv = fixture.conv();
            let (limits, allow_tf32) = (tenon_testkit::gpu::limits(), precision == Precision::Tf32);
            let chosen = Route::choose(&conv.shape, precision.dtype(), allow_tf32, &limits);
            let mut time = |route| gpu::microseconds(fixture.run_route(&conv, route));
            print!("{} {precision:?}: {chosen:?} {:.1}, columns {:.0};", case.name, time(chosen), time(Route::Columns));
            let widths = fused_widths(Math::of(precision.dtype(), allow_tf32).unwrap(), &limits);
            for width in widths.filter(|&width| width <= (case.output_channels / case.groups).max(32)) {
                let blocks = conv.output.count() / 128 / width;
                print!("\n  {width}:");
                for splits in
                    [1, 2, 3, 4, 5, 6, 7, 9, 12, 16].into_iter().filter(|&splits| splits == 1 || splits * blocks < 700)
                {
                    for split in Split::ways(splits, &limits) {
                        let cluster = if split.clustered { " in a cluster" } else { "" };
                        print!(" {splits}{cluster}={:.1}", time(Route::Fused { width, split }));
                    }
                }
            }
            println!();
        }
    }
}
