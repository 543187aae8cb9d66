//! Times every GPU tiling of a submanifold layer on a bumpy surface beside the planner's choice, to fit its cost
//! model. The arguments are pairs of rows and channels.

#[allow(dead_code)]
#[path = "../tests/sparse/fixture.rs"]
mod fixture;

use fixture::{Bench, conv_args, window};
use tenon_core::Device;
use tenon_core::Problem;
use tenon_cuda::tiles::{Math, Split};
use tenon_sparse::check::Conv;
use tenon_sparse::plan::{ConvPlan, Route};
use tenon_testkit::sparse::TABLE;
use tenon_testkit::{Arrangement, Array, Precision, Rng, gpu};

fn main() {
    let numbers: Vec<usize> = std::env::args().skip(1).map(|word| word.parse().expect("a number")).collect();
    let (rng, limits) = (&mut Rng::with_seed(0), tenon_testkit::gpu::limits());
    for (rows, channels) in numbers.chunks_exact(2).map(|pair| (pair[0], pair[1])) {
        let mut bench = Bench::new(Device::Cuda(0), Arrangement::Contiguous);
        let surface: Vec<_> = (0..rows as i64)
            .map(|i| vec![0, (i / 300 + i % 300) / 7 + i64::from(rng.u8(0..8) == 0), i / 300, i % 300])
            .collect();
        let map = bench.map(&bench.sites(&surface, 0, 1, &[0; 3]), &window(&TABLE[0]), None).unwrap();
        let arrays = [&[rows, channels][..], &[channels, 3, 3, 3, channels]]
            .map(|shape| Array::from_fn(shape, |_| rng.f64() - 0.5));
        for precision in [Precision::F16, Precision::Tf32, Precision::F32] {
            let (tensors, allow_tf32) =
                ([0, 1, 0].map(|i| bench.place(&arrays[i], precision.dtype())), precision == Precision::Tf32);
            // SAFETY: the arguments name the tensors above.
            let conv = unsafe { Conv::check(&conv_args(&map, tensors.each_ref(), std::ptr::null(), 1)) }.unwrap();
            bench.runner.raw.flags = precision.flags();
            let exec = bench.runner.exec();
            let mut time = |route| {
                gpu::microseconds(
                    bench.runner.run_plan(&conv, move |layout| ConvPlan::new(&conv, &exec, route, &limits, layout)),
                )
            };
            let chosen = Route::choose(&conv, allow_tf32, &limits);
            print!("{rows} x {channels} {precision:?}: {chosen:?} {:.1};", time(chosen));
            for width in [16, 32].into_iter().filter(|_| channels <= 32 && Route::narrow_serves(&conv, &limits)) {
                print!(" narrow {width}={:.1}", time(Route::Narrow { width }));
            }
            let math = Math::of(precision.dtype(), allow_tf32).unwrap();
            for width in Route::staged_widths(&conv, math, &limits) {
                print!(" staged {width}={:.1}", time(Route::Staged { width, plain: false }));
            }
            for width in math.widths(&limits).filter(|&width| width <= channels.max(32)) {
                print!(" [{width}]");
                for splits in [1, 2, 3, 4, 6].into_iter().filter(|&splits| splits == 1 || splits * rows < 70_000) {
                    for split in Split::ways(splits, &limits) {
                        let cluster = if split.clustered { " in a cluster" } else { "" };
                        print!(" {splits}{cluster}={:.1}", time(Route::Tiled { width, split }));
                    }
                }
            }
            println!();
        }
    }
}
