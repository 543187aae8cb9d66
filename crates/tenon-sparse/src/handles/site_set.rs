//! A list of sites that Tenon owns, and the kernel maps that lead to it.
//!
//! Nothing can prove that a caller's tensor is unchanged, so a set has a copy. What it keeps is reused only where it is
//! known to be built by then, and is otherwise built again: streams never wait for each other, and a graph holds all
//! that its replays need.

use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use tenon_core::ffi::Growable;
use tenon_core::{DType, Device, Exec, Problem, Result, require};
use tenon_runtime::plan::run;
use tenon_runtime::{Array, Place, Queue};

use super::frame::Room;
use super::watch::Watch;
use super::{Frame, lock};
use crate::check::{FindSites, Geometry, MapBuild, Sites};
use crate::ffi::*;
use crate::geometry::AXES;

/// The owning twin of `tenon_sparse_sites`.
#[derive(Clone)]
pub struct List {
    pub coordinates: Array,
    pub count: Option<Array>,
    pub batch_size: i64,
    pub spatial_shape: [i64; AXES],
    pub expected: usize,
}

impl List {
    /// For a call that writes the sites, with the watch's one count.
    pub(super) fn with_room(
        queue: &Queue,
        room: &Room,
        watch: &Watch,
        grid: (usize, i64, [i64; AXES]),
    ) -> Result<Self> {
        let (dimensions, batch_size, spatial_shape) = grid;
        let coordinates = queue.empty(DType::I32, &[room.capacity, 1 + dimensions])?;
        Ok(Self { coordinates, count: Some(watch.counts.clone()), batch_size, spatial_shape, expected: room.expected })
    }

    /// After that call: in a frame that waits, cuts the list down to its count.
    pub(super) fn settled(self, frame: &Frame, queue: &Queue, room: &Room, watch: &Watch) -> Result<Self> {
        let Some(counts) = watch.finish(queue)? else { return Ok(self) };
        frame.saw(room, counts[0]);
        Ok(Self { coordinates: queue.first_rows(&self.coordinates, counts[0])?, count: None, ..self })
    }

    pub fn rows(&self) -> usize {
        self.coordinates.tensor().shape()[0]
    }

    /// Valid while the list lives.
    pub fn raw(&self) -> tenon_sparse_sites {
        tenon_sparse_sites {
            coordinates: self.coordinates.raw(),
            count: Array::raw_or_null(&self.count),
            batch_size: self.batch_size,
            spatial_shape: self.spatial_shape,
            expected_count: self.expected as i64,
            ..Growable::new()
        }
    }

    fn checked(&self) -> Result<Sites> {
        // SAFETY: the arrays are alive.
        unsafe { Sites::read(Sites::INPUT, &self.raw()) }
    }
}

#[derive(Clone)]
pub struct KernelMap {
    pub memory: Array,
    pub state: [u64; 30],
    /// Of the input and of the output.
    pub rows: [usize; 2],
}

/// The entries of a window that count.
type WindowKey = (i32, [[i64; AXES]; 5]);

fn key_of(window: &tenon_sparse_window, dimensions: usize) -> WindowKey {
    let mut parts = [window.kernel, window.dilation, window.stride, window.padding, window.output_padding];
    let used = if window.kind == TENON_SPARSE_SUBMANIFOLD { 2 } else { parts.len() };
    for (index, part) in parts.iter_mut().enumerate() {
        part[if index < used { dimensions } else { 0 }..].fill(0);
    }
    (window.kind, parts)
}

/// Something that was made through a window. It keeps no other set alive, so memory goes with a set's last tensor.
struct Kept<T> {
    window: WindowKey,
    other: Weak<SiteSet>,
    place: Place,
    value: T,
}

pub struct SiteSet {
    frame: Arc<Frame>,
    pub list: List,
    /// The sites that these come from, and the windows on the way. Sets that agree in both are the same sites.
    lineage: (u64, Vec<WindowKey>),
    /// Whether the sites are known to be distinct and inside their grid.
    sound: AtomicBool,
    /// The sets that regular and transposed layers have made from this one.
    made: Mutex<Vec<Kept<()>>>,
    /// The maps to this set.
    arrivals: Mutex<Vec<Kept<KernelMap>>>,
}

impl SiteSet {
    pub(super) fn new(frame: Arc<Frame>, list: List, sound: bool) -> Arc<Self> {
        Self::descended(frame, list, sound, (Self::new_origin(), Vec::new()))
    }

    fn descended(frame: Arc<Frame>, list: List, sound: bool, lineage: (u64, Vec<WindowKey>)) -> Arc<Self> {
        Arc::new(Self { frame, list, lineage, sound: sound.into(), made: Mutex::default(), arrivals: Mutex::default() })
    }

