//! A network as its layers in running order. It knows no file format, and takes a layer only if that makes sense.

use tenon_core::abi::tenon_tensor;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device, Error, Result, require, supported};
use tenon_sparse::check::{Geometry, Sites};
use tenon_sparse::ffi::*;

use crate::params::{FUNCTION_LEAKY_RELU, Function};

pub const MAX_CHANNELS: usize = 1 << 20;
/// Of a dense value beside its batch axis: its axes, and their sizes.
const MAX_DENSE_AXES: usize = 5;
const MAX_DENSE_SIZE: usize = i32::MAX as usize;

/// An index into [`Graph::values`].
pub type Value = usize;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// A row for each site of a level.
    Rows { level: usize, channels: usize },
    /// With these sizes after the batch axis.
    Dense(Vec<usize>),
}

/// A list of sites. The first is the input's.
#[derive(Clone, Debug, PartialEq)]
pub struct Level {
    pub spatial_shape: [i64; 4],
    /// The level and the window that make it.
    pub origin: Option<(usize, Window)>,
}

/// As `tenon_sparse_window`, with zeros in what does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Window {
    pub kind: i32,
    pub kernel: [i64; 4],
    pub stride: [i64; 4],
    pub padding: [i64; 4],
    pub dilation: [i64; 4],
    pub output_padding: [i64; 4],
}

impl Window {
    pub fn raw(&self) -> tenon_sparse_window {
        let Self { kind, kernel, stride, padding, dilation, output_padding } = *self;
        tenon_sparse_window { kind, kernel, stride, padding, dilation, output_padding, ..Growable::new() }
    }

