//! A case's tensors on a device, with the C arguments that name them.

use tenon_core::ffi::Growable;
use tenon_core::{Device, Layout, Problem};
use tenon_deform::check::Conv;
use tenon_deform::ffi::*;
use tenon_deform::plan::{Route, Work};
use tenon_testkit::deform::{Case, Values};
use tenon_testkit::{Arrangement, Array, Failure, Placed, PlacedEpilogue, Precision, Runner};

pub struct Fixture {
    pub args: tenon_deform_conv2d_args,
    pub runner: Runner,
    pub input: Placed,
    pub weight: Placed,
    pub offset: Placed,
    pub mask: Option<Placed>,
    pub output: Placed,
    pub epilogue: PlacedEpilogue,
}

impl Fixture {
    /// `arrangements` are those of the inputs and of the output.
    pub fn new(
        case: &Case,
        values: &Values,
        precision: Precision,
        device: Device,
        arrangements: [Arrangement; 2],
    ) -> Self {
        let (dtype, place) = (precision.dtype(), |array, dtype| Placed::new(array, dtype, device, arrangements[0]));
        let [offset_dtype, mask_dtype] = case.shift_dtypes(dtype);
        let (input, weight, offset) =
            (place(&values.input, dtype), place(&values.weight, dtype), place(&values.offset, offset_dtype));
        let mask = values.mask.as_ref().map(|mask| place(mask, mask_dtype));
        let output = Placed::poisoned(&case.output_shape(), dtype, device, arrangements[1]);
        let (epilogue, wide) =
            (values.epilogue.place(device, arrangements[0]), |pair: [usize; 2]| pair.map(|value| value as i64));
        let args = tenon_deform_conv2d_args {
            input: input.pointer(),
            weight: weight.pointer(),
            offset: offset.pointer(),
            mask: Placed::optional(&mask),
            output: output.pointer(),
            epilogue: &*epilogue.raw,
            stride: wide(case.stride),
            pad_begin: wide(case.pad_begin),
            pad_end: wide(case.pad_end),
            dilation: wide(case.dilation),
            groups: case.groups as i64,
            offset_groups: case.offset_groups as i64,
            ..Growable::new()
        };
        Self { args, runner: Runner::new(device, precision.flags()), input, weight, offset, mask, output, epilogue }
    }

    pub fn conv(&self) -> Conv {
        // SAFETY: the arguments name this fixture's own tensors.
        unsafe { Conv::check(&self.args) }.unwrap()
    }

    /// Through the C ABI.
    pub fn run(&mut self) -> Result<Array, Failure> {
        self.runner.run(tenon_deform_conv2d_forward_workspace, tenon_deform_conv2d_forward, &self.args)?;
        Ok(self.output.read())
    }

    /// What plans one GPU route.
    pub fn plan_of<'a>(
        &self,
        conv: &'a Conv,
        route: Route,
    ) -> impl FnOnce(&mut Layout) -> tenon_core::Result<Work> + use<'a> {
        let allow_tf32 = self.runner.exec().allow_tf32;
        move |layout| Work::new(&conv.shape, conv.input.dtype, allow_tf32, route, layout)
    }

    /// Runs it once, and returns what queues it again.
    pub fn run_route<'a>(&'a mut self, conv: &'a Conv, route: Route) -> impl Fn() + 'a {
        self.runner.run_plan(conv, self.plan_of(conv, route))
    }
}
