//! Finding output sites, building a kernel map, and the map's descriptor.

use tenon_core::Problem;
use tenon_core::ffi::{read_struct, write_result};
use tenon_core::memory::Operands;
use tenon_core::{DType, Device, Exec, Result, Tensor, require, supported};
use tenon_cuda::params::TILE_ROWS;

use super::{Geometry, Groups, Sites};
use crate::ffi::*;
use crate::geometry::AXES;
use crate::report::Report;

/// With few rows, a convolution's tiles all run at once and take as long as the fullest.
fn gains_from_sorting(device: Device, rows: usize, taps: usize) -> bool {
    device != Device::Cpu && rows >= 24_000 && taps > 1
}

/// The words in front of the table. The first is the count.
const HEADER_WORDS: usize = 32;

type State = [u64; 30];

/// A kernel map. Its words are the header, the table [output row][tap], and if sorted the order of the rows and the tiles' lists.
/// Where sites repeat, it is among the distinct ones, and the words of each side's [`Groups`] follow.
#[derive(Clone, Copy, Debug)]
pub struct Map {
    pub memory: Tensor,
    pub input_rows: usize,
    pub output_rows: usize,
    pub expected_rows: usize,
    pub dimensions: usize,
    pub kernel: [usize; AXES],
    pub sorted: bool,
    /// Whether the reverse of each entry is at the mirrored tap, as in a submanifold map.
    pub symmetric: bool,
    /// The caller's rows of the input and of the output, where some of them share a site.
    pub repeating: [Option<usize>; 2],
}

impl Map {
    pub const TABLE_START: usize = HEADER_WORDS;

    pub fn taps(&self) -> usize {
        self.kernel.iter().product()
    }

    pub fn order_start(&self) -> usize {
        Self::TABLE_START + self.output_rows * self.taps()
    }

    /// The words of the tiles' taps and of their rows; see `kernels/sparse/tile_lists.cuh`.
    pub fn list_words(&self) -> [usize; 2] {
        [1 + self.taps(), self.taps() * TILE_ROWS as usize]
            .map(|each| self.output_rows.div_ceil(TILE_ROWS as usize) * each)
    }

    /// Where those start. The rows are read in whole cache lines.
    pub fn list_starts(&self) -> [usize; 2] {
        let taps = self.order_start() + self.output_rows;
        [taps, (taps + self.list_words()[0]).next_multiple_of(32)]
    }

    /// Where the input's groups start, where the output's do, and where the map ends.
    pub fn group_starts(&self) -> [usize; 3] {
        let own = if self.sorted { self.list_starts()[1] + self.list_words()[1] } else { self.order_start() };
        let words = |side: usize, sites| self.repeating[side].map_or(0, |rows| Groups::words(rows, sites));
        let between = own + words(0, self.input_rows);
        [own, between, between + words(1, self.output_rows)]
    }

    pub fn bytes(&self) -> usize {
        4 * self.group_starts()[2]
    }

    /// Of the input and the output, as the caller's tensors have them.
    pub fn rows(&self) -> [usize; 2] {
        [self.repeating[0].unwrap_or(self.input_rows), self.repeating[1].unwrap_or(self.output_rows)]
    }

    pub fn groups(&self) -> [Option<Groups>; 2] {
        let (starts, sites) = (self.group_starts(), [self.input_rows, self.output_rows]);
        [0, 1].map(|side| {
            self.repeating[side].map(|rows| Groups { words: self.memory.skip(starts[side]), rows, sites: sites[side] })
        })
    }

    /// One through which each output row reads one input row.
    pub fn of_one_tap(memory: Tensor, [input_rows, output_rows]: [usize; 2], dimensions: usize) -> Self {
        Self {
            memory,
            input_rows,
            output_rows,
            expected_rows: output_rows,
            dimensions,
            kernel: [1; AXES],
            sorted: false,
            symmetric: false,
            repeating: [None; 2],
        }
    }

    /// The map from the outputs back to the inputs, still without memory.
    pub fn reversed(&self) -> Self {
        Self {
            input_rows: self.output_rows,
            output_rows: self.input_rows,
            expected_rows: self.input_rows,
            sorted: false,
            ..*self
        }
    }

