//! A small valid problem for each entry point. A test compares the names here with the headers'.

mod deform;
mod distance;
mod features;
mod handles;
mod index;
mod library;
mod network;
mod runtime;
mod sparse;

use tenon_core::DType;
use tenon_core::abi::*;
use tenon_core::ffi::Growable;
use tenon_testkit::{Failure, call};

use crate::scene::Scene;

type Query = Box<dyn Fn(*const tenon_exec, *mut usize, *mut tenon_error) -> tenon_status>;
type Export = Box<dyn Fn(*const tenon_exec, *mut tenon_error) -> tenon_status>;

/// An export with its arguments, which point into a scene.
pub struct Call {
    pub query: Option<Query>,
    export: Export,
    last_buffer: Option<(usize, usize)>,
}

impl Call {
    fn plain(export: impl Fn(*const tenon_exec, *mut tenon_error) -> tenon_status + 'static) -> Self {
        Self { query: None, export: Box::new(export), last_buffer: None }
    }

    /// The settings and the workspace for the call.
    pub fn prepare(&self, scene: &Scene) -> Result<tenon_exec, Failure> {
        let (exec, bytes) = (scene.exec(), scene.keep(0));
        let (raw, target) = (scene.sized(exec), scene.or_null(bytes));
        self.query.iter().try_for_each(|query| call(|error| query(raw, target, error)))?;
        // SAFETY: the scene keeps it.
        Ok(scene.with_workspace(exec, unsafe { *bytes }))
    }

    pub fn run(&self, exec: *const tenon_exec) -> Result<(), Failure> {
        let mut outcome = call(|error| (self.export)(exec, error));
        crate::planted::after_call(&mut outcome, self.last_buffer);
        outcome
    }
}

pub struct Entry {
    pub name: &'static str,
    pub build: fn(&Scene) -> Call,
}

/// The call of an export that has a `_workspace` twin.
macro_rules! with_twin {
    ($scene:expr, $export:ident, $query:ident, $args:expr) => {{
        let args = $scene.sized($args);
        // SAFETY: the scene keeps what the arguments point at, and outlives the call.
        let query = Box::new(move |exec, bytes, error| unsafe { $query(exec, args, bytes, error) });
        // SAFETY: as above.
        let export = Box::new(move |exec, error| unsafe { $export(exec, args, error) });
        $crate::catalogue::Call { query: Some(query), export, last_buffer: $scene.last_cpu_buffer() }
    }};
}

macro_rules! entries {
    ($($export:ident, $query:ident: $args:expr;)+) => {
        [$($crate::catalogue::Entry {
            name: stringify!($export),
            build: |scene| {
                let args: fn(&Scene) -> _ = $args;
                $crate::catalogue::with_twin!(scene, $export, $query, args(scene))
            },
        }),+]
    };
}
use {entries, with_twin};

/// The first entries, whose problems are large enough for cuBLAS and for several threads.
pub const LARGE: usize = 2;

pub fn all() -> Vec<Entry> {
    let libraries = [
        deform::entries,
        sparse::entries,
        distance::entries,
        handles::entries,
        runtime::entries,
        network::entries,
        index::entries,
        features::entries,
        library::entries,
    ];
    libraries.iter().flat_map(|entries| entries()).collect()
}

/// Releases the arrays that a call has written, and passes its status on.
///
/// # Safety
/// Each place holds null or such an array.
unsafe fn release(status: tenon_status, places: &[*mut *mut tenon_array]) -> tenon_status {
    for place in places {
        // SAFETY: the caller's promise.
        unsafe { place.replace(std::ptr::null_mut()).as_mut().into_iter().for_each(|it| it.release.unwrap()(it)) };
    }
    status
}

fn epilogue(s: &Scene, dtype: DType, output: &[i64]) -> *const tenon_epilogue {
    s.sized(tenon_epilogue {
        scale: s.input(dtype, &output[1..2]),
        bias: s.input(dtype, &output[1..2]),
        residual: s.input(dtype, output),
        negative_slope: s.real(0.1),
        activation: s.code(TENON_ACTIVATION_LEAKY_RELU),
        reserved: s.code(0),
        ..Growable::new()
    })
}
