//! From the caller's arguments to problems that are known to make sense.

mod pairs;

use tenon_core::Problem;
use tenon_core::ffi::read_struct;
use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Result, Tensor, require, supported};

use crate::ffi::*;
pub use pairs::{Axes, MAX_ROWS, Metric, Pairs, Rows};

fn expect_indices(indices: &Tensor) -> Result<()> {
    require!(
        matches!(indices.dtype, DType::I32 | DType::I64),
        "{} is {}; it must be int32 or int64",
        indices.name,
        indices.dtype
    );
    Ok(())
}

pub struct Cdist {
    pub pairs: Pairs,
    pub output: Rows,
}

impl Problem for Cdist {
    type Args = tenon_distance_cdist_args;
    const NAME: &str = "cdist";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (args, read) = unsafe { (read_struct("args", args)?, |name, raw| Tensor::read(name, raw).map(Rows::all)) };
        let pairs = Pairs::new([read("x1", args.x1)?, read("x2", args.x2)?], args.metric, args.p, args.reserved)?;
        let output = read("output", args.output)?;
        pairs.expect_distances(&output.tensor, pairs.sides[1].rows()).map(|()| Self { pairs, output })
    }

    fn device(&self) -> Device {
        self.output.tensor.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().reading(self.pairs.tensors()).writing([&self.output.tensor])
    }
}

pub struct Backward {
    pub pairs: Pairs,
    pub distances: Rows,
    pub incoming: Rows,
    pub gradients: [Option<Rows>; 2],
}

/// One side's gradient. The arrays of its axes are the other side's batch entries, the distances and the incoming gradient.
pub struct Gradient {
    pub side: usize,
    pub result: Rows,
    /// The side's own batch axes, and those that it was broadcast along.
    pub kept: Axes,
    pub summed: Axes,
    /// Of the distances and the incoming gradient, along this side's rows and the other's.
    pub strides: [[isize; 2]; 2],
}

impl Backward {
    /// Those that were asked for and have elements.
    pub fn wanted(&self) -> impl Iterator<Item = Gradient> {
        (0..2).filter_map(|side| {
            let result = self.gradients[side].filter(|result| !result.tensor.is_empty())?;
            let (rank, mut kept, mut summed) = (self.pairs.batch_shape.len(), Axes::default(), Axes::default());
            for (axis, &size) in self.pairs.batch_shape.iter().enumerate() {
                let strides = [
                    self.pairs.sides[1 - side].along(axis, rank).1,
                    self.distances.tensor.strides()[axis],
                    self.incoming.tensor.strides()[axis],
                ];
                if result.along(axis, rank).0 == size { &mut kept } else { &mut summed }.0.push((size, strides));
            }
            let strides =
                [&self.distances, &self.incoming].map(|matrix| [matrix.strides()[side], matrix.strides()[1 - side]]);
            Some(Gradient { side, result, kept, summed, strides })
        })
    }
}

impl Problem for Backward {
    type Args = tenon_distance_cdist_backward_args;
    const NAME: &str = "cdist_backward";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (args, read) = unsafe { (read_struct("args", args)?, |name, raw| Tensor::read(name, raw).map(Rows::all)) };
        let pairs = Pairs::new([read("x1", args.x1)?, read("x2", args.x2)?], args.metric, args.p, args.reserved)?;
        require!(pairs.metric != Metric::Hamming, "metric is Hamming, which has no gradient");
        pairs.sides[0].tensor.expect_float()?;
        let (distances, incoming) = (read("distances", args.distances)?, read("grad_distances", args.grad_distances)?);
        for matrix in [&distances, &incoming] {
            pairs.expect_result(&matrix.tensor, pairs.sides[1].rows())?;
            matrix.tensor.expect_dtype(pairs.real())?;
        }
        let mut gradients = [None; 2];
        for (side, (name, raw)) in [("grad_x1", args.grad_x1), ("grad_x2", args.grad_x2)]
            .into_iter()
            .enumerate()
            .filter(|(_, (_, raw))| !raw.is_null())
        {
            let (gradient, of) = (gradients[side].insert(read(name, raw)?), &pairs.sides[side].tensor);
            gradient.tensor.expect_gradient_of(of)?;
        }
        Ok(Self { pairs, distances, incoming, gradients })
    }

    fn device(&self) -> Device {
        self.distances.tensor.device
    }

    fn operands(&self) -> Operands<'_> {
        let gradients = self.gradients.iter().flatten().map(|gradient| &gradient.tensor);
        Operands::default()
            .reading(self.pairs.tensors())
            .reading([&self.distances.tensor, &self.incoming.tensor])
            .writing(gradients)
    }
}

/// Only pairs whose positions are within `radius` on both axes are candidates.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub positions: [Tensor; 2],
    pub radius: f32,
}

/// A search of the second side for each row of the first.
#[derive(Clone, Debug)]
pub struct Knn {
    pub pairs: Pairs,
    pub k: usize,
    pub window: Option<Window>,
    pub distances: Option<Rows>,
    pub indices: Option<Rows>,
}

