//! One image's points: as the caller gives them, and as the layers carry them.

use tenon_core::cpu::{Floats, Isa};
use tenon_core::memory::Operands;
use tenon_core::{Device, Exec, Result, Tensor, require, supported};
use tenon_dense::{Linear, Rows};
use tenon_runtime::Buffer;

use super::{ROW_BLOCK, linear};
use crate::checkpoint::Checkpoint;

/// The work grows with its square.
const MAX_POINTS: usize = 1 << 16;

pub struct Points {
    pub count: usize,
    keypoints: Tensor,
    descriptors: Tensor,
    /// The scales and the orientations, for a model that takes them.
    frames: Option<[Tensor; 2]>,
    /// (width, height)
    image_size: Option<[f64; 2]>,
}

pub struct Tokens {
    pub count: usize,
    states: Buffer,
    /// A (cosine, sine) for each pair of a head's channels.
    turns: Buffer,
    /// Each one's row among the caller's points.
    pub origins: Buffer<i32>,
    widths: [usize; 2],
}

impl Tokens {
    pub fn states(&self) -> &[f32] {
        &self.states[..self.count * self.widths[0]]
    }

    pub fn states_mut(&mut self) -> &mut [f32] {
        &mut self.states[..self.count * self.widths[0]]
    }

    pub fn turns(&self) -> &[f32] {
        &self.turns[..self.count * self.widths[1]]
    }

    pub fn retain(&mut self, keep: impl Fn(usize) -> bool) {
        let before = std::mem::take(&mut self.count);
        for at in (0..before).filter(|&at| keep(at)) {
            for (values, width) in [&mut self.states, &mut self.turns].into_iter().zip(self.widths) {
                values.copy_within(at * width..(at + 1) * width, self.count * width);
            }
            self.origins[self.count] = self.origins[at];
            self.count += 1;
        }
    }
}

pub struct Embedding {
    /// Descriptors of the network's own width need none.
    projection: Option<Linear>,
    width: usize,
    /// [angles, coordinates]
    frequencies: Vec<f32>,
    coordinates: usize,
}

/// The first two axes of a float tensor, row-major.
fn finite_values(exec: &Exec, tensor: &Tensor, columns: usize) -> Result<Buffer> {
    let (mut values, [_, step]) = (Buffer::<f32>::new(exec, &[tensor.count()])?, tensor.stride_array());
    for (at, row) in values.chunks_exact_mut(columns).enumerate() {
        Floats::new(tensor).read(tensor.offset([at]), step, row);
        require!(
            row.iter().all(|value| value.is_finite()),
            "{} has a value that is not finite in row {at}",
            tensor.name
        );
    }
    Ok(values)
}

/// The network was trained on such descriptors, and finds few matches among others. Rows of zeros are padding.
fn expect_unit_length(name: &str, descriptors: &[f32], width: usize) -> Result<()> {
    let squares = descriptors.chunks_exact(width).map(|row| row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>());
    let (rows, total) =
        squares.filter(|&sum| sum > 0.0).fold((0.0, 0.0), |(rows, total), sum| (rows + 1.0, total + sum));
    let length = if rows > 0.0 { (total / rows).sqrt() } else { 1.0 };
    require!((0.5..=2.0).contains(&length), "{name} has rows of length {length:.2e}; normalise each to length 1");
    Ok(())
}

impl Embedding {
    pub fn new(file: &Checkpoint, isa: Isa, width: usize, [angles, coordinates]: [usize; 2]) -> Result<Self> {
        let projection = || linear(file, isa, "input_proj", [width, file.sizes::<2>("input_proj.weight")?[1]], 1.0);
        let projects = file.has("input_proj.weight") || file.has("input_proj.bias");
        let frequencies = file.values("posenc.Wr.weight", &[angles, coordinates])?;
        Ok(Self { projection: projects.then(projection).transpose()?, width, frequencies, coordinates })
    }

    fn descriptor_width(&self) -> usize {
        self.projection.as_ref().map_or(self.width, |projection| projection.inputs)
    }

