//! ALIKED and LightGlue, with tiny weights that are made here.

use std::ptr::{null, null_mut};
use std::sync::{LazyLock, OnceLock};

use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_features::ffi::*;

use super::library::device;
use super::{Call, Entry, release};
use crate::scene::{Scene, noise};

type Shapes = Vec<(String, Vec<usize>)>;

fn safetensors(shapes: Shapes) -> Vec<u8> {
    let (mut entries, mut data) = (Vec::new(), Vec::new());
    for (name, shape) in shapes {
        let (start, offset) = (data.len(), if name.ends_with("running_var") { 1.0 } else { 0.0 });
        data.extend(
            (start..).take(shape.iter().product()).flat_map(|at| (offset + 0.3 * noise(at) as f32).to_le_bytes()),
        );
        entries
            .push(format!(r#""{name}":{{"dtype":"F32","shape":{shape:?},"data_offsets":[{start},{}]}}"#, data.len()));
    }
    let header = format!("{{{}}}", entries.join(","));
    [&header.len().to_le_bytes()[..], header.as_bytes(), &data].concat()
}

fn layer(shapes: &mut Shapes, name: &str, shape: &[usize]) {
    shapes.extend([(format!("{name}.weight"), shape.into()), (format!("{name}.bias"), shape[..1].into())]);
}

static ALIKED: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut shapes = vec![("desc_head.agg_weights".into(), vec![2, 32, 32])];
    for level in 1..=4 {
        for index in 1..=2 {
            let (name, norm) = (format!("block{level}.conv{index}"), format!("block{level}.bn{index}"));
            layer(&mut shapes, &if level > 2 { format!("{name}.regular_conv") } else { name.clone() }, &[3; 4]);
            if level > 2 {
                layer(&mut shapes, &format!("{name}.offset_conv"), &[18, 3, 3, 3]);
            }
            shapes
                .extend(["weight", "bias", "running_mean", "running_var"].map(|it| (format!("{norm}.{it}"), vec![3])));
        }
        layer(&mut shapes, &format!("block{level}.downsample"), &[3, 3, 1, 1]);
        layer(&mut shapes, &format!("conv{level}"), &[8, 3, 1, 1]);
    }
    for (name, outputs, inputs, kernel) in [
        ("score_head.0", 8, 32, 1),
        ("score_head.2", 4, 8, 3),
        ("score_head.4", 4, 4, 3),
        ("score_head.6", 1, 4, 3),
        ("desc_head.offset_conv.0", 4, 32, 3),
        ("desc_head.offset_conv.2", 4, 4, 1),
        ("desc_head.sf_conv", 32, 32, 1),
    ] {
        layer(&mut shapes, name, &[outputs, inputs, kernel, kernel]);
    }
    safetensors(shapes)
});

/// Of two layers, for points with scales and orientations.
static LIGHTGLUE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut shapes = vec![("posenc.Wr.weight".into(), vec![16, 4])];
    layer(&mut shapes, "input_proj", &[32, 8]);
    layer(&mut shapes, "token_confidence.0.token.0", &[1, 32]);
    for index in 0..2 {
        let mut add = |name: &str, shape: &[usize]| layer(&mut shapes, &format!("transformers.{index}.{name}"), shape);
        add("self_attn.Wqkv", &[96, 32]);
        for name in ["self_attn.out_proj", "cross_attn.to_qk", "cross_attn.to_v", "cross_attn.to_out"] {
            add(name, &[32, 32]);
        }
        for unit in ["self_attn", "cross_attn"] {
            for (part, shape) in [(0, &[64, 64][..]), (1, &[64]), (3, &[32, 64])] {
                add(&format!("{unit}.ffn.{part}"), shape);
            }
        }
        layer(&mut shapes, &format!("log_assignment.{index}.final_proj"), &[32, 32]);
        layer(&mut shapes, &format!("log_assignment.{index}.matchability"), &[1, 32]);
    }
    safetensors(shapes)
});

fn weights(s: &Scene, file: &[u8]) -> *const tenon_features_weights {
    let dtype = s.choice(DType::F32, &[DType::F16, DType::F16, DType::F64]).to_abi();
    s.sized(tenon_features_weights {
        file: s.file(file),
        device: device(s),
        dtype,
        reserved: s.code(0),
        ..Growable::new()
    })
}

