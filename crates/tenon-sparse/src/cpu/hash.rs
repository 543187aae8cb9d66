//! A table from keys to rows, in the caller's workspace.

use tenon_core::workspace::Slices;
use tenon_core::{Layout, Region, Result};

use super::list::List;
use crate::params::{FAULT_DUPLICATE, Fault};

const FREE: u64 = u64::MAX;

/// The keys and the rows.
#[derive(Clone, Copy, Debug)]
pub struct HashRegions([Region; 2]);

impl HashRegions {
    /// Has at least `slots` slots, which must be more than there will be keys.
    pub fn reserve(layout: &mut Layout, slots: usize) -> Result<Self> {
        Ok(Self([layout.reserve(&[slots + 1, size_of::<u64>()])?, layout.reserve(&[slots + 1, size_of::<u32>()])?]))
    }
}

pub struct Hash<'a> {
    keys: &'a mut [u64],
    rows: &'a mut [u32],
    /// How many slots are in use.
    slots: usize,
}

impl<'a> Hash<'a> {
    pub fn new(slices: &mut Slices<'a>, regions: &HashRegions) -> Self {
        Self { keys: slices.take(regions.0[0]), rows: slices.take(regions.0[1]), slots: 0 }
    }

    /// Empties the table and uses only about `slots` of it, so that its cost follows the count and not the capacity.
    pub fn clear(&mut self, slots: usize) {
        self.slots = (slots + 1).min(self.keys.len());
        self.keys[..self.slots].fill(FREE);
    }

    /// The key's slot, or the free one where it belongs.
    #[inline(always)]
    fn slot(&self, key: u64) -> usize {
        let mixed = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut slot = ((u128::from(mixed) * self.slots as u128) >> 64) as usize;
        while self.keys[slot] != key && self.keys[slot] != FREE {
            slot = if slot + 1 == self.slots { 0 } else { slot + 1 };
        }
        slot
    }

    #[inline(always)]
    pub fn get(&self, key: u64) -> Option<u32> {
        Some(self.slot(key)).filter(|&slot| self.keys[slot] == key).map(|slot| self.rows[slot])
    }

    /// Returns the row that the key already has, and then leaves that in place.
    #[inline(always)]
    pub fn insert(&mut self, key: u64, row: usize) -> Option<u32> {
        let slot = self.slot(key);
        if self.keys[slot] == key {
            return Some(self.rows[slot]);
        }
        (self.keys[slot], self.rows[slot]) = (key, row as u32);
        None
    }

    /// Slots for each site of an index. Most look-ups miss, and a miss ends at the first free slot.
    pub const INDEX_SLOTS: usize = 4;

    /// Replaces the contents by the sites of `list`, and returns the first that is outside or duplicated.
    pub fn index(&mut self, list: &List) -> Option<Fault> {
        self.clear(Self::INDEX_SLOTS * list.count());
        list.for_each(|row, site, key| {
            self.insert(key, row).map(|other| list.fault(FAULT_DUPLICATE, [row, other as usize], site))
        })
    }
}
