//! A table from keys to rows, in the caller's workspace.

use tenon_core::workspace::Slices;
use tenon_core::{Layout, Region, Result};

use super::list::List;
use crate::params::{FAULT_DUPLICATE, Fault};

const FREE: u64 = u64::MAX;

const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

/// The entries and the sieve.
#[derive(Clone, Copy, Debug)]
pub struct HashRegions([Region; 2]);

impl HashRegions {
    /// Has at least `slots` slots, which must be more than there will be keys.
    pub fn reserve(layout: &mut Layout, slots: usize) -> Result<Self> {
        let entries = layout.reserve(&[slots + 1, size_of::<[u64; 2]>()])?;
        Ok(Self([entries, layout.reserve(&[Hash::sieve_words(slots + 1), size_of::<u64>()])?]))
    }
}

pub struct Hash<'a> {
    /// A key and its row, in one cache line.
    entries: &'a mut [[u64; 2]],
    /// A bit is set for each key of an index.
    sieve: &'a mut [u64],
    /// How many slots are in use.
    slots: usize,
}

impl<'a> Hash<'a> {
    pub fn new(slices: &mut Slices<'a>, regions: &HashRegions) -> Self {
        Self { entries: slices.take(regions.0[0]), sieve: slices.take(regions.0[1]), slots: 0 }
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

    fn sieve_words(slots: usize) -> usize {
        slots.div_ceil(8)
    }

    /// A word and a bit. Keys that are next to each other mostly share the word.
    #[inline(always)]
    fn in_sieve(&self, key: u64) -> (usize, u64) {
        let mixed = (key >> 6).wrapping_mul(MIXER);
        let word = (u128::from(mixed) * Self::sieve_words(self.slots) as u128) >> 64;
        (word as usize, 1 << (key.wrapping_add(mixed >> 32) % 64))
    }

    /// After [`Self::index`], true for its keys and for about one in sixteen of the others.
    #[inline(always)]
    pub fn may_have(&self, key: u64) -> bool {
        let (word, bit) = self.in_sieve(key);
        self.sieve[word] & bit != 0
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

    /// Slots for each site of an index.
    pub const INDEX_SLOTS: usize = 2;

    /// Replaces the contents by the sites of `list`, and returns the first that is outside or duplicated.
    pub fn index(&mut self, list: &List) -> Option<Fault> {
        self.clear(Self::INDEX_SLOTS * list.count());
        self.sieve[..Self::sieve_words(self.slots)].fill(0);
        list.for_each(|row, site, key| {
            let (word, bit) = self.in_sieve(key);
            self.sieve[word] |= bit;
            self.insert(key, row).map(|other| list.fault(FAULT_DUPLICATE, [row, other as usize], site))
        })
    }
}
