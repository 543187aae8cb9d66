//! Octrees. Sorted by their leaves, the points of every node are one run.

use tenon_core::OnCpu;
use tenon_core::cpu::{Cells, Floats, clamped_count};
use tenon_core::{DType, Exec, Layout, Region, Result, Tensor, Workspace};

use super::list::{List, sample_of, write_integers};
use crate::check::{LevelRows, OctreeBuild, OctreeLevel};
use crate::geometry::{Site, octree_child, octree_key, octree_site, spread_bits};
use crate::params::{FAULT_CAPACITY, FAULT_POINT, FAULT_SAMPLE, Fault};
use crate::report::Source;

impl OctreeBuild {
    fn value(&self, point: usize, column: usize) -> f64 {
        Floats::new(&self.points).get(self.points.offset([point, column]))
    }

    /// In float32 unless the points are float64, and just short of the far side.
    fn in_cells(&self, position: f64) -> f64 {
        let cells = f64::from(1u32 << self.depth);
        match self.points.dtype {
            DType::F64 => ((position + 1.0) * cells / 2.0).min(cells.next_down()),
            _ => (f64::from(position as f32 + 1.0) * cells / 2.0).min((cells as f32).next_down().into()),
        }
    }

    fn fault(&self, kind: i64, rows: [usize; 2], value: f64) -> Fault {
        Fault::new(kind, Source::Octree, &self.grid, rows, &Site { batch: 0, at: [value.to_bits() as i64, 0, 0, 0] })
    }

    /// The number of the point's leaf among all cells of the batch.
    #[expect(clippy::result_large_err, reason = "boxing would allocate for each bad point")]
    fn leaf_index(&self, point: usize) -> std::result::Result<u64, Fault> {
        let (sample, mut cell) = (sample_of(&self.batch_indices, point), 0);
        if !(0..self.grid.batch_size).contains(&sample) {
            return Err(self.fault(FAULT_SAMPLE, [point, sample as usize], 0.0));
        }
        for (column, position) in (0..3).map(|column| (column, self.value(point, column))) {
            if !(-1.0..=1.0).contains(&position) {
                return Err(self.fault(FAULT_POINT, [point, column], position));
            }
            cell = cell << 1 | spread_bits(self.in_cells(position) as u64);
        }
        Ok((sample as u64) << (3 * self.depth) | cell)
    }
}

impl OnCpu for OctreeBuild {
    /// Each point's leaf and its own row.
    type Plan = Region;

    fn plan(&self, _: &Exec, layout: &mut Layout) -> Result<Region> {
        layout.reserve(&[self.point_rows(), size_of::<[u64; 2]>()])
    }

    fn run(&self, exec: &Exec, pairs: &Region, workspace: &mut Workspace) -> Result<()> {
        let (pairs, mut used, mut fault) = (workspace.slices().take::<[u64; 2]>(*pairs), 0, None);
        for point in 0..clamped_count(&self.point_count, self.point_rows()) {
            match self.leaf_index(point) {
                Ok(index) => (pairs[used], used) = ([index, point as u64], used + 1),
                Err(found) => fault = fault.or(Some(found)),
            }
        }
        self.report.record(fault)?;
        let (pairs, capacity) = (&mut pairs[..used], self.capacity());
        pairs.sort_unstable();
        let nodes = |depth: usize| pairs.chunk_by(move |a, b| (a[0] ^ b[0]) >> (3 * (self.depth - depth)) == 0);

        let occupied = Cells::<u64>::new(&self.occupied);
        for depth in 0..=self.depth {
            let keys = nodes(depth).map(|run| octree_key(run[0][0] >> (3 * (self.depth - depth)), depth));
            (0..capacity)
                .zip(keys.chain(std::iter::repeat(0)))
                .for_each(|(node, key)| occupied.set(self.occupied.offset([depth, node]), key));
        }
        write_integers(&Some(self.counts), (0..).map(|depth| nodes(depth).count().min(capacity) as i32));
        write_integers(&self.point_leaves, std::iter::repeat(-1));
        self.leaves.iter().try_for_each(|leaves| Floats::new(leaves).clear(leaves, &exec.threads))?;
        for (leaf, run) in nodes(self.depth).take(capacity).enumerate() {
            if let Some(tensor) = &self.point_leaves {
                run.iter().for_each(|pair| Cells::new(tensor).set(tensor.offset([pair[1] as usize]), leaf as i32));
            }
            let Some(leaves) = &self.leaves else { continue };
            for column in 0..leaves.shape()[1] {
                let values = run.iter().map(|pair| self.value(pair[1] as usize, column));
                let total =
                    values.fold(0.0, |total, value| total + if column < 3 { self.in_cells(value) } else { value });
                Floats::new(leaves).set(leaves.offset([leaf, column]), total / run.len() as f64);
            }
        }
        let leaves = nodes(self.depth).count();
        self.report.record((leaves > capacity).then(|| self.fault(FAULT_CAPACITY, [leaves, capacity], 0.0)))
    }
}

impl OnCpu for OctreeLevel {
    type Plan = ();

    fn plan(&self, _: &Exec, _: &mut Layout) -> Result<()> {
        Ok(())
    }

    fn run(&self, _: &Exec, (): &(), _: &mut Workspace) -> Result<()> {
        let count = |(keys, count): &(Tensor, Option<Tensor>)| clamped_count(count, keys.count());
        let key_in = |keys: &Tensor, index: usize| Cells::<u64>::new(keys).get(keys.offset([index]));
        let key_of = |row: usize| match &self.rows {
            LevelRows::EveryCell => octree_key(row as u64, self.depth),
            LevelRows::Occupied => key_in(&self.occupied.0, row),
            LevelRows::ChildrenOf((parents, _)) => octree_child(key_in(parents, row / 8), row as u64 % 8),
        };
        let needed = match &self.rows {
            LevelRows::EveryCell => self.sites.grid.volume().min(i64::MAX as u128) as usize,
            LevelRows::Occupied => count(&self.occupied),
            LevelRows::ChildrenOf(parents) => 8 * count(parents),
        };
        let (list, rows, mut next) =
            (List::new(&self.sites, Source::OctreeLevel), 0..needed.min(self.sites.capacity()), 0);
        rows.clone().for_each(|row| list.put(row, &octree_site(key_of(row))));
        write_integers(&self.keys, rows.clone().map(key_of).chain(std::iter::repeat(0)));
        // The occupied keys are among the rows, in the same order.
        let ranks = rows.map(|row| {
            let non_empty =
                self.all_non_empty || (next < count(&self.occupied) && key_in(&self.occupied.0, next) == key_of(row));
            next += usize::from(non_empty);
            if non_empty { next as i32 - 1 } else { -1 }
        });
        write_integers(&self.children, ranks.chain(std::iter::repeat(-1)));
        self.report.record(list.close(needed))
    }
}
