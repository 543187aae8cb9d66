//! The launch of `kernels/dense/attention.cu`.

use tenon_core::{DType, Result};
use tenon_cuda::{Launch, Limits};

use super::{Pass, Rows, kernels};
use crate::params::{ATTENTION_SLOTS, AttentionParams};

/// The widths of a head that there are kernels for.
pub const HEAD_WIDTHS: [usize; 2] = [32, 64];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionBlock {
    queries: usize,
    threads: usize,
}

impl AttentionBlock {
    /// Those that have kernels, with the fastest last.
    pub fn all(dtype: DType, head_width: usize, limits: &Limits) -> impl DoubleEndedIterator<Item = Self> + use<> {
        let count = match (dtype, head_width) {
            _ if limits.image_arch < 80 => 1,
            (DType::F16, 64) if limits.is_hopper() => 5,
            (DType::F16, _) => 3,
            _ => 2,
        };
        let shapes = [(64, 128), (64, 256), (128, 256), (64, 512), (128, 512)];
        shapes.into_iter().take(count).map(|(queries, threads)| Self { queries, threads })
    }

    /// Every block reads all the keys, so it takes the most queries that still leave the multiprocessors work.
    fn choose(queries: &Rows, head_width: usize, limits: &Limits) -> Self {
        let items = queries.count() * queries.channels / head_width;
        let fits = |block: &Self| block.queries == 64 || 2 * items > limits.multiprocessors * block.queries;
        Self::all(queries.dtype(), head_width, limits).rfind(fits).expect("the first always fits")
    }

    /// As `kBatchKeys` has it.
    fn batch_keys(self, dtype: DType) -> usize {
        if self.threads == 512 { 128 * 128 / self.queries } else { self.threads / dtype.size() }
    }
}

impl Pass<'_> {
    /// Takes the queries, keys, values and output, which are counted alike and have their heads side by side. With
    /// `crosses`, each of two segments attends to the other.
    pub fn attend(self, operands: [&Rows; 4], head_width: usize, crosses: bool) -> Result<()> {
        let block = AttentionBlock::choose(operands[0], head_width, &self.gpu.limits());
        self.attend_with(block, operands, head_width, crosses)
    }

    pub fn attend_with(
        self,
        block: AttentionBlock,
        operands: [&Rows; 4],
        head_width: usize,
        crosses: bool,
    ) -> Result<()> {
        let ([queries, keys, values, output], first) = (operands.map(Rows::params), operands[0]);
        let launch = Launch {
            blocks: [first.sizes[1] / block.queries, first.channels / head_width, first.sizes[0]],
            threads: block.threads as u32,
            shared_bytes: ATTENTION_SLOTS as usize
                * 2
                * block.batch_keys(first.dtype())
                * head_width
                * first.dtype().size(),
            clustered: false,
        };
        let variant = format!("{}_{head_width}_{}_{}", first.dtype().tag(), block.queries, block.threads);
        self.gpu.launch(
            &kernels::ATTENTION.of(variant),
            launch,
            &AttentionParams { queries, keys, values, output, crosses },
        )
    }
}
