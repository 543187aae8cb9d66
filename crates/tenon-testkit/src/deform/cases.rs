//! The one table of deformable cases, and random ones.

use tenon_core::{Activation, DType};

use crate::{Array, EpilogueCase, EpilogueValues, Rng};

#[derive(Clone, Copy, Debug)]
pub enum Offsets {
    /// Normal, with this deviation.
    Normal(f64),
    Whole,
    Zero,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub name: &'static str,
    pub batch: usize,
    pub channels: usize,
    pub output_channels: usize,
    pub size: [usize; 2],
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub pad_begin: [usize; 2],
    pub pad_end: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
    pub offset_groups: usize,
    pub offsets: Offsets,
    pub mask: bool,
    /// Whether the offset, and the mask, stay float32 beside half features.
    pub wide: [bool; 2],
    pub epilogue: EpilogueCase,
}

#[derive(Clone)]
pub struct Values {
    pub input: Array,
    pub weight: Array,
    pub offset: Array,
    pub mask: Option<Array>,
    pub epilogue: EpilogueValues,
}

const SMALL: Case = Case::new("small", [2, 8, 12, 9, 11]);

pub const TABLE: &[Case] = &[
    SMALL,
    Case { name: "no mask", mask: false, ..SMALL },
    Case { name: "zero offsets", offsets: Offsets::Zero, ..SMALL },
    Case { name: "whole offsets", offsets: Offsets::Whole, ..SMALL },
    Case { name: "mostly outside", offsets: Offsets::Normal(12.0), ..SMALL },
    Case { name: "float32 offsets", wide: [true, false], ..SMALL },
    Case { name: "float32 mask", wide: [false, true], ..SMALL },
    Case { name: "relu", epilogue: EpilogueCase::all(Activation::Relu), ..SMALL },
    Case { name: "leaky relu", epilogue: EpilogueCase::all(Activation::LeakyRelu(0.2)), ..SMALL },
    Case { name: "selu", epilogue: EpilogueCase::all(Activation::Selu), ..SMALL },
    Case { name: "silu", epilogue: EpilogueCase::all(Activation::Silu), ..SMALL },
    Case { name: "uneven padding", pad_begin: [0, 3], pad_end: [2, 0], ..SMALL },
    Case { name: "1x1", kernel: [1, 1], pad_begin: [0, 0], pad_end: [0, 0], ..SMALL },
    Case { name: "7x5", kernel: [7, 5], ..SMALL },
    Case { name: "batch 0", batch: 0, ..SMALL },
    Case { name: "no output channels", output_channels: 0, ..SMALL },
    Case { name: "empty image", size: [0, 4], pad_end: [3, 1], epilogue: EpilogueCase::all(Activation::None), ..SMALL },
    Case::new("batch 33", [33, 4, 6, 5, 4]),
    Case::new("batch 37", [37, 3, 2, 4, 5]),
    Case::new("one channel", [1, 1, 1, 20, 35]),
    Case::new("odd channels", [1, 61, 37, 7, 19]),
    Case::new("several column tiles", [1, 32, 300, 6, 23]),
    Case::new("long sum", [1, 512, 16, 5, 6]),
    Case { stride: [2, 2], pad_begin: [0, 0], pad_end: [0, 0], ..Case::new("overhanging window", [9, 4, 8, 2, 2]) },
    Case {
        kernel: [3, 2],
        stride: [2, 1],
        dilation: [2, 3],
        groups: 2,
        offset_groups: 3,
        ..Case::new("crossed groups", [2, 6, 4, 12, 9])
    },
    Case { offset_groups: 8, ..Case::new("narrow offset groups", [1, 64, 64, 10, 18]) },
    Case { offset_groups: 12, ..Case::new("an offset group a channel", [1, 12, 20, 8, 9]) },
    Case { groups: 4, offset_groups: 2, ..Case::new("wide groups", [1, 256, 160, 6, 7]) },
    Case { groups: 42, offset_groups: 2, ..Case::new("narrow groups", [1, 168, 126, 5, 7]) },
    Case {
        groups: 3,
        epilogue: EpilogueCase::all(Activation::Relu),
        ..Case::new("narrow groups, many outputs", [2, 15, 111, 4, 6])
    },
    Case { offset_groups: 2, ..Case::new("several strips", [2, 14, 7, 8, 75]) },
    Case { groups: 64, offset_groups: 4, ..Case::new("depthwise", [2, 64, 64, 9, 21]) },
    Case {
        groups: 300,
        epilogue: EpilogueCase::all(Activation::Silu),
        ..Case::new("wide depthwise", [1, 300, 300, 5, 7])
    },
    Case { groups: 6, offset_groups: 6, ..Case::new("depthwise, own offsets", [1, 6, 6, 9, 8]) },
    Case { groups: 10, offset_groups: 2, ..Case::new("depthwise multiplier", [1, 10, 30, 9, 8]) },
];

