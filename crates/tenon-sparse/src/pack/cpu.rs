use tenon_core::cpu::product::panel_width;
use tenon_core::cpu::{Floats, Real, Threads};
use tenon_core::workspace::Slices;
use tenon_core::{Exec, Result};

use crate::check::Conv;
use crate::plan::CpuPlan;

/// The kept weights, or else those packed now.
pub fn weights<'a, R: Real>(conv: &Conv, exec: &Exec, plan: &CpuPlan, slices: &mut Slices<'a>) -> Result<&'a [R]> {
    slices.weights(plan.weights, |packed| {
        pack(conv, &plan.rows.threads.for_work(32 * packed.len()), panel_width::<R>(exec.isa), packed)
    })
}

/// To [tap][group][panel][channel][column]; for a channelwise layer, to [tap][channel].
fn pack<R: Real>(conv: &Conv, threads: &Threads, panel: usize, packed: &mut [R]) -> Result<()> {
    let (view, values) = (&conv.weights, Floats::new(&conv.weights.tensor));
    let panels = view.group_outputs.div_ceil(panel);
    threads.for_each(packed.chunks_exact_mut(packed.len() / view.taps()).enumerate(), |(tap, packed)| {
        if view.is_channelwise() {
            return values.read(view.offset(0, 0, tap), view.group_stride, packed);
        }
        for (index, packed) in packed.chunks_exact_mut(view.group_channels * panel).enumerate() {
            let (group, first) = (index / panels, index % panels * panel);
            values.read_panel(
                view.offset(group, first, tap),
                [view.channel_stride, view.output_stride],
                view.group_outputs - first,
                panel,
                packed,
            );
        }
    })
}
