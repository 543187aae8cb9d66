//! Sites, maps and layers on a device, with the C arguments that name them.

use tenon_core::abi::tenon_epilogue;
use tenon_core::ffi::Growable;
use tenon_core::{DType, Device};
use tenon_sparse::ffi::*;
use tenon_testkit::Arrangement::{self, Contiguous};
use tenon_testkit::sparse::{Case, Site};
use tenon_testkit::{Array, Buffer, Failure, Placed, Runner, call};

pub struct Sites {
    pub raw: Box<tenon_sparse_sites>,
    pub coordinates: Placed,
    pub count: Placed,
}

impl Sites {
    pub fn capacity(&self) -> usize {
        self.coordinates.shape[0] as usize
    }

    /// The sites up to the count, once the rows past it have been found zero.
    pub fn read(&self) -> Vec<Site> {
        let (all, count) = (self.coordinates.read(), self.count.read().values[0] as usize);
        let (sites, rest) = all.values.split_at(count * all.shape[1]);
        assert!(rest.iter().all(|&value| value == 0.0), "coordinates past the count are not zero");
        sites.chunks(all.shape[1]).map(|site| site.iter().map(|&value| value as i64).collect()).collect()
    }
}

pub struct Map {
    pub raw: Box<tenon_sparse_map>,
    pub memory: Buffer,
}

/// `array` with more rows, of `filler`.
pub fn padded(array: &Array, rows: usize, filler: f64) -> Array {
    Array::from_fn(&[&[rows], &array.shape[1..]].concat(), |i| array.values.get(i).copied().unwrap_or(filler))
}

pub fn window(case: &Case) -> tenon_sparse_window {
    let Case { stride, padding, dilation, output_padding, .. } = *case;
    let kernel = std::array::from_fn(|axis| case.kernel.get(axis).copied().unwrap_or(0));
    tenon_sparse_window { kernel, stride, padding, dilation, output_padding, kind: case.kind as i32, ..Growable::new() }
}

/// One device's calls, and their report.
pub struct Bench {
    pub runner: Runner,
    pub report: Placed,
    pub arrangement: Arrangement,
}

impl Bench {
    pub fn new(device: Device, arrangement: Arrangement) -> Self {
        let report = Placed::poisoned(&[TENON_SPARSE_REPORT_SIZE], DType::I64, device, Contiguous);
        let bench = Self { runner: Runner::new(device, 0), report, arrangement };
        bench.clear();
        bench
    }

    pub fn clear(&self) {
        // SAFETY: the bench's own report.
        call(|error| unsafe { tenon_sparse_report_clear(&self.runner.raw, self.report.pointer(), error) }).unwrap();
    }

    pub fn check(&self) -> Result<(), Failure> {
        // SAFETY: the bench's own report.
        call(|error| unsafe { tenon_sparse_report_check(&self.runner.raw, self.report.pointer(), error) })
    }

    pub fn place(&self, array: &Array, dtype: DType) -> Placed {
        Placed::new(array, dtype, self.runner.device, self.arrangement)
    }

    pub fn poisoned(&self, shape: &[usize], dtype: DType) -> Placed {
        Placed::poisoned(shape, dtype, self.runner.device, self.arrangement)
    }

    /// Room for sites, all poison. A shape of zeros is unbounded.
    pub fn room(&self, capacity: usize, batch_size: i64, shape: &[i64]) -> Sites {
        let (coordinates, count) =
            (self.poisoned(&[capacity, 1 + shape.len()], DType::I32), self.poisoned(&[1], DType::I32));
        let spatial_shape = std::array::from_fn(|axis| shape.get(axis).copied().unwrap_or(0));
        let raw = tenon_sparse_sites {
            coordinates: coordinates.pointer(),
            count: count.pointer(),
            batch_size,
            spatial_shape,
            ..Growable::new()
        };
        Sites { raw: Box::new(raw), coordinates, count }
    }

    /// With `spare` further rows that would be a fault if they were read; without any, the count is left out.
    pub fn sites(&self, list: &[Site], spare: usize, batch_size: i64, shape: &[i64]) -> Sites {
        let mut sites = self.room(list.len() + spare, batch_size, shape);
        let array = Array {
            shape: vec![list.len(), 1 + shape.len()],
            values: list.iter().flatten().map(|&value| value as f64).collect(),
        };
        sites.coordinates.write(&padded(&array, sites.capacity(), -1.0));
        sites.count.write(&Array::full(&[1], list.len() as f64));
        if spare == 0 {
            sites.raw.count = std::ptr::null();
        }
        sites
    }

    /// The output's shape and the most sites it can have.
    pub fn output_shape(input: &Sites, window: &tenon_sparse_window) -> Result<(Vec<i64>, usize), Failure> {
        let (mut shape, mut most) = ([-1; 4], -1);
        // SAFETY: the pointers are to locals and to the caller's sites.
        call(|error| unsafe { tenon_sparse_output_shape(&*input.raw, window, shape.as_mut_ptr(), &mut most, error) })?;
        Ok((shape[..input.coordinates.shape[1] as usize - 1].into(), most as usize))
    }

    /// A fault is left in the report.
    pub fn find_sites(
        &mut self,
        input: &Sites,
        window: &tenon_sparse_window,
        capacity: Option<usize>,
    ) -> Result<Sites, Failure> {
        let (shape, most) = Self::output_shape(input, window)?;
        let output = self.room(capacity.unwrap_or(most), input.raw.batch_size, &shape);
        let args = tenon_sparse_find_sites_args {
            input: &*input.raw,
            window,
            output: &*output.raw,
            report: self.report.pointer(),
            ..Growable::new()
        };
        self.runner.run(tenon_sparse_find_sites_workspace, tenon_sparse_find_sites, &args).map(|()| output)
    }

    /// A fault is left in the report.
    pub fn map(&mut self, input: &Sites, window: &tenon_sparse_window, output: Option<&Sites>) -> Result<Map, Failure> {
        let (output, report) = (output.map_or(std::ptr::null(), |sites| &*sites.raw), self.report.pointer());
        let (mut args, mut bytes) =
            (tenon_sparse_map_args { input: &*input.raw, window, output, report, ..Growable::new() }, 0);
        // SAFETY: the pointers are to locals and to the caller's sites.
        call(|error| unsafe { tenon_sparse_map_bytes(&args, &mut bytes, error) })?;
        // A map needs no more alignment than its words.
        let shift = if self.arrangement == Arrangement::Contiguous { 0 } else { 4 };
        let memory = Buffer::new(self.runner.device, shift + bytes);
        let mut raw = Box::new(tenon_sparse_map { data: (memory.address() + shift) as _, bytes, state: [0; 30] });
        args.map = &mut *raw;
        self.runner.run(tenon_sparse_map_build_workspace, tenon_sparse_map_build, &args)?;
        memory.assert_guards();
        Ok(Map { raw, memory })
    }

    pub fn convolve(&mut self, args: &tenon_sparse_conv_args) -> Result<(), Failure> {
        self.runner.run(tenon_sparse_conv_forward_workspace, tenon_sparse_conv_forward, args)
    }
}

pub fn conv_args(
    map: &Map,
    [features, weight, output]: [&Placed; 3],
    epilogue: *const tenon_epilogue,
    groups: usize,
) -> tenon_sparse_conv_args {
    let (features, weight, output) = (features.pointer(), weight.pointer(), output.pointer());
    tenon_sparse_conv_args {
        map: &*map.raw,
        features,
        weight,
        output,
        epilogue,
        groups: groups as i64,
        ..Growable::new()
    }
}
