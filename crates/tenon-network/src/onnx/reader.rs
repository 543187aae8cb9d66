//! A node's attributes and inputs as checked values.

use std::cell::Cell;
use std::collections::HashMap;

use half::{bf16, f16};
use tenon_core::{DType, Error, Result, require, supported};

use super::proto::*;
use crate::graph::{Constant, Value, Window, count};

pub struct Scope<'a> {
    file: &'a GraphProto,
    constants: HashMap<&'a str, &'a TensorProto>,
    pub values: HashMap<&'a str, Value>,
    /// Nodes may share a constant, but not so often that a small file fills the memory.
    spare_elements: Cell<usize>,
}

impl<'a> Scope<'a> {
    pub fn new(file: &'a GraphProto, file_bytes: usize) -> Self {
        let constants = file.initializer.iter().map(|tensor| (tensor.name.as_str(), &tensor.0)).collect();
        Self { file, constants, values: HashMap::new(), spare_elements: Cell::new(2 * file_bytes + (1 << 22)) }
    }

    /// The type and the columns of one of the graph's inputs.
    pub fn input(&self, name: &str) -> Result<(i32, usize)> {
        let declared = self.file.input.iter().find(|input| input.name == name);
        let tensor = declared.and_then(|input| input.r#type.as_ref()?.tensor_type.as_ref());
        match tensor.and_then(|tensor| Some((tensor.elem_type, &tensor.shape.as_ref()?.dim[..]))) {
            Some((element, [_, columns])) => Ok((element, columns.dim_value.max(0) as usize)),
            _ => Err(Error::Invalid(format!("'{name}' must be an input of the graph, with two axes"))),
        }
    }

    pub fn value(&self, name: &str) -> Result<Value> {
        let missing = || format!("'{name}' is made by no earlier node, so the graph has a cycle or a gap");
        self.values.get(name).copied().ok_or_else(|| Error::Invalid(missing()))
    }
}

pub fn float_type(element: i32) -> Result<DType> {
    match element {
        FLOAT => Ok(DType::F32),
        FLOAT16 => Ok(DType::F16),
        BFLOAT16 => Ok(DType::BF16),
        _ => Err(Error::Unsupported(format!(
            "the features have ONNX type {element}, which is no float of 16 or 32 bits"
        ))),
    }
}

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub node: &'a NodeProto,
    pub scope: &'a Scope<'a>,
}