impl Knn {
    fn checked(self) -> Result<Self> {
        self.distances.iter().try_for_each(|distances| self.pairs.expect_distances(&distances.tensor, self.k))?;
        if let Some(indices) = &self.indices {
            self.pairs.expect_result(&indices.tensor, self.k)?;
            expect_indices(&indices.tensor)?;
        }
        Ok(self)
    }

    pub fn queries(&self) -> usize {
        self.pairs.batch() * self.pairs.sides[0].rows()
    }
}

impl Problem for Knn {
    type Args = tenon_distance_knn_args;
    const NAME: &str = "knn";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let args = read_struct("args", args)?;
            let queries = Rows {
                tensor: Tensor::read("queries", args.queries)?,
                count: Tensor::read_optional("query_count", args.query_count)?,
            };
            let points = Rows {
                tensor: Tensor::read("points", args.points)?,
                count: Tensor::read_optional("point_count", args.point_count)?,
            };
            let (distances, indices) =
                (Tensor::read("distances", args.distances)?, Tensor::read("indices", args.indices)?);
            let (pairs, k) = (
                Pairs::new([queries, points], args.metric, args.p, args.reserved)?,
                indices.shape().last().copied().unwrap_or(0),
            );
            Self { pairs, k, window: None, distances: Some(Rows::all(distances)), indices: Some(Rows::all(indices)) }
                .checked()
        }
    }

    fn device(&self) -> Device {
        self.pairs.sides[0].tensor.device
    }

    fn operands(&self) -> Operands<'_> {
        let results = self.distances.iter().chain(&self.indices).map(|result| &result.tensor);
        Operands::default()
            .reading(self.pairs.tensors())
            .reading(self.window.iter().flat_map(|window| &window.positions))
            .writing(results)
    }
}

pub struct Match {
    pub forward: Knn,
    /// The search the other way, for the mutual check.
    pub reverse: Option<Knn>,
    pub matches: Tensor,
    /// 0 for no test.
    pub ratio: f64,
    pub max_distance: f64,
}

impl Problem for Match {
    type Args = tenon_distance_match_args;
    const NAME: &str = "match";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (args, read, optional) = unsafe {
            (
                read_struct("args", args)?,
                |name, raw| Tensor::read(name, raw),
                |name, raw| Tensor::read_optional(name, raw),
            )
        };
        let a = Rows { tensor: read("a", args.a)?, count: optional("count_a", args.count_a)? };
        let b = Rows { tensor: read("b", args.b)?, count: optional("count_b", args.count_b)? };
        let rows = [a.tensor.sizes::<2>("[P, M]")?[0], b.tensor.sizes::<2>("[R, M]")?[0]];
        let (pairs, matches) = (Pairs::new([a, b], args.metric, args.p, 0)?, read("matches", args.matches)?);
        matches.expect_shape(&rows[..1], "one entry for each row of a")?;
        matches.expect_on_device_of(&a.tensor)?;
        expect_indices(&matches)?;

        let tenon_distance_match_args { flags, ratio, radius, .. } = args;
        supported!(
            flags & !(TENON_DISTANCE_MATCH_MUTUAL | TENON_DISTANCE_MATCH_MAX_DISTANCE) == 0,
            "args.flags is {flags:#x}, which has unknown bits"
        );
        require!((0.0..=1.0).contains(&ratio), "ratio is {ratio}; it must be up to 1, or 0 for no test");
        let max_distance =
            if flags & TENON_DISTANCE_MATCH_MAX_DISTANCE != 0 { args.max_distance } else { f64::INFINITY };
        require!(max_distance >= 0.0, "max_distance is {max_distance}; it cannot be negative");
        // A distance of 0.1 in float32 is within a limit of 0.1.
        let max_distance = if pairs.real() == DType::F32 { f64::from(max_distance as f32) } else { max_distance };
        let mut window = None;
        if !args.positions_a.is_null() || !args.positions_b.is_null() {
            require!(radius >= 0.0, "radius is {radius}; it cannot be negative");
            let positions = [read("positions_a", args.positions_a)?, read("positions_b", args.positions_b)?];
            for (positions, rows) in positions.iter().zip(rows) {
                positions.expect_shape(&[rows, 2], "two coordinates for each descriptor")?;
                positions.expect_float()?;
                positions.expect_on_device_of(&a.tensor)?;
            }
            window = Some(Window { positions, radius: radius as f32 });
        }

        let reverse = (flags & TENON_DISTANCE_MATCH_MUTUAL != 0).then(|| {
            let window = window.map(|Window { positions: [a, b], radius }| Window { positions: [b, a], radius });
            Knn { pairs: pairs.swapped(), k: 1, window, distances: None, indices: None }
        });
        let (distances, indices) =
            (optional("distances", args.distances)?.map(Rows::all), optional("indices", args.indices)?.map(Rows::all));
        Ok(Self {
            forward: Knn { pairs, k: 2, window, distances, indices }.checked()?,
            reverse,
            matches,
            ratio,
            max_distance,
        })
    }

    fn device(&self) -> Device {
        self.matches.device
    }

    fn operands(&self) -> Operands<'_> {
        self.forward.operands().writing([&self.matches])
    }
}
