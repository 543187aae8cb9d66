//! A LightGlue of one layer, whose attention changes nothing, so that equal descriptors must match.

use tenon_core::{DType, Result};
use tenon_runtime::self_test::SelfTest;

use crate::backend::Target;
use crate::checkpoint::Checkpoint;
use crate::lightglue::{LightGlue, Rules};

const WIDTH: usize = 32;

fn weights() -> Checkpoint<'static> {
    let mut tensors = vec![("posenc.Wr.weight".into(), vec![WIDTH / 2, 2], vec![1.0; WIDTH])];
    let mut layer = |name: String, shape: &[usize], diagonal: f32| {
        let weight = |at: usize| if at.is_multiple_of(WIDTH + 1) { diagonal } else { 0.0 };
        tensors.push((format!("{name}.weight"), shape.into(), (0..shape.iter().product()).map(weight).collect()));
        tensors.push((format!("{name}.bias"), shape[..1].into(), vec![0.0; shape[0]]));
    };
    layer("log_assignment.0.final_proj".into(), &[WIDTH; 2], 16.0);
    layer("log_assignment.0.matchability".into(), &[1, WIDTH], 0.0);
    layer("transformers.0.self_attn.Wqkv".into(), &[3 * WIDTH, WIDTH], 1.0);
    for name in ["self_attn.out_proj", "cross_attn.to_qk", "cross_attn.to_v", "cross_attn.to_out"] {
        layer(format!("transformers.0.{name}"), &[WIDTH; 2], 1.0);
    }
    for unit in ["self_attn", "cross_attn"] {
        for (part, shape, diagonal) in
            [(0, &[2 * WIDTH; 2][..], 1.0), (1, &[2 * WIDTH], 1.0), (3, &[WIDTH, 2 * WIDTH], 0.0)]
        {
            layer(format!("transformers.0.{unit}.ffn.{part}"), shape, diagonal);
        }
    }
    Checkpoint::of("LightGlue", tensors)
}

pub fn run(t: &mut SelfTest) -> Result<()> {
    let (exec, device) = (t.queue.exec, t.queue.device);
    let model = LightGlue::new(&weights(), &Target::new(&exec, device, DType::F32)?)?;
    let side = |axes: [usize; 3]| {
        let descriptors = (0..3 * WIDTH).map(|at| f32::from(at % WIDTH == axes[at / WIDTH])).collect();
        let keypoints = t.queue.upload_weights(DType::F32, &[3, 2], vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0])?;
        t.queue.upload_weights(DType::F32, &[3, WIDTH], descriptors).map(|descriptors| [keypoints, descriptors])
    };
    let [a, b] = [side([0, 1, 2])?, side([2, 0, 1])?];
    let points = |[keypoints, descriptors]: &[tenon_runtime::Array; 2]| {
        model.check(&exec, *keypoints.tensor(), *descriptors.tensor(), [None; 2], [0.0; 2])
    };
    let matched = model.match_points(
        &exec,
        &[points(&a)?, points(&b)?],
        &Rules { early_exit: true, pruning: true, threshold: 0.1 },
    )?;
    // SAFETY: the results are alive, without gaps and on the test's device.
    unsafe {
        t.expect("LightGlue's pairs", &*matched.pairs.raw(), &[0.0, 1.0, 1.0, 2.0, 2.0, 0.0])?;
        // Each point is matchable with a probability of a half.
        t.expect("LightGlue's scores", &*matched.scores.raw(), &[0.25; 3])
    }
}