impl<'a> Reader<'a> {
    fn attribute(&self, name: &str) -> Option<&'a Attribute> {
        self.node.attribute.iter().find(|attribute| attribute.name == name).map(|attribute| &attribute.0)
    }

    pub fn int(&self, name: &str, usual: i64) -> i64 {
        self.attribute(name).map_or(usual, |attribute| attribute.i)
    }

    pub fn float(&self, name: &str, usual: f32) -> f32 {
        self.attribute(name).map_or(usual, |attribute| attribute.f)
    }

    /// Empty if it is absent or no text.
    pub fn text(&self, name: &str) -> &'a str {
        self.attribute(name).and_then(|attribute| str::from_utf8(&attribute.s).ok()).unwrap_or_default()
    }

    pub fn ints(&self, name: &str) -> &'a [i64] {
        self.attribute(name).map_or(&[], |attribute| &attribute.ints)
    }

    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let (text, names) = (self.text(name), || choices.iter().map(|choice| choice.0).collect::<Vec<_>>());
        let found = choices.iter().find(|choice| choice.0 == text).map(|choice| choice.1);
        found.ok_or_else(|| Error::Unsupported(format!("its {name} is '{text}'; it must be one of {:?}", names())))
    }

    pub fn per_axis(&self, name: &str, dimensions: usize, usual: i64) -> Result<[i64; 4]> {
        let given = self.ints(name);
        require!(
            given.is_empty() || given.len() == dimensions,
            "its {name} needs a value for each of {dimensions} axes"
        );
        Ok(std::array::from_fn(|axis| if axis < dimensions { given.get(axis).copied().unwrap_or(usual) } else { 0 }))
    }

    pub fn window(&self, kind: i32, dimensions: usize) -> Result<Window> {
        Ok(Window {
            kind,
            kernel: self.per_axis("kernel_size", dimensions, 0)?,
            stride: self.per_axis("stride", dimensions, 1)?,
            padding: self.per_axis("padding", dimensions, 0)?,
            dilation: self.per_axis("dilation", dimensions, 1)?,
            output_padding: self.per_axis("output_padding", dimensions, 0)?,
        })
    }

    pub fn has(&self, input: usize) -> bool {
        self.node.input.get(input).is_some_and(|name| !name.is_empty())
    }

    pub fn name_of(&self, input: usize) -> Result<&'a str> {
        require!(self.has(input), "it needs {} inputs at least", input + 1);
        Ok(&self.node.input[input])
    }

    pub fn value(&self, input: usize) -> Result<Value> {
        self.scope.value(self.name_of(input)?)
    }

    /// Its shape and its elements. Those of a half type may be listed as their bits.
    fn elements<T>(&self, input: usize, convert: fn(f64) -> T) -> Result<(Vec<usize>, Vec<T>)> {
        let name = self.name_of(input)?;
        let missing = || Error::Invalid(format!("'{name}' must be a constant that is stored in the file"));
        let tensor = self.scope.constants.get(name).filter(|tensor| tensor.data_location == 0).ok_or_else(missing)?;
        supported!(tensor.dims.len() <= 8, "'{name}' has {} axes; the limit is 8", tensor.dims.len());
        let shape: Vec<_> = tensor.dims.iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect();
        let (size, listed, of_bits): (_, _, fn(u64) -> f64) = match tensor.data_type {
            FLOAT => (4, tensor.float_data.len(), |bits| f32::from_bits(bits as u32).into()),
            FLOAT16 => (2, tensor.int32_data.len(), |bits| f16::from_bits(bits as u16).into()),
            BFLOAT16 => (2, tensor.int32_data.len(), |bits| bf16::from_bits(bits as u16).into()),
            DOUBLE => (8, tensor.double_data.len(), f64::from_bits),
            INT64 => (8, tensor.int64_data.len(), |bits| bits as i64 as f64),
            other => {
                return Err(Error::Unsupported(format!("'{name}' has ONNX type {other}, which Tenon does not read")));
            }
        };
        let (raw, wanted) = (&tensor.raw_data, count(&shape));
        let bytes = if raw.is_empty() { listed * size } else { raw.len() };
        require!(wanted.checked_mul(size) == Some(bytes), "'{name}' has shape {:?} but {bytes} bytes", tensor.dims);
        let spare = self.scope.spare_elements.get().checked_sub(wanted);
        supported!(
            spare.is_some(),
            "with '{name}', the nodes repeat their constants too often for a file of this size"
        );
        self.scope.spare_elements.set(spare.unwrap_or(0));

        let mut values = Vec::new();
        values.try_reserve_exact(wanted).map_err(|_| Error::no_host_memory(wanted * size_of::<T>()))?;
        let bits = |at: usize| match tensor.data_type {
            _ if !raw.is_empty() => raw[at * size..][..size].iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte)),
            FLOAT => tensor.float_data[at].to_bits().into(),
            DOUBLE => tensor.double_data[at].to_bits(),
            INT64 => tensor.int64_data[at] as u64,
            _ => tensor.int32_data[at] as u64,
        };
        values.extend((0..wanted).map(|at| convert(of_bits(bits(at)))));
        Ok((shape, values))
    }

    pub fn constant(&self, input: usize) -> Result<Constant> {
        self.elements(input, |value| value as f32).map(|(shape, values)| Constant { shape, values })
    }

    pub fn numbers(&self, input: usize) -> Result<Vec<f64>> {
        self.elements(input, |value| value).map(|(_, values)| values)
    }

    pub fn optional(&self, input: usize) -> Result<Option<Vec<f32>>> {
        self.has(input).then(|| Ok(self.constant(input)?.values)).transpose()
    }
}