    /// An `image_size` of zeros is unknown.
    pub fn check(
        &self,
        exec: &Exec,
        keypoints: Tensor,
        descriptors: Tensor,
        frames: [Option<Tensor>; 2],
        image_size: [f64; 2],
    ) -> Result<Points> {
        let [count, _] = keypoints.sizes("[points, 2]")?;
        keypoints.expect_shape(&[count, 2], "an (x, y) for each point")?;
        descriptors.expect_shape(&[count, self.descriptor_width()], "for these keypoints and weights")?;
        supported!(count <= MAX_POINTS, "there are {count} keypoints; the limit is 2^16");
        let frames = frames[0].zip(frames[1]).map(<[_; 2]>::from).filter(|_| self.coordinates == 4);
        require!(
            self.coordinates == 2 || frames.is_some(),
            "these weights also take scales and orientations, as SIFT's"
        );
        frames.iter().flatten().try_for_each(|tensor| tensor.expect_shape(&[count], "one for each keypoint"))?;
        let tensors = || [&keypoints, &descriptors].into_iter().chain(frames.iter().flatten());
        for tensor in tensors() {
            tensor.expect_float()?;
            let Tensor { name, device, .. } = tensor;
            require!(*device == Device::Cpu, "{name} is on {device}; it must be on the CPU, like the model");
        }
        Operands::default().reading(tensors()).admit(exec, 0)?;
        let image_size = Some(image_size).filter(|&size| size != [0.0; 2]);
        let is_sound = image_size.iter().flatten().all(|side| (1.0..1e9).contains(side));
        require!(is_sound, "image_size is {:?}; it must be in pixels, or zeros", image_size.unwrap_or_default());
        Ok(Points { count, keypoints, descriptors, frames, image_size })
    }

    pub fn embed(&self, exec: &Exec, points: &Points) -> Result<Tokens> {
        let (count, inputs) = (points.count, self.descriptor_width());
        let mut states = finite_values(exec, &points.descriptors, inputs)?;
        expect_unit_length(points.descriptors.name, &states, inputs)?;
        if let Some(projection) = &self.projection {
            let descriptors = std::mem::replace(&mut states, Buffer::new(exec, &[count, self.width])?);
            let tasks = descriptors.chunks(ROW_BLOCK * inputs).zip(states.chunks_mut(ROW_BLOCK * self.width));
            exec.threads.for_each(tasks, |(rows, states)| _ = projection.apply(Rows::of(rows, inputs), states))?;
        }
        let (head_width, mut origins) = (2 * self.frequencies.len() / self.coordinates, Buffer::new(exec, &[count])?);
        origins.iter_mut().zip(0..).for_each(|(origin, at)| *origin = at);
        let turns = self.turns(exec, points, head_width)?;
        Ok(Tokens { count, states, turns, origins, widths: [self.width, head_width] })
    }

    fn turns(&self, exec: &Exec, points: &Points, head_width: usize) -> Result<Buffer> {
        let keypoints = finite_values(exec, &points.keypoints, 2)?;
        let frames = points.frames.iter().flatten().map(|it| finite_values(exec, it, 1)).collect::<Result<Vec<_>>>()?;
        let extent = |axis: usize| {
            let places = || keypoints.iter().skip(axis).step_by(2).copied();
            1.0 + places().fold(f32::MIN, f32::max) - places().fold(f32::MAX, f32::min)
        };
        let size = points.image_size.map_or_else(|| [0, 1].map(extent), |size| size.map(|side| side as f32));
        let mut turns = Buffer::new(exec, &[points.count, head_width])?;
        exec.threads.for_each(turns.chunks_exact_mut(head_width).enumerate(), |(at, turns)| {
            let coordinates: [f32; 4] = std::array::from_fn(|axis| match axis {
                0 | 1 => (2.0 * keypoints[2 * at + axis] - size[axis]) / size[0].max(size[1]),
                _ => frames.get(axis - 2).map_or(0.0, |values| values[at]),
            });
            for (turn, frequencies) in turns.as_chunks_mut().0.iter_mut().zip(self.frequencies.chunks(self.coordinates))
            {
                let angle: f32 = frequencies.iter().zip(coordinates).map(|(frequency, place)| frequency * place).sum();
                *turn = [angle.cos(), angle.sin()];
            }
        })?;
        Ok(turns)
    }
}
