//! The one table of sparse cases, and random ones.

use tenon_core::{Activation, DType};

use super::{Site, indices, output_sites};
use crate::{Array, EpilogueCase, EpilogueValues, Rng};

/// Numbered as in the C ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Submanifold = 1,
    Regular,
    Transposed,
    Inverse,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub name: &'static str,
    pub kind: Kind,
    pub batch: i64,
    /// Of the input; for an inverse layer, of the output.
    pub shape: &'static [i64],
    /// The share of that grid's cells that are active.
    pub density: f64,
    pub kernel: &'static [i64],
    pub stride: [i64; 4],
    pub padding: [i64; 4],
    pub dilation: [i64; 4],
    pub output_padding: [i64; 4],
    pub channels: usize,
    pub output_channels: usize,
    pub groups: usize,
    pub epilogue: EpilogueCase,
}

pub struct Values {
    pub inputs: Vec<Site>,
    pub outputs: Vec<Site>,
    pub features: Array,
    pub weight: Array,
    pub epilogue: EpilogueValues,
}

const SUBMANIFOLD: Case = Case {
    name: "submanifold",
    kind: Kind::Submanifold,
    batch: 2,
    shape: &[7, 8, 9],
    density: 0.2,
    kernel: &[3, 3, 3],
    stride: [1; 4],
    padding: [0; 4],
    dilation: [1; 4],
    output_padding: [0; 4],
    channels: 16,
    output_channels: 24,
    groups: 1,
    epilogue: EpilogueCase::NONE,
};
const DOWN: Case = Case { name: "down", kind: Kind::Regular, stride: [2; 4], padding: [1; 4], ..SUBMANIFOLD };

pub const TABLE: &[Case] = &[
    SUBMANIFOLD,
    DOWN,
    Case { name: "transposed", kind: Kind::Transposed, shape: &[4, 5, 3], output_padding: [1, 0, 1, 0], ..DOWN },
    Case { name: "inverse", kind: Kind::Inverse, epilogue: EpilogueCase::all(Activation::Relu), ..DOWN },
    Case { name: "inverse with lost rows", kind: Kind::Inverse, kernel: &[2, 2, 2], padding: [0; 4], ..DOWN },
    Case { name: "ignored stride", stride: [2; 4], padding: [5; 4], dilation: [2, 1, 3, 1], ..SUBMANIFOLD },
    Case { name: "stride with dilation", stride: [2, 3, 4, 1], dilation: [2, 2, 2, 1], ..DOWN },
    Case { name: "3x1x1", kernel: &[3, 1, 1], stride: [2, 1, 1, 1], padding: [0; 4], ..DOWN },
    Case { name: "1x1x1", kernel: &[1, 1, 1], ..SUBMANIFOLD },
    Case { name: "1x1x1 with stride", kernel: &[1, 1, 1], padding: [0; 4], ..DOWN },
    Case { name: "5x5x5", kernel: &[5, 5, 5], channels: 4, ..SUBMANIFOLD },
    Case { name: "7x7x7", kernel: &[7, 7, 7], batch: 1, channels: 5, ..DOWN },
    Case { name: "1-D", shape: &[300], kernel: &[41], ..DOWN },
    Case { name: "even kernel", kernel: &[2, 3, 4], dilation: [1, 1, 2, 1], ..SUBMANIFOLD },
    Case { name: "2-D", shape: &[20, 23], kernel: &[3, 5], ..SUBMANIFOLD },
    Case { name: "4-D", shape: &[4, 5, 4, 6], kernel: &[3, 2, 3, 3], ..DOWN },
    Case { name: "no rows", density: 0.0, ..DOWN },
    Case { name: "scattered", shape: &[30, 30, 30], batch: 1, density: 0.004, ..DOWN },
    Case {
        name: "61 channels",
        channels: 61,
        output_channels: 81,
        epilogue: EpilogueCase::all(Activation::Silu),
        ..SUBMANIFOLD
    },
    Case { name: "384 channels", batch: 1, density: 0.1, channels: 384, output_channels: 300, ..SUBMANIFOLD },
    Case { name: "one channel", channels: 1, output_channels: 1, ..SUBMANIFOLD },
    Case { name: "groups", channels: 96, output_channels: 40, groups: 8, ..SUBMANIFOLD },
    Case { name: "tiny groups", channels: 12, output_channels: 18, groups: 6, ..DOWN },
    Case {
        name: "depthwise",
        channels: 44,
        output_channels: 44,
        groups: 44,
        epilogue: EpilogueCase::all(Activation::Selu),
        ..SUBMANIFOLD
    },
    Case { name: "depthwise multiplier", channels: 8, output_channels: 24, groups: 8, ..SUBMANIFOLD },
];