/// The shapes of docs/performance.md, and others that must not fall off a cliff.
pub const BENCHMARKS: &[Case] = &[
    Case { mask: false, ..Case::new("aliked-3a", [1, 32, 64, 48, 156]) },
    Case { mask: false, ..Case::new("aliked-3b", [1, 64, 64, 48, 156]) },
    Case { mask: false, ..Case::new("aliked-4a", [1, 64, 128, 12, 39]) },
    Case { mask: false, ..Case::new("aliked-4b", [1, 128, 128, 12, 39]) },
    Case::new("resnet-c3", [2, 128, 128, 100, 168]),
    Case::new("resnet-c4", [2, 256, 256, 50, 84]),
    Case::new("resnet-c5", [2, 512, 512, 25, 42]),
    Case::new("centernet", [16, 64, 64, 128, 128]),
    Case { offset_groups: 8, ..Case::new("edvr", [5, 64, 64, 180, 320]) },
    Case { offset_groups: 16, ..Case::new("basicvsr", [1, 128, 64, 180, 320]) },
    Case { groups: 128, offset_groups: 8, ..Case::new("depthwise", [8, 128, 128, 56, 56]) },
    Case { groups: 32, ..Case::new("resnext", [2, 512, 512, 50, 84]) },
];

impl Case {
    /// A masked 3x3 layer that keeps the image's size, from (N, C, Co, H, W).
    pub const fn new(name: &'static str, [batch, channels, output_channels, height, width]: [usize; 5]) -> Self {
        Self {
            name,
            batch,
            channels,
            output_channels,
            size: [height, width],
            kernel: [3, 3],
            stride: [1, 1],
            pad_begin: [1, 1],
            pad_end: [1, 1],
            dilation: [1, 1],
            groups: 1,
            offset_groups: 1,
            offsets: Offsets::Normal(2.0),
            mask: true,
            wide: [false; 2],
            epilogue: EpilogueCase::NONE,
        }
    }

    pub fn random(rng: &mut Rng) -> Self {
        let mut pair = |range: std::ops::Range<usize>| [rng.usize(range.clone()), rng.usize(range)];
        let (kernel, stride, dilation, pad_begin, pad_end, spare) =
            (pair(1..5), pair(1..3), pair(1..3), pair(0..3), pair(0..3), pair(3..20));
        let (groups, offset_groups) = (rng.choice([1, 1, 2, 3]).unwrap(), rng.choice([1, 1, 2, 4]).unwrap());
        let channels = groups * offset_groups * rng.choice([1, 2, 3, 4, 7, 8, 9, 16, 17, 32]).unwrap();
        let groups = if rng.u8(0..6) == 0 { channels } else { groups };
        let group_outputs =
            if groups == channels { rng.usize(1..3) } else { rng.choice([1, 5, 8, 31, 32, 33, 70]).unwrap() };
        Self {
            size: [0, 1].map(|axis| dilation[axis] * (kernel[axis] - 1) + spare[axis]),
            kernel,
            stride,
            pad_begin,
            pad_end,
            dilation,
            groups,
            offset_groups,
            mask: rng.bool(),
            wide: [rng.bool(), rng.bool()],
            epilogue: EpilogueCase::random(rng),
            ..Self::new("random", [rng.usize(1..4), channels, groups * group_outputs, 0, 0])
        }
    }

    pub fn output_shape(&self) -> [usize; 4] {
        let size = |a: usize| {
            let room = (self.size[a] + self.pad_begin[a] + self.pad_end[a]) as i64
                - (self.dilation[a] * (self.kernel[a] - 1)) as i64
                - 1;
            (room / self.stride[a] as i64 + 1) as usize
        };
        [self.batch, self.output_channels, size(0), size(1)]
    }

    /// The types of the offset and the mask.
    pub fn shift_dtypes(&self, dtype: DType) -> [DType; 2] {
        self.wide.map(|wide| if wide { dtype.sum_type() } else { dtype })
    }

    pub fn values(&self, rng: &mut Rng, dtype: DType) -> Values {
        let ([batch, outputs, height, width], [kh, kw]) = (self.output_shape(), self.kernel);
        let ([offset_dtype, mask_dtype], shifts) = (self.shift_dtypes(dtype), self.offset_groups * kh * kw);
        let mut offset = |deviation| Array::normal(rng, &[batch, 2 * shifts, height, width], deviation, offset_dtype);
        let group_channels = self.channels / self.groups;
        Values {
            offset: match self.offsets {
                Offsets::Normal(deviation) => offset(deviation),
                Offsets::Whole => offset(2.0).map(f64::round),
                Offsets::Zero => offset(0.0),
            },
            input: Array::normal(rng, &[batch, self.channels, self.size[0], self.size[1]], 1.0, dtype),
            weight: Array::normal(
                rng,
                &[outputs, group_channels, kh, kw],
                ((group_channels * kh * kw) as f64).sqrt().recip(),
                dtype,
            ),
            mask: self.mask.then(|| Array::normal(rng, &[batch, shifts, height, width], 1.0, mask_dtype)),
            epilogue: self.epilogue.values(rng, &self.output_shape(), dtype),
        }
    }
}