    /// The descriptor's private part. Its last word is a checksum, so that garbage is refused.
    pub fn state(&self) -> State {
        let device = if let Device::Cuda(ordinal) = self.memory.device { ordinal as usize + 1 } else { 0 };
        let fields = [
            device,
            self.input_rows,
            self.output_rows,
            self.expected_rows,
            self.dimensions,
            self.sorted.into(),
            self.symmetric.into(),
            self.repeating[0].unwrap_or(0),
            self.repeating[1].unwrap_or(0),
        ];
        let mut state = State::default();
        state.iter_mut().zip(fields.iter().chain(&self.kernel)).for_each(|(word, &field)| *word = field as u64);
        state[29] = checksum(&state);
        state
    }

    /// # Safety
    /// `raw` is null or readable, and its `data` is as [`Tensor::read`] requires.
    pub unsafe fn read(raw: *const tenon_sparse_map) -> Result<Self> {
        require!(!raw.is_null(), "map is null");
        // SAFETY: the caller's promise.
        let raw = unsafe { raw.read_unaligned() };
        require!(
            raw.state[29] == checksum(&raw.state),
            "map was not made by tenon_sparse_map_build of this Tenon, or has been changed"
        );
        let [device, input_rows, output_rows, expected_rows, dimensions, sorted, symmetric, rest @ ..] =
            raw.state.map(|word| word as usize);
        let [repeating_inputs, repeating_outputs, a, b, c, d, ..] = rest;
        let device = if device == 0 { Device::Cpu } else { Device::Cuda(device as i32 - 1) };
        let memory = Self::no_memory(device)?;
        let map = Self {
            memory,
            input_rows,
            output_rows,
            expected_rows,
            dimensions,
            kernel: [a, b, c, d],
            sorted: sorted != 0,
            symmetric: symmetric != 0,
            repeating: [repeating_inputs, repeating_outputs].map(|rows| (rows > 0).then_some(rows)),
        };
        // SAFETY: the caller's promise.
        unsafe { map.over(raw.data as usize, raw.bytes) }
    }

    fn no_memory(device: Device) -> Result<Tensor> {
        // SAFETY: it has no elements.
        unsafe { Tensor::words("map", 0, 0, device) }
    }

    unsafe fn over(self, address: usize, bytes: usize) -> Result<Self> {
        require!(bytes >= self.bytes(), "map.bytes is {bytes}; this map needs {}", self.bytes());
        // SAFETY: the caller promises `bytes` bytes at `address`.
        Ok(Self { memory: unsafe { Tensor::words("map", address, self.bytes() / 4, self.memory.device) }?, ..self })
    }
}

fn checksum(state: &State) -> u64 {
    let version = env!("CARGO_PKG_VERSION").bytes().map(u64::from);
    version
        .chain(state[..29].iter().copied())
        .fold(1, |sum, word| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
}

pub struct FindSites {
    pub input: Sites,
    pub output: Sites,
    pub geometry: Geometry,
    pub(crate) report: Report,
}

impl Problem for FindSites {
    type Args = tenon_sparse_find_sites_args;
    const NAME: &str = "sparse_find_sites";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let args = read_struct("args", args)?;
            let (input, output) = (Sites::read(Sites::INPUT, args.input)?, Sites::read(Sites::OUTPUT, args.output)?);
            let geometry = Geometry::read(args.window, &input.grid)?;
            require!(
                geometry.makes_sites(),
                "window.kind is {}; only regular and transposed layers make sites",
                geometry.kind
            );
            output.expect_count("output")?;
            output.expect_beside(&input)?;
            Ok(Self {
                input,
                output,
                geometry,
                report: Report::new(Tensor::read_optional("report", args.report)?, &input.coordinates)?,
            })
        }
    }

    fn device(&self) -> Device {
        self.input.coordinates.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().reading(self.input.tensors()).writing(self.output.tensors()).writing(&self.report.0)
    }
}

impl FindSites {
    /// The most distinct sites that the inputs can reach.
    pub fn most_sites(&self) -> usize {
        self.input.capacity() * self.geometry.window.candidates()
    }
}