/// The entry of a load, and a model that is loaded once for each device and type, for the calls that use one.
macro_rules! model {
    ($entry:ident, $shared:ident, $file:ident, $handle:ty, $args:ident, $load:ident, $destroy:ident) => {
        fn $entry(s: &Scene) -> Call {
            let model = s.keep(null_mut());
            let args = s.sized($args { weights: weights(s, &$file), model: s.or_null(model), ..Growable::new() });
            // SAFETY: the scene keeps the arguments.
            Call::plain(move |exec, error| unsafe {
                let status = $load(exec, args, error);
                $destroy(model.replace(null_mut()));
                status
            })
        }

        fn $shared(s: &Scene) -> *const $handle {
            static MODELS: [OnceLock<&$handle>; 3] = [const { OnceLock::new() }; 3];
            let kind = s.choice(1, &[2]) * usize::from(s.device != Device::Cpu);
            // SAFETY: the scene keeps the arguments, and the model is never destroyed.
            let model = MODELS[kind].get_or_init(|| unsafe {
                let (s, mut model) = (Scene::new(s.device, Vec::new()), null_mut());
                let weights = tenon_features_weights {
                    dtype: [DType::F32, DType::F16][kind / 2].to_abi(),
                    ..*weights(&s, &$file)
                };
                let args = $args { weights: &weights, model: &mut model, ..Growable::new() };
                tenon_testkit::call(|error| $load(&Growable::new(), &args, error)).unwrap();
                &*model
            });
            s.choice(*model, &[null()])
        }
    };
}
model!(
    load_aliked,
    aliked,
    ALIKED,
    tenon_features_aliked,
    tenon_features_aliked_load_args,
    tenon_features_aliked_load,
    tenon_features_aliked_destroy
);
model!(
    load_lightglue,
    lightglue,
    LIGHTGLUE,
    tenon_features_lightglue,
    tenon_features_lightglue_load_args,
    tenon_features_lightglue_load,
    tenon_features_lightglue_destroy
);

fn extract(s: &Scene) -> Call {
    let (height, width, results) = (s.size(9), s.size(20), [(); 3].map(|()| s.keep(null_mut())));
    let args = s.sized(tenon_features_extract_args {
        model: aliked(s),
        image: s.tensor(s.float_type(), &[height, width, 3], &|at| noise(at).abs()),
        mask: s.tensor(DType::U8, &[height, width], &|at| (at % 5) as f64),
        threshold: s.real(0.0),
        max_keypoints: s.int(0),
        top_k: s.int(0),
        flags: s.code(0) as u64,
        keypoints: s.or_null(results[0]),
        scores: s.or_null(results[1]),
        descriptors: s.or_null(results[2]),
        costs: s.choice(null_mut(), &[s.keep(Default::default())]),
        ..Growable::new()
    });
    // SAFETY: the scene keeps the arguments.
    Call::plain(move |exec, error| unsafe { release(tenon_features_extract(exec, args, error), &results) })
}

fn matching(s: &Scene) -> Call {
    let points = |count: i64| {
        let (count, dtype) = (s.size(count), s.float_type());
        s.sized(tenon_features_points {
            keypoints: s.input(dtype, &[count, 2]),
            descriptors: s.input(dtype, &[count, 8]),
            scales: s.input(dtype, &[count]),
            orientations: s.input(dtype, &[count]),
            image_size: [s.real(4.0), s.real(3.0)],
            ..Growable::new()
        })
    };
    let results = [(); 2].map(|()| s.keep(null_mut()));
    let args = s.sized(tenon_features_match_args {
        model: lightglue(s),
        a: points(7),
        b: points(5),
        threshold: s.real(-1.0),
        flags: s.code(0) as u64,
        pairs: s.or_null(results[0]),
        scores: s.or_null(results[1]),
        layers: s.or_null(s.keep(0)),
        ..Growable::new()
    });
    // SAFETY: the scene keeps the arguments.
    Call::plain(move |exec, error| unsafe { release(tenon_features_match(exec, args, error), &results) })
}

pub fn entries() -> Vec<Entry> {
    vec![
        Entry { name: "tenon_features_aliked_load", build: load_aliked },
        Entry { name: "tenon_features_lightglue_load", build: load_lightglue },
        Entry { name: "tenon_features_extract", build: extract },
        Entry { name: "tenon_features_match", build: matching },
    ]
}
