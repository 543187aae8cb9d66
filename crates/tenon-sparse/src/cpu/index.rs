//! The rows of a list of sites by their keys, behind a sieve, since most keys that are asked for are absent.

use tenon_core::workspace::Slices;
use tenon_core::{Layout, Region, Result};

use super::hash::{Hash, MIXER};
use super::list::List;
use crate::params::{FAULT_DUPLICATE, Fault};

const SLOTS_PER_SITE: usize = 2;

/// The table and the sieve.
pub type IndexRegions = [Region; 2];

fn sieve_words(sites: usize) -> usize {
    sites / 4 + 1
}

pub struct Index<'a> {
    hash: Hash<'a>,
    /// A bit is set for each key.
    sieve: &'a mut [u64],
    /// How many of its words are in use.
    words: usize,
}

impl<'a> Index<'a> {
    pub fn reserve(layout: &mut Layout, sites: usize) -> Result<IndexRegions> {
        Ok([Hash::reserve(layout, SLOTS_PER_SITE * sites)?, layout.reserve(&[sieve_words(sites), size_of::<u64>()])?])
    }

    pub fn new(slices: &mut Slices<'a>, [hash, sieve]: &IndexRegions) -> Self {
        Self { hash: Hash::new(slices, *hash), sieve: slices.take(*sieve), words: 0 }
    }

    /// Replaces the contents by the sites of `list`, and returns the first that is outside or duplicated.
    pub fn fill(&mut self, list: &List) -> Option<Fault> {
        self.hash.clear(SLOTS_PER_SITE * list.count());
        self.words = sieve_words(list.count()).min(self.sieve.len());
        self.sieve[..self.words].fill(0);
        list.for_each(|row, site, key| {
            let (word, bit) = self.in_sieve(key);
            self.sieve[word] |= bit;
            self.hash.insert(key, row).map(|other| list.fault(FAULT_DUPLICATE, [row, other as usize], site))
        })
    }

    /// A word and a bit. Keys that are next to each other mostly share the word.
    #[inline(always)]
    fn in_sieve(&self, key: u64) -> (usize, u64) {
        let mixed = (key >> 6).wrapping_mul(MIXER);
        let word = (u128::from(mixed) * self.words as u128) >> 64;
        (word as usize, 1 << (key.wrapping_add(mixed >> 32) % 64))
    }

    /// True for the list's keys and for about one in sixteen of the others.
    #[inline(always)]
    pub fn may_have(&self, key: u64) -> bool {
        let (word, bit) = self.in_sieve(key);
        self.sieve[word] & bit != 0
    }

    /// For a key that passed [`Self::may_have`].
    #[inline(always)]
    pub fn get(&self, key: u64) -> Option<u32> {
        self.hash.get(key)
    }
}
