//! How a convolution is cut into tasks on the CPU.

use tenon_core::{Exec, Layout, Region, Result};

use crate::check::Conv;
use crate::cpu::rows::RowPlan;

#[derive(Debug)]
pub struct CpuPlan {
    pub rows: RowPlan,
    pub weights: Region,
}

impl CpuPlan {
    pub fn new(conv: &Conv, exec: &Exec, layout: &mut Layout) -> Result<Self> {
        let (size, outputs) = (conv.dtype().sum_type().size(), conv.gather.output_channels());
        let panel = exec.isa.panel_for(conv.dtype());
        let padded = conv.weights.group_outputs.next_multiple_of(panel);
        let (sum_pitch, columns) =
            if conv.weights.is_channelwise() { (outputs, outputs) } else { (padded, conv.weights.groups * padded) };
        let rows = RowPlan::new(&conv.gather, exec, conv.weights.group_channels * outputs / 4, sum_pitch, layout)?;
        let values = [conv.gather.map.taps(), columns, conv.weights.group_channels, size];
        Ok(Self { rows, weights: layout.keep(&values, [size, panel, conv.weights.groups, 0, 0, 0])? })
    }
}