    pub fn one_tap(dimensions: usize) -> Self {
        let kernel = std::array::from_fn(|axis| i64::from(axis < dimensions));
        Self { kind: TENON_SPARSE_SUBMANIFOLD, kernel, dilation: kernel, ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Constant {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// `function(scale * x + bias + residual)`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Finish {
    pub scale: Option<Vec<f32>>,
    pub bias: Option<Vec<f32>>,
    pub residual: Option<Value>,
    pub function: Function,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Conv {
        window: Window,
        weight: Constant,
        groups: usize,
    },
    Pool {
        window: Window,
        reduction: i32,
    },
    /// Only its finish.
    Pointwise,
    Concat,
    GlobalPool {
        reduction: i32,
    },
    ToDense,
    /// These two leave the batch axis alone, and do not count it.
    Reshape(Vec<usize>),
    Transpose(Vec<usize>),
}

impl Op {
    pub fn window(&self) -> Option<&Window> {
        if let Self::Conv { window, .. } | Self::Pool { window, .. } = self { Some(window) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub op: Op,
    pub inputs: Vec<Value>,
    /// Only the first three operations have one.
    pub finish: Finish,
    pub output: Value,
}

impl Node {
    pub fn reads(&self) -> impl Iterator<Item = Value> {
        self.inputs.iter().copied().chain(self.finish.residual)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    pub name: String,
    pub value: Value,
    /// Whether its sites come with it.
    pub sparse: bool,
}

/// The fields of `tenon_sparse_voxelize_args` with the same names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Voxelizer {
    pub voxel_size: [f64; 4],
    pub range: [[f64; 4]; 2],
    pub grid_size: [i64; 4],
    pub max_points: i64,
    pub max_voxels: i64,
    pub reduction: i32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    pub dtype: DType,
    pub dimensions: usize,
    pub voxelizer: Option<Voxelizer>,
    pub levels: Vec<Level>,
    pub values: Vec<Kind>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Output>,
    /// Where running it departs from the file.
    pub notes: Vec<String>,
}

impl Graph {
    pub const INPUT: Value = 0;

    pub fn new(dtype: DType, channels: usize, dimensions: usize, spatial_shape: [i64; 4]) -> Result<Self> {
        require!((1..=4).contains(&dimensions), "the sites have {dimensions} dimensions; they must have 1 to 4");
        expect_channels(channels)?;
        let graph = Self {
            dtype,
            dimensions,
            voxelizer: None,
            levels: vec![Level { spatial_shape, origin: None }],
            values: vec![Kind::Rows { level: 0, channels }],
            nodes: Vec::new(),
            outputs: Vec::new(),
            notes: Vec::new(),
        };
        graph.shape_after(0, &Window::one_tap(dimensions)).map(|_| graph)
    }

    /// The level and the channels of a value that must be sparse.
    pub fn rows(&self, value: Value) -> Result<(usize, usize)> {
        match self.values[value] {
            Kind::Rows { level, channels } => Ok((level, channels)),
            Kind::Dense(_) => Err(Error::Unsupported("its input is dense; it must be a sparse tensor".into())),
        }
    }

    pub fn dense(&self, value: Value) -> Result<&[usize]> {
        match &self.values[value] {
            Kind::Dense(sizes) => Ok(sizes),
            Kind::Rows { .. } => Err(Error::Unsupported("its input is sparse; it must be a dense tensor".into())),
        }
    }

    /// Appends a layer. One with a window returns to the sites of `target`, if that is given.
    pub fn push(
        &mut self,
        name: &str,
        mut op: Op,
        inputs: &[Value],
        finish: Finish,
        target: Option<Value>,
    ) -> Result<Value> {
        if let Op::Conv { window, .. } | Op::Pool { window, .. } = &mut op
            && window.kind == TENON_SPARSE_SUBMANIFOLD
        {
            [window.stride, window.padding, window.output_padding] = [[0; 4]; 3];
        }
        let kind = self.kind_after(&op, inputs, target)?;
        if let Kind::Rows { channels, .. } = kind {
            expect_channels(channels)?;
            for values in finish.scale.iter().chain(&finish.bias) {
                require!(values.len() == channels, "it has {} values for {channels} channels", values.len());
            }
        }
        let adds_its_like = finish.residual.is_none_or(|other| self.values[other] == kind);
        require!(adds_its_like, "it adds tensors whose sites or channels differ");
        let Function { code, constants } = finish.function;
        require!(code != FUNCTION_LEAKY_RELU || constants[0].is_finite(), "its slope is {}", constants[0]);
        let output = self.values.len();
        self.values.push(kind);
        self.nodes.push(Node { name: name.into(), op, inputs: inputs.into(), finish, output });
        Ok(output)
    }

    fn kind_after(&mut self, op: &Op, inputs: &[Value], target: Option<Value>) -> Result<Kind> {
        let &[input, ..] = inputs else { return Err(Error::Invalid("it has no input".into())) };
        Ok(match op {
            Op::Conv { window, weight, groups } => {
                let ((level, channels), outputs) = (self.rows(input)?, weight.shape.first().copied().unwrap_or(0));
                require!(
                    *groups > 0 && channels.is_multiple_of(*groups) && outputs.is_multiple_of(*groups),
                    "its {groups} groups do not divide its {channels} and {outputs} channels"
                );
                let level = self.level_after(level, window, target)?;
                let kernel = window.kernel[..self.dimensions].iter().map(|&size| size as usize);
                let expected: Vec<_> = [outputs].into_iter().chain(kernel).chain([channels / groups]).collect();
                require!(weight.shape == expected, "its weight has shape {:?}; it must be {expected:?}", weight.shape);
                Kind::Rows { level, channels: outputs }
            }
            Op::Pool { window, .. } => {
                let (level, channels) = self.rows(input)?;
                Kind::Rows { level: self.level_after(level, window, target)?, channels }
            }
            Op::Pointwise => self.rows(input).map(|_| self.values[input].clone())?,
            Op::Concat => {
                let (level, mut channels) = (self.rows(input)?.0, 0);
                for &part in inputs {
                    let (its_level, its_channels) = self.rows(part)?;
                    require!(its_level == level, "it joins tensors whose sites differ");
                    channels += its_channels;
                }
                Kind::Rows { level, channels }
            }
            Op::GlobalPool { .. } => Kind::Dense(vec![self.rows(input)?.1]),
            Op::ToDense => {
                let (level, channels) = self.rows(input)?;
                let sizes = self.levels[level].spatial_shape[..self.dimensions].iter().map(|&size| size as usize);
                require!(self.levels[level].spatial_shape[0] > 0, "an unbounded grid has no dense form");
                dense_of([channels].into_iter().chain(sizes).collect())?
            }
            Op::Reshape(sizes) => {
                let (before, kind) = (self.dense(input)?, dense_of(sizes.clone())?);
                require!(count(before) == count(sizes), "it cannot give each sample's {before:?} the shape {sizes:?}");
                kind
            }
            Op::Transpose(order) => {
                let before = self.dense(input)?;
                let is_order = order.len() == before.len() && (0..order.len()).all(|axis| order.contains(&axis));
                require!(is_order, "its order must name each of {} axes once", before.len() + 1);
                Kind::Dense(order.iter().map(|&axis| before[axis]).collect())
            }
        })
    }

    fn level_after(&mut self, input: usize, window: &Window, target: Option<Value>) -> Result<usize> {
        if let Some(target) = target {
            let (level, origin) = (self.rows(target)?.0, self.levels[input].origin);
            let undoes = |(from, made): (usize, Window)| from == level && made.undone() == *window;
            require!(origin.is_some_and(undoes), "its input was not made from its target with the same window");
            return Ok(level);
        }
        require!(window.kind != TENON_SPARSE_INVERSE, "an inverse layer needs the tensor to return to");
        let (spatial_shape, origin) = (self.shape_after(input, window)?, Some((input, *window)));
        if window.kind == TENON_SPARSE_SUBMANIFOLD {
            return Ok(input);
        }
        // The same window on the same sites gives the same sites, so such branches can be added.
        Ok(self.levels.iter().position(|level| level.origin == origin).unwrap_or_else(|| {
            self.levels.push(Level { spatial_shape, origin });
            self.levels.len() - 1
        }))
    }

    fn shape_after(&self, level: usize, window: &Window) -> Result<[i64; 4]> {
        let shape = [0, 1 + self.dimensions as i64];
        let coordinates = tenon_tensor {
            data: std::ptr::null_mut(),
            device: Device::Cpu.to_abi(),
            ndim: 2,
            dtype: DType::I32.to_abi(),
            shape: shape.as_ptr(),
            strides: std::ptr::null(),
            byte_offset: 0,
        };
        let spatial_shape = self.levels[level].spatial_shape;
        let raw = tenon_sparse_sites { coordinates: &coordinates, batch_size: 1, spatial_shape, ..Growable::new() };
        // SAFETY: every pointer is to a local, and the tensor has no elements.
        unsafe {
            let sites = Sites::read(Sites::INPUT, &raw)?;
            Ok(Geometry::read(&window.raw(), &sites.grid)?.output_shape(&sites)?.0)
        }
    }
}

impl Window {
    /// The window that leads back to this one's input.
    pub fn undone(self) -> Self {
        let kind = if self.kind == TENON_SPARSE_REGULAR { TENON_SPARSE_INVERSE } else { TENON_SPARSE_REGULAR };
        Self { kind, output_padding: [0; 4], ..self }
    }
}

pub fn count(sizes: &[usize]) -> usize {
    sizes.iter().fold(1, |count, &size| count.saturating_mul(size))
}

fn expect_channels(channels: usize) -> Result<()> {
    supported!((1..=MAX_CHANNELS).contains(&channels), "there are {channels} channels; there must be 1 to 2^20");
    Ok(())
}

fn dense_of(sizes: Vec<usize>) -> Result<Kind> {
    supported!(
        (1..=MAX_DENSE_AXES).contains(&sizes.len())
            && sizes.iter().all(|size| (1..=MAX_DENSE_SIZE).contains(size))
            && count(&sizes) < 1 << 44,
        "a sample would have {} axes and {} elements; the limits are {MAX_DENSE_AXES} axes of under 2^31, and 2^44",
        sizes.len(),
        count(&sizes)
    );
    Ok(Kind::Dense(sizes))
}
