//! A table from keys to rows, in the caller's workspace.

use tenon_core::workspace::Slices;
use tenon_core::{Layout, Region, Result};

const FREE: u64 = u64::MAX;

pub const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

pub struct Hash<'a> {
    /// A key and its row, in one cache line.
    entries: &'a mut [[u64; 2]],
    /// How many slots are in use.
    slots: usize,
}

impl<'a> Hash<'a> {
    /// For at least `slots` slots, which must be more than there will be keys.
    pub fn reserve(layout: &mut Layout, slots: usize) -> Result<Region> {
        layout.reserve(&[slots + 1, size_of::<[u64; 2]>()])
    }

    pub fn new(slices: &mut Slices<'a>, region: Region) -> Self {
        Self { entries: slices.take(region), slots: 0 }
    }

    /// Empties the table and uses only about `slots` of it, so that its cost follows the count and not the capacity.
    pub fn clear(&mut self, slots: usize) {
        self.slots = (slots + 1).min(self.entries.len());
        self.entries[..self.slots].fill([FREE; 2]);
    }

    /// The key's slot, or the free one where it belongs.
    #[inline(always)]
    fn slot(&self, key: u64) -> usize {
        let mixed = key.wrapping_mul(MIXER);
        let mixed = (mixed ^ mixed >> 32).wrapping_mul(MIXER);
        let mut slot = ((u128::from(mixed) * self.slots as u128) >> 64) as usize;
        while self.entries[slot][0] != key && self.entries[slot][0] != FREE {
            slot = if slot + 1 == self.slots { 0 } else { slot + 1 };
        }
        slot
    }

    #[inline(always)]
    pub fn get(&self, key: u64) -> Option<u32> {
        Some(self.slot(key)).filter(|&slot| self.entries[slot][0] == key).map(|slot| self.entries[slot][1] as u32)
    }

    /// Returns the row that the key already has, and then leaves that in place.
    #[inline(always)]
    pub fn insert(&mut self, key: u64, row: usize) -> Option<u32> {
        let slot = self.slot(key);
        if self.entries[slot][0] == key {
            return Some(self.entries[slot][1] as u32);
        }
        self.entries[slot] = [key, row as u64];
        None
    }
}
