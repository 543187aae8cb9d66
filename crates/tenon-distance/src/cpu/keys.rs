//! Finds the least of sixteen measures, again and again, in vectors.
//!
//! A key is a measure with its lane in its last bits, so the least key names its lane, and no two are equal.

use pulp::Simd;
use tenon_core::cpu::Real;

pub const LANES: usize = 16;

/// A type of coordinates, with the vector steps that only a tree needs.
pub trait Place: Real {
    const INFINITY: Self;
    /// The range of keys. A host may have made the processor take subnormal numbers for zero.
    const KEY_RANGE: [Self; 2];
    /// Each lane's number, as bits.
    const TAGS: [Self; LANES];

    fn lane(self) -> usize;
    /// The highest key that a measure up to this one can have.
    fn last_key(self) -> Self;
    fn min_vectors<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn smallest<S: Simd>(simd: S, a: Self::Vector<S>) -> Self;
    fn tagged<S: Simd>(simd: S, a: Self::Vector<S>, tags: Self::Vector<S>) -> Self::Vector<S>;
    /// With infinity in the place of `key`.
    fn without<S: Simd>(simd: S, a: Self::Vector<S>, key: Self) -> Self::Vector<S>;
}

macro_rules! place {
    ($real:ident, $bits:ty, $min:ident, $smallest:ident, $and:ident, $or:ident, $equal:ident, $select:ident) => {
        impl Place for $real {
            const INFINITY: Self = $real::INFINITY;
            const KEY_RANGE: [Self; 2] = [$real::MIN_POSITIVE, $real::MAX];
            const TAGS: [Self; LANES] = {
                let (mut tags, mut lane) = ([0.0; LANES], 0);
                while lane < LANES {
                    tags[lane] = $real::from_bits(lane as $bits);
                    lane += 1;
                }
                tags
            };

            #[inline(always)]
            fn lane(self) -> usize {
                self.to_bits() as usize % LANES
            }
            #[inline(always)]
            fn last_key(self) -> Self {
                Self::from_bits(self.clamp(Self::MIN_POSITIVE, Self::MAX).to_bits() | (LANES as $bits - 1))
            }
            #[inline(always)]
            fn min_vectors<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S> {
                simd.$min(a, b)
            }
            #[inline(always)]
            fn smallest<S: Simd>(simd: S, a: Self::Vector<S>) -> Self {
                simd.$smallest(a)
            }
            #[inline(always)]
            fn tagged<S: Simd>(simd: S, a: Self::Vector<S>, tags: Self::Vector<S>) -> Self::Vector<S> {
                simd.$or(simd.$and(a, Self::splat(simd, Self::from_bits(!(LANES as $bits - 1)))), tags)
            }
            #[inline(always)]
            fn without<S: Simd>(simd: S, a: Self::Vector<S>, key: Self) -> Self::Vector<S> {
                simd.$select(simd.$equal(a, Self::splat(simd, key)), Self::splat(simd, $real::INFINITY), a)
            }
        }
    };
}

place!(f32, u32, min_f32s, reduce_min_f32s, and_f32s, or_f32s, equal_f32s, select_f32s);
place!(f64, u64, min_f64s, reduce_min_f64s, and_f64s, or_f64s, equal_f64s, select_f64s);

#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Keys<R> {
    pub measures: [R; LANES],
    keys: [R; LANES],
}

impl<R: Place> Keys<R> {
    pub const EMPTY: Self = Self { measures: [R::ZERO; LANES], keys: [R::ZERO; LANES] };

    /// `measure` gives the vector from a lane on, which has no NaN.
    #[inline(always)]
    pub fn fill<S: Simd>(&mut self, simd: S, measure: impl Fn(usize) -> R::Vector<S>) {
        for vector in 0..LANES / R::lanes::<S>() {
            let first = vector * R::lanes::<S>();
            let measures = measure(first);
            let raised = R::max_vectors(simd, measures, R::splat(simd, R::KEY_RANGE[0]));
            let ranged = R::min_vectors(simd, raised, R::splat(simd, R::KEY_RANGE[1]));
            R::store::<S>(&mut self.measures[first..], measures);
            R::store::<S>(&mut self.keys[first..], R::tagged(simd, ranged, R::load::<S>(&R::TAGS[first..])));
        }
    }

    /// Takes out the lane with the least key, unless that is past `last_key`.
    #[inline(always)]
    pub fn take<S: Simd>(&mut self, simd: S, last_key: R) -> Option<usize> {
        let (lanes, mut least) = (R::lanes::<S>(), R::load::<S>(&self.keys));
        for vector in 1..LANES / lanes {
            least = R::min_vectors(simd, least, R::load::<S>(&self.keys[vector * lanes..]));
        }
        let key = R::smallest(simd, least);
        if key > last_key {
            return None;
        }
        for keys in self.keys.chunks_exact_mut(lanes) {
            R::store::<S>(keys, R::without(simd, R::load::<S>(keys), key));
        }
        Some(key.lane())
    }
}
