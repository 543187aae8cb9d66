//! The spatial index. Each entry makes one, uses it once, and destroys it.

use std::ptr::{null, null_mut};

use tenon_core::DType;
use tenon_core::abi::*;
use tenon_core::ffi::Growable;
use tenon_distance::ffi::*;

use super::{Call, Entry, release};
use crate::scene::Scene;

/// What the calls' tensors agree in, and the places for their results.
struct Stage<'a> {
    s: &'a Scene,
    dtype: DType,
    clouds: i64,
    dimensions: i64,
    places: [*mut *mut tenon_array; 3],
}

impl Stage<'_> {
    fn rows(&self, count: i64) -> *const tenon_tensor {
        self.s.input(self.dtype, &[self.clouds, self.s.size(count), self.dimensions])
    }

    fn counts(&self) -> *const tenon_tensor {
        self.s.tensor(DType::I32, &[self.clouds], &|at| 40.0 - 37.0 * at as f64)
    }

    fn place(&self, which: usize) -> *mut *mut tenon_array {
        self.s.or_null(self.places[which])
    }
}

type Export<Args> = unsafe extern "C" fn(*const tenon_exec, *const Args, *mut tenon_error) -> tenon_status;

fn life<Args: Growable + 'static>(
    s: &Scene,
    export: Export<Args>,
    args: fn(&Stage) -> Args,
    slot: fn(&mut Args) -> &mut *const tenon_distance_index,
) -> Call {
    let (places, index) = ([(); 3].map(|()| s.keep(null_mut())), s.keep(null_mut()));
    let stage = Stage { s, dtype: s.float_type(), clouds: s.size(2), dimensions: s.size(3), places };
    let create = s.sized(tenon_distance_index_create_args {
        points: stage.rows(300),
        count: stage.counts(),
        index: s.or_null(index),
        ..Growable::new()
    });
    let (args, lacking) = (args(&stage), s.choice(false, &[true]));
    // SAFETY: the scene keeps the arguments, and every other pointer is null or to a local.
    Call::plain(move |exec, error| unsafe {
        let (mut status, mut args) = (tenon_distance_index_create(exec, create, error), args);
        *slot(&mut args) = if lacking { null() } else { *index };
        if status == TENON_OK {
            status = export(exec, &args, error);
        }
        tenon_distance_index_destroy(index.replace(null_mut()));
        release(status, &places)
    })
}

fn size(s: &Scene) -> Call {
    let args = |t: &Stage| tenon_distance_index_size_args { size: t.s.or_null(t.s.keep(0)), ..Growable::new() };
    life(s, tenon_distance_index_size, args, |args| &mut args.index)
}

macro_rules! entry {
    ($export:ident, |$t:ident| $args:ident { $($field:ident: $value:expr),+ $(,)? }) => {
        Entry {
            name: stringify!($export),
            build: |s| life(s, $export, |$t| $args { $($field: $value,)+ ..Growable::new() }, |args| &mut args.index),
        }
    };
}

pub fn entries() -> Vec<Entry> {
    vec![
        Entry { name: "tenon_distance_index_create", build: size },
        Entry { name: "tenon_distance_index_size", build: size },
        entry!(tenon_distance_index_add, |t| tenon_distance_index_add_args { points: t.rows(30), count: t.counts() }),
        entry!(tenon_distance_index_remove, |t| tenon_distance_index_remove_args {
            lower: [t.s.real(-0.5); 3],
            upper: [t.s.real(0.9); 3],
            cloud: t.s.int(1),
            flags: t.s.code(2) as u64,
            removed: t.s.or_null(t.s.keep(0)),
        }),
        entry!(tenon_distance_index_knn, |t| tenon_distance_index_knn_args {
            queries: t.rows(5),
            count: t.counts(),
            k: t.s.int(3),
            radius: t.s.real(0.7),
            flags: t.s.code(4) as u64,
            distances: t.place(0),
            indices: t.place(1),
        }),
        entry!(tenon_distance_index_within, |t| tenon_distance_index_within_args {
            queries: t.rows(5),
            count: t.counts(),
            radius: t.s.real(0.7),
            offsets: t.place(0),
            distances: t.place(1),
            indices: t.place(2),
        }),
        entry!(tenon_distance_index_points, |t| tenon_distance_index_points_args {
            indices: t.s.tensor(DType::I64, &[t.clouds, 4], &|at| at as f64),
            points: t.place(0),
        }),
    ]
}