impl Case {
    pub fn random(rng: &mut Rng) -> Self {
        let kind = rng.choice([Kind::Submanifold, Kind::Regular, Kind::Transposed, Kind::Inverse]).unwrap();
        let (dimensions, groups) = (rng.usize(1..5), rng.choice([1, 1, 1, 2, 3]).unwrap());
        let mut axes = |range: std::ops::Range<i64>| [(); 4].map(|()| rng.i64(range.clone()));
        let (sizes, stride, padding, dilation, spare) =
            (axes(1..4), axes(1..4), axes(0..2), axes(1..3), axes(1..[0, 200, 16, 5, 3][dimensions]));
        let kernel: Vec<_> =
            sizes[..dimensions].iter().map(|&size| if kind == Kind::Submanifold { size | 1 } else { size }).collect();
        Self {
            name: "random",
            kind,
            batch: rng.i64(1..4),
            shape: (0..dimensions).map(|a| (kernel[a] - 1) * dilation[a] + spare[a] + 2).collect::<Vec<_>>().leak(),
            density: rng.f64() * 0.3,
            kernel: kernel.leak(),
            stride,
            padding,
            dilation,
            output_padding: [0; 4],
            channels: groups * rng.choice([1, 3, 4, 8, 12, 16, 33, 64]).unwrap(),
            output_channels: groups * rng.choice([1, 2, 7, 16, 32, 33, 70]).unwrap(),
            groups,
            epilogue: EpilogueCase::random(rng),
        }
    }

    fn regular_shape(&self) -> Vec<i64> {
        let size = |a: usize| {
            (self.shape[a] + 2 * self.padding[a] - self.dilation[a] * (self.kernel[a] - 1) - 1) / self.stride[a] + 1
        };
        (0..self.shape.len()).map(size).collect()
    }

    pub fn input_shape(&self) -> Vec<i64> {
        if self.kind == Kind::Inverse { self.regular_shape() } else { self.shape.into() }
    }

    pub fn output_shape(&self) -> Vec<i64> {
        let transposed = |a: usize| {
            (self.shape[a] - 1) * self.stride[a] - 2 * self.padding[a] + self.kernel[a] + self.output_padding[a]
        };
        match self.kind {
            Kind::Regular => self.regular_shape(),
            Kind::Transposed => (0..self.shape.len()).map(transposed).collect(),
            _ => self.shape.into(),
        }
    }

    pub fn values(&self, rng: &mut Rng, dtype: DType) -> Values {
        let mut drawn = indices(&[&[self.batch], self.shape].concat());
        drawn.retain(|_| rng.f64() < self.density);
        rng.shuffle(&mut drawn);
        let (inputs, outputs) = match self.kind {
            Kind::Submanifold => (drawn.clone(), drawn),
            Kind::Inverse => (output_sites(&Self { kind: Kind::Regular, ..*self }, &drawn), drawn),
            _ => (drawn.clone(), output_sites(self, &drawn)),
        };
        let (kernel, group_channels) = (self.kernel.iter().map(|&size| size as usize), self.channels / self.groups);
        let weight_shape: Vec<_> = [self.output_channels].into_iter().chain(kernel).chain([group_channels]).collect();
        Values {
            features: Array::normal(rng, &[inputs.len(), self.channels], 1.0, dtype),
            weight: Array::normal(rng, &weight_shape, (4.0 * group_channels as f64).sqrt().recip(), dtype),
            epilogue: self.epilogue.values(rng, &[outputs.len(), self.output_channels], dtype),
            inputs,
            outputs,
        }
    }
}
