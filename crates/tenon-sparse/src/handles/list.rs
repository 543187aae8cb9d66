//! Sites in memory of Tenon's own.

use tenon_core::ffi::Growable;
use tenon_core::{DType, Problem, Result};
use tenon_runtime::plan::run;
use tenon_runtime::{Array, Queue};

use super::Frame;
use super::frame::Room;
use super::watch::Watch;
use crate::check::{FindSites, Geometry, Sites};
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
    /// The caller's sites as they are at this point of the stream.
    pub(super) fn copy_of(sites: &Sites, queue: &Queue) -> Result<Self> {
        Ok(Self {
            coordinates: queue.snapshot(&sites.coordinates)?,
            count: sites.count.as_ref().map(|count| queue.snapshot(count)).transpose()?,
            batch_size: sites.grid.batch_size,
            spatial_shape: sites.spatial_shape(),
            expected: sites.expected,
        })
    }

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

    pub(super) fn dimensions(&self) -> usize {
        self.coordinates.tensor().shape()[1] - 1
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

    pub(super) fn checked(&self) -> Result<Sites> {
        // SAFETY: the arrays are alive.
        unsafe { Sites::read(Sites::INPUT, &self.raw()) }
    }

    /// The sites that a regular or transposed window reaches from these.
    pub(super) fn reached(&self, frame: &Frame, queue: &Queue, window: &tenon_sparse_window) -> Result<Self> {
        let input = self.checked()?;
        // SAFETY: it is a reference.
        let (shape, most) = unsafe { Geometry::read(window, &input.grid) }?.output_shape(&input)?;
        let room = frame.next_room(most)?;
        let watch = Watch::for_list(frame, queue, &room)?;
        let list = Self::with_room(queue, &room, &watch, (self.dimensions(), self.batch_size, shape))?;
        let (input, output, report) = (&self.raw(), &list.raw(), watch.report.raw());
        let args = tenon_sparse_find_sites_args { input, window, output, report, ..Growable::new() };
        // SAFETY: every pointer is to a local or to a live array.
        run(unsafe { FindSites::check(&args) }?, &queue.exec)?;
        list.settled(frame, queue, &room, &watch)
    }
}
