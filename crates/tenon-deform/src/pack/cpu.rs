use tenon_core::cpu::product::panel_width;
use tenon_core::cpu::{Floats, Real};
use tenon_core::workspace::Slices;
use tenon_core::{Exec, Result};

use crate::check::Conv;
use crate::cpu::tile;
use crate::plan::CpuWork;

/// The kept weights, or else those packed now.
pub fn weights<'a, R: Real>(conv: &Conv, exec: &Exec, work: &CpuWork, slices: &mut Slices<'a>) -> Result<&'a [R]> {
    slices.weights(work.weights, |packed| pack(conv, work, panel_width::<R>(exec.isa), packed))
}

/// To [group][panel][stretch][tap][channel][column]; for a channelwise layer, to [tap][channel].
fn pack<R: Real>(conv: &Conv, work: &CpuWork, panel: usize, packed: &mut [R]) -> Result<()> {
    let (shape, weight, view) = (&conv.shape, Floats::new(&conv.weight), conv.weights());
    if tile::is_channelwise(shape) {
        for (tap, row) in packed.chunks_exact_mut(shape.channels).enumerate() {
            weight.read(view.offset(0, 0, tap), view.group_stride, row);
        }
        return Ok(());
    }
    let (channels, outputs) = (shape.group_channels(), shape.group_output_channels());
    work.threads.for_each(packed.chunks_exact_mut(shape.taps() * channels * panel).enumerate(), |(index, packed)| {
        let (group, first) = (index / outputs.div_ceil(panel), index % outputs.div_ceil(panel) * panel);
        for stretch in tile::stretches(shape, group * channels..(group + 1) * channels) {
            let channel = stretch.start - group * channels;
            let taps = packed[channel * shape.taps() * panel..].chunks_exact_mut(stretch.len() * panel);
            for (tap, rows) in taps.take(shape.taps()).enumerate() {
                let at = view.offset(group, first, tap) + channel as isize * view.channel_stride;
                weight.read_panel(at, [view.channel_stride, view.output_stride], outputs - first, panel, rows);
            }
        }
    })
}
