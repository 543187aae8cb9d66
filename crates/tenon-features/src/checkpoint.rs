//! Named tensors from a `.pth` or safetensors file. Nothing in a file is executed.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anamnesis::{AnamnesisError, Dtype, ParseLimits};
use half::{bf16, f16};
use tenon_core::memory::room_for;
use tenon_core::{Error, Result, require, supported};

/// Far past either model's widths. It bounds the work of loading, which grows with their cube.
const MAX_SIZE: usize = 2048;
/// What parsing may allocate beyond the file's own size.
const SLACK_BYTES: u64 = 16 << 20;

struct Stored<'a> {
    shape: Vec<usize>,
    dtype: Dtype,
    bytes: Cow<'a, [u8]>,
}

pub struct Checkpoint<'a> {
    /// For messages.
    model: &'static str,
    /// What a wrapper such as `DataParallel` put before every name.
    prefix: String,
    tensors: BTreeMap<String, Stored<'a>>,
}

/// Gives a file's tensors to `build`. `anchor` is a name that only this `model` has.
pub fn open<T>(
    file: Vec<u8>,
    model: &'static str,
    anchor: &str,
    build: impl FnOnce(&Checkpoint) -> Result<T>,
) -> Result<T> {
    let refusal = |error: AnamnesisError| {
        Error::Invalid(format!(
            "it is cut, or neither safetensors nor a state_dict from torch.save (of a training checkpoint, save the model's part): {error}"
        ))
    };
    let limits = ParseLimits::unbounded().with_max_total_bytes(2 * file.len() as u64 + SLACK_BYTES);
    let archive;
    let mut tensors = BTreeMap::new();
    // Safetensors begin with a length and then JSON.
    if file.get(8) == Some(&b'{') {
        let header =
            anamnesis::parse_safetensors_header_from_reader_with_limits(&file[..], &limits).map_err(refusal)?;
        for tensor in header.tensors {
            let (start, end) = tensor.data_offsets;
            let cut = || Error::Invalid(format!("it is cut: '{}' passes its end", tensor.name));
            let bytes = file[8 + header.header_size..].get(start..end).ok_or_else(cut)?.into();
            tensors.insert(tensor.name, Stored { shape: tensor.shape, dtype: tensor.dtype, bytes });
        }
    } else {
        archive = anamnesis::parse_pth_bytes_with_limits(file, &limits).map_err(refusal)?;
        for tensor in archive.tensors().map_err(refusal)? {
            let dtype = tensor.dtype.to_dtype().map_err(refusal)?;
            tensors.insert(tensor.name, Stored { shape: tensor.shape, dtype, bytes: tensor.data });
        }
    }
    let prefixes: Vec<_> = tensors.keys().filter_map(|name| name.strip_suffix(anchor)).take(2).collect();
    let prefix = match (&prefixes[..], tensors.keys().next()) {
        ([prefix], _) => Ok(prefix.to_string()),
        ([first, second], _) => Err(format!("it holds several models: '{first}{anchor}' and '{second}{anchor}'")),
        (_, Some(other)) => Err(format!("it is not {model}'s: it has '{other}', and no '{anchor}'")),
        (_, None) => {
            Err(format!("it has no '{anchor}' at its top level; of a training checkpoint, save the model's part"))
        }
    };
    build(&Checkpoint { model, prefix: prefix.map_err(Error::Invalid)?, tensors })
}

impl Checkpoint<'_> {
    /// Of names, shapes and values that are made here.
    pub fn of(model: &'static str, tensors: impl IntoIterator<Item = (String, Vec<usize>, Vec<f32>)>) -> Self {
        let stored = |(name, shape, values): (_, _, Vec<f32>)| {
            (name, Stored { shape, dtype: Dtype::F32, bytes: values.into_iter().flat_map(f32::to_le_bytes).collect() })
        };
        Self { model, prefix: String::new(), tensors: tensors.into_iter().map(stored).collect() }
    }

    fn stored(&self, name: &str) -> Result<&Stored<'_>> {
        let name = format!("{}{name}", self.prefix);
        self.tensors.get(&name).ok_or_else(|| Error::Invalid(format!("it lacks {}'s tensor '{name}'", self.model)))
    }

    pub fn has(&self, name: &str) -> bool {
        self.stored(name).is_ok()
    }

    /// The highest number that directly follows the first part of a name, as in `transformers.8.ffn.0.bias`.
    pub fn last_layer(&self) -> Option<usize> {
        self.tensors
            .keys()
            .filter_map(|name| name.strip_prefix(&self.prefix)?.split('.').nth(1)?.parse::<u16>().ok())
            .max()
            .map(usize::from)
    }

    /// Of a tensor that decides a model's widths.
    pub fn sizes<const N: usize>(&self, name: &str) -> Result<[usize; N]> {
        let shape = &self.stored(name)?.shape;
        require!(
            shape.len() == N && !shape.contains(&0),
            "'{name}' has shape {shape:?}; it must have {N} sizes over 0"
        );
        supported!(shape.iter().all(|&size| size <= MAX_SIZE), "'{name}' has shape {shape:?}; the limit is {MAX_SIZE}");
        Ok(std::array::from_fn(|axis| shape[axis]))
    }

    /// Row-major, from any float type.
    pub fn values(&self, name: &str, expected: &[usize]) -> Result<Vec<f32>> {
        fn convert<const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> f32) -> Result<Vec<f32>> {
            let mut values = room_for(bytes.len() / N)?;
            values.extend(bytes.as_chunks().0.iter().map(|&bytes| read(bytes)));
            Ok(values)
        }
        let Stored { shape, dtype, bytes } = self.stored(name)?;
        require!(shape == expected, "'{name}' has shape {shape:?}; in this {} it must be {expected:?}", self.model);
        let values = match dtype {
            Dtype::F32 => convert(bytes, f32::from_le_bytes),
            Dtype::F16 => convert(bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::BF16 => convert(bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Dtype::F64 => convert(bytes, |bytes| f64::from_le_bytes(bytes) as f32),
            other => Err(Error::Unsupported(format!("'{name}' is {other}; it must be of a float type"))),
        }?;
        require!(values.len() == shape.iter().product::<usize>(), "'{name}' has {} values for {shape:?}", values.len());
        require!(values.iter().all(|value| value.is_finite()), "'{name}' has a value that is not finite");
        Ok(values)
    }

    /// A layer's `weight`, and its `bias` or zeros.
    pub fn layer(&self, name: &str, shape: &[usize], has_bias: bool) -> Result<(Vec<f32>, Vec<f32>)> {
        let weight = self.values(&format!("{name}.weight"), shape)?;
        Ok((weight, if has_bias { self.values(&format!("{name}.bias"), &shape[..1])? } else { vec![0.0; shape[0]] }))
    }
}