pub struct MapBuild {
    pub input: Sites,
    /// None in a symmetric map.
    pub output: Option<Sites>,
    pub geometry: Geometry,
    pub map: Map,
    /// Whether the output sites go unchecked: they are known to be sound, or the window is transposed and lets them repeat.
    pub(crate) trusts_output: bool,
    pub(crate) report: Report,
    descriptor: *mut tenon_sparse_map,
}

impl Problem for MapBuild {
    type Args = tenon_sparse_map_args;
    const NAME: &str = "sparse_map_build";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (args, input, geometry, output, report) = unsafe {
            let args = read_struct("args", args)?;
            let input = Sites::read(Sites::INPUT, args.input)?;
            let geometry = Geometry::read(args.window, &input.grid)?;
            let output = (geometry.kind != TENON_SPARSE_SUBMANIFOLD)
                .then(|| Sites::read(Sites::OUTPUT, args.output))
                .transpose()?;
            (args, input, geometry, output, Tensor::read_optional("report", args.report)?)
        };
        require!(
            output.is_some() || args.output.is_null(),
            "output must be null for a submanifold window, whose output is its input"
        );
        supported!(
            args.flags & !TENON_SPARSE_MAP_SINGLE_USE == 0,
            "args.flags is {:#x}, which has unknown bits",
            args.flags
        );
        let output = output.or((!geometry.is_symmetric()).then_some(input));
        let (rows, device) = (output.as_ref().unwrap_or(&input), input.coordinates.device);
        rows.expect_beside(&input)?;
        let reused = args.flags & TENON_SPARSE_MAP_SINGLE_USE == 0;
        let map = Map {
            memory: Map::no_memory(device)?,
            input_rows: input.capacity(),
            output_rows: rows.capacity(),
            expected_rows: rows.expected,
            dimensions: input.grid.dimensions as usize,
            kernel: geometry.window.sizes(),
            sorted: reused && gains_from_sorting(device, rows.expected, geometry.window.taps()),
            symmetric: output.is_none(),
            repeating: [None; 2],
        };
        Ok(Self {
            input,
            output,
            geometry,
            map,
            trusts_output: false,
            report: Report::new(report, &input.coordinates)?,
            descriptor: args.map,
        })
    }

    fn device(&self) -> Device {
        self.input.coordinates.device
    }

    fn operands(&self) -> Operands<'_> {
        let lists = self.input.tensors().chain(self.output.iter().flat_map(Sites::tensors));
        Operands::default().reading(lists).writing([&self.map.memory]).writing(&self.report.0)
    }
}

impl MapBuild {
    /// Builds the map in the caller's bytes, which the size queries do without, and writes its descriptor.
    ///
    /// # Safety
    /// As for [`Problem::check`].
    pub unsafe fn build(mut self, exec: &Exec) -> Result<()> {
        let raw = self.descriptor;
        require!(!raw.is_null(), "map is null");
        // SAFETY: the caller's promise. The state may be uninitialised, and is not read.
        unsafe {
            let (data, bytes) = ((&raw const (*raw).data).read_unaligned(), (&raw const (*raw).bytes).read_unaligned());
            self.map = self.map.over(data as usize, bytes)?;
            let state = self.map.state();
            tenon_runtime::plan::run(self, exec)?;
            write_result("map", &raw mut (*raw).state, state)
        }
    }

    /// The most sites in either list.
    pub fn most_sites(&self) -> usize {
        self.map.input_rows.max(self.map.output_rows)
    }
}

pub struct Neighbors {
    pub map: Map,
    pub table: Tensor,
}

impl Problem for Neighbors {
    type Args = tenon_sparse_neighbors_args;
    const NAME: &str = "sparse_neighbors";

    unsafe fn check(args: *const Self::Args) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (map, table) = unsafe {
            let args = read_struct("args", args)?;
            (Map::read(args.map)?, Tensor::read("neighbors", args.neighbors)?)
        };
        supported!(map.repeating == [None; 2], "the map's sites repeat, so a tap has several inputs");
        table.expect_beside(&[map.output_rows, map.taps()], DType::I32, &map.memory).map(|()| Self { map, table })
    }

    fn device(&self) -> Device {
        self.table.device
    }

    fn operands(&self) -> Operands<'_> {
        Operands::default().reading([&self.map.memory]).writing([&self.table])
    }
}