    pub fn new_origin() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        NEXT.fetch_add(1, Relaxed)
    }

    /// The caller's sites as they are at this point of the stream.
    pub fn copy_of(frame: Arc<Frame>, exec: &Exec, sites: &Sites, sound: bool, origin: u64) -> Result<Arc<Self>> {
        let queue = Queue::new(exec, sites.coordinates.device)?;
        let list = List {
            coordinates: queue.snapshot(&sites.coordinates)?,
            count: sites.count.as_ref().map(|count| queue.snapshot(count)).transpose()?,
            batch_size: sites.grid.batch_size,
            spatial_shape: sites.spatial_shape(),
            expected: sites.expected,
        };
        Ok(Self::descended(frame, list, sound, (origin, Vec::new())))
    }

    pub fn device(&self) -> Device {
        self.list.coordinates.tensor().device
    }

    /// A layer's output sites: `target`, or else those that the window makes from these.
    pub fn after(
        self: &Arc<Self>,
        queue: &Queue,
        window: &tenon_sparse_window,
        target: Option<&Arc<Self>>,
    ) -> Result<Arc<Self>> {
        let input = self.list.checked()?;
        // SAFETY: it is a reference.
        let geometry = unsafe { Geometry::read(window, &input.grid) }?;
        if geometry.kind == TENON_SPARSE_SUBMANIFOLD {
            require!(
                target.is_none_or(|target| target.lineage == self.lineage),
                "a submanifold layer keeps its sites, but the other tensor has others"
            );
            return Ok(self.clone());
        }
        if let Some(target) = target {
            return Ok(target.clone());
        }
        require!(geometry.makes_sites(), "an inverse layer needs the tensor to return to as its target");
        let (key, place, mut made) = (key_of(window, input.grid.dimensions as usize), queue.place()?, lock(&self.made));
        made.retain(|kept| kept.other.strong_count() > 0);
        let mut known = made.iter().filter(|kept| kept.window == key && kept.place.precedes(place));
        if let Some(set) = known.find_map(|kept| kept.other.upgrade()) {
            return Ok(set);
        }
        let lineage = (self.lineage.0, [&self.lineage.1[..], &[key]].concat());
        let set = Self::descended(self.frame.clone(), self.find(queue, window, &input, &geometry)?, true, lineage);
        made.push(Kept { window: key, other: Arc::downgrade(&set), place, value: () });
        Ok(set)
    }

    fn find(&self, queue: &Queue, window: &tenon_sparse_window, input: &Sites, geometry: &Geometry) -> Result<List> {
        let (shape, most) = geometry.output_shape(input)?;
        let (room, watch) = (self.frame.next_room(most)?, Watch::new(&self.frame, queue, 1)?);
        let list =
            List::with_room(queue, &room, &watch, (input.grid.dimensions as usize, input.grid.batch_size, shape))?;
        let (input, output) = (self.list.raw(), list.raw());
        let args = tenon_sparse_find_sites_args {
            input: &input,
            window,
            output: &output,
            report: watch.report.raw(),
            ..Growable::new()
        };
        // SAFETY: every pointer is to a local or to a live array.
        run(unsafe { FindSites::check(&args) }?, &queue.exec)?;
        list.settled(&self.frame, queue, &room, &watch)
    }

    /// The map from `input` to these sites. One that is not to be kept may still be found kept.
    pub fn map_from(
        self: &Arc<Self>,
        input: &Arc<Self>,
        queue: &Queue,
        window: &tenon_sparse_window,
        keep: bool,
    ) -> Result<KernelMap> {
        let key = key_of(window, input.list.coordinates.tensor().shape()[1] - 1);
        let (place, mut arrivals) = (queue.place()?, lock(&self.arrivals));
        arrivals.retain(|kept| kept.other.strong_count() > 0);
        let serves = |kept: &&Kept<_>| {
            kept.window == key && kept.other.as_ptr() == Arc::as_ptr(input) && kept.place.precedes(place)
        };
        if let Some(kept) = arrivals.iter().find(serves) {
            return Ok(kept.value.clone());
        }
        let map = self.build_map(input, queue, window)?;
        if keep {
            arrivals.push(Kept { window: key, other: Arc::downgrade(input), place, value: map.clone() });
        }
        Ok(map)
    }

    fn build_map(&self, input: &Self, queue: &Queue, window: &tenon_sparse_window) -> Result<KernelMap> {
        let sound = [&input.sound, &self.sound];
        let watch = Watch::unless(sound.iter().all(|sound| sound.load(Relaxed)), &input.frame, queue, 0)?;
        let (lists, mut map) =
            ([input.list.raw(), self.list.raw()], tenon_sparse_map { data: null_mut(), bytes: 0, state: [0; _] });
        let descriptor = &raw mut map;
        let args = tenon_sparse_map_args {
            input: &lists[0],
            window,
            output: if window.kind == TENON_SPARSE_SUBMANIFOLD { null() } else { &lists[1] },
            map: descriptor,
            report: watch.report.raw(),
            // Networks stack several layers on one set, but go to another with one layer.
            flags: if std::ptr::eq(self, input) { 0 } else { TENON_SPARSE_MAP_SINGLE_USE },
            ..Growable::new()
        };
        // SAFETY: every pointer is to a local or to a live array.
        let memory = unsafe {
            let build = MapBuild::check(&args)?;
            let memory = queue.empty(DType::U8, &[build.map.bytes()])?;
            ((*descriptor).data, (*descriptor).bytes) = (memory.address() as _, build.map.bytes());
            build.build(&queue.exec).map(|()| memory)?
        };
        if watch.finish(queue)?.is_some() {
            sound.iter().for_each(|sound| sound.store(true, Relaxed));
        }
        Ok(KernelMap { memory, state: map.state, rows: [input.list.rows(), self.list.rows()] })
    }
}
