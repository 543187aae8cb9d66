//! A list of sites that Tenon owns, and the kernel maps that lead to it.
//!
//! Nothing can prove that a caller's tensor is unchanged, so a set has a copy. What it keeps is reused only where it is
//! known to be built by then, and is otherwise built again: streams never wait for each other, and a graph holds all
//! that its replays need.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use tenon_core::{Device, Error, Exec, Result, require};
use tenon_runtime::{Place, Queue};

use super::watch::Watch;
use super::{Frame, KernelMap, List, lock};
use crate::check::{Geometry, Sites};
use crate::ffi::*;
use crate::geometry::AXES;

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
    /// Nothing may change the list while the set is in use.
    pub fn new(frame: Arc<Frame>, list: List, sound: bool) -> Arc<Self> {
        Self::descended(frame, list, sound, (Self::new_origin(), Vec::new()))
    }

    fn descended(frame: Arc<Frame>, list: List, sound: bool, lineage: (u64, Vec<WindowKey>)) -> Arc<Self> {
        Arc::new(Self { frame, list, lineage, sound: sound.into(), made: Mutex::default(), arrivals: Mutex::default() })
    }

    pub fn new_origin() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        NEXT.fetch_add(1, Relaxed)
    }

    pub fn copy_of(frame: Arc<Frame>, exec: &Exec, sites: &Sites, sound: bool, origin: u64) -> Result<Arc<Self>> {
        let list = List::copy_of(sites, &Queue::new(exec, sites.coordinates.device)?)?;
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
        let set = Self::descended(self.frame.clone(), self.list.reached(&self.frame, queue, window)?, true, lineage);
        made.push(Kept { window: key, other: Arc::downgrade(&set), place, value: () });
        Ok(set)
    }

    /// The map from `input` to these sites. One that is not to be kept may still be found kept.
    pub fn map_from(
        self: &Arc<Self>,
        input: &Arc<Self>,
        queue: &Queue,
        window: &tenon_sparse_window,
        keep: bool,
    ) -> Result<KernelMap> {
        let key = key_of(window, input.list.dimensions());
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
        let lists = [&input.list, &self.list];
        let map = KernelMap::between(lists, window, queue, &watch, self.sound.load(Relaxed))?;
        match watch.finish(queue) {
            Ok(waited) => {
                waited.iter().flat_map(|_| sound).for_each(|sound| sound.store(true, Relaxed));
                Ok(map)
            }
            // Repeats are looked for only now, so that distinct sites pay nothing.
            Err(fault @ Error::RepeatedSites(_)) => KernelMap::among_repeats(lists, window, queue)?.ok_or(fault),
            Err(error) => Err(error),
        }
    }
}
