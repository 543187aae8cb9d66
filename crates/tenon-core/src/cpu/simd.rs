//! The instruction set chosen at run time, and the two types in which the CPU computes.

use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

use bytemuck::Pod;
use pulp::{Arch, Simd, WithSimd};

/// AVX-512, AVX2, NEON or portable code.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Arch);

impl Isa {
    pub fn best() -> Self {
        Self(Arch::new())
    }

    /// Every instruction set that this processor runs.
    pub fn available() -> Vec<Self> {
        let mut all = vec![Arch::Scalar];
        #[cfg(target_arch = "x86_64")]
        all.extend(pulp::x86::V3::try_new().map(Arch::V3).into_iter().chain(pulp::x86::V4::try_new().map(Arch::V4)));
        #[cfg(target_arch = "aarch64")]
        all.extend(pulp::aarch64::Neon::try_new().map(Arch::Neon));
        all.into_iter().map(Self).collect()
    }

    /// Runs `work` with this instruction set enabled. Only code inlined into it benefits.
    #[inline(always)]
    pub fn run<W: WithSimd>(self, work: W) -> W::Output {
        self.0.dispatch(work)
    }

    /// The same for an `#[inline(always)]` closure. Under this bound the compiler puts no call between the two.
    #[inline(always)]
    pub fn vectorize(self, work: impl FnOnce()) {
        self.run(work)
    }

    /// The columns of a register tile when values of `dtype` are summed.
    pub fn panel_for(self, dtype: crate::DType) -> usize {
        use super::product::panel_width;
        if dtype == crate::DType::F64 { panel_width::<f64>(self) } else { panel_width::<f32>(self) }
    }

    /// How many `R` a vector holds.
    pub fn lanes<R: Real>(self) -> usize {
        struct VectorBytes;
        impl WithSimd for VectorBytes {
            type Output = usize;
            fn with_simd<S: Simd>(self, _: S) -> usize {
                size_of::<S::f64s>()
            }
        }
        let bytes = self.run(VectorBytes);
        if bytes == size_of::<f64>() { 1 } else { bytes / size_of::<R>() }
    }
}

/// Runs `work`, an `#[inline(always)]` closure, as a function of its own. A loop that is inlined into a whole task
/// loses registers to the loops around it.
#[inline(never)]
pub fn apart<S: Simd>(simd: S, work: impl FnOnce()) {
    simd.vectorize(work)
}

/// Starts to bring `count` values into the cache. They need not exist.
#[inline(always)]
pub fn prefetch<T>(first: *const T, count: usize) {
    for line in (0..count * size_of::<T>()).step_by(64).map(|bytes| first.cast::<i8>().wrapping_add(bytes)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch accesses nothing, and every x86-64 processor has it.
        unsafe {
            std::arch::x86_64::_mm_prefetch(line, std::arch::x86_64::_MM_HINT_T0)
        };
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}

/// `f32` or `f64`.
pub trait Real:
    Pod
    + Send
    + Sync
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + AddAssign
{
    const ZERO: Self;
    const ONE: Self;
    type Vector<S: Simd>: Pod;

    fn from_f64(value: f64) -> Self;
    fn from_f32(value: f32) -> Self;
    fn to_f64(self) -> f64;
    fn to_f32(self) -> f32;
    fn abs(self) -> Self;
    fn floor(self) -> Self;
    fn exp(self) -> Self;
    /// Only for values up to 88.
    fn exp_m1(self) -> Self;
    fn splat<S: Simd>(simd: S, value: Self) -> Self::Vector<S>;
    fn add_vectors<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn sub_vectors<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    /// Unspecified for NaN.
    fn max_vectors<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn abs_vector<S: Simd>(simd: S, a: Self::Vector<S>) -> Self::Vector<S>;
    /// Of the lanes. Unspecified for NaN.
    fn largest<S: Simd>(simd: S, a: Self::Vector<S>) -> Self;
    fn total<S: Simd>(simd: S, a: Self::Vector<S>) -> Self;
    fn sqrt(self) -> Self;
    /// `self * b + c`, rounded as in [`Self::mul_add`].
    fn mul_add_one<S: Simd>(self, b: Self, c: Self) -> Self;
    /// `a * b + c`.
    fn mul_add<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>, c: Self::Vector<S>) -> Self::Vector<S>;

    #[inline(always)]
    fn lanes<S: Simd>() -> usize {
        size_of::<Self::Vector<S>>() / size_of::<Self>()
    }

    /// The vector at the start of `values`.
    #[inline(always)]
    fn load<S: Simd>(values: &[Self]) -> Self::Vector<S> {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&values[..Self::lanes::<S>()]))
    }

    #[inline(always)]
    fn store<S: Simd>(values: &mut [Self], vector: Self::Vector<S>) {
        values[..Self::lanes::<S>()].copy_from_slice(bytemuck::cast_slice(&[vector]));
    }
}

macro_rules! real {
    ($real:ty, $exp_m1:path, $vector:ident, $splat:ident, $add:ident, $sub:ident, $max:ident, $abs:ident, $mul_add:ident, $largest:ident, $total:ident) => {
        impl Real for $real {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            type Vector<S: Simd> = S::$vector;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                value as Self
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as f64
            }
            #[inline(always)]
            fn to_f32(self) -> f32 {
                self as f32
            }
            #[inline(always)]
            fn abs(self) -> Self {
                self.abs()
            }
            #[inline(always)]
            fn floor(self) -> Self {
                self.floor()
            }
            #[inline(always)]
            fn exp(self) -> Self {
                self.exp()
            }
            #[inline(always)]
            fn exp_m1(self) -> Self {
                $exp_m1(self)
            }
            #[inline(always)]
            fn splat<S: Simd>(simd: S, value: Self) -> S::$vector {
                simd.$splat(value)
            }
            #[inline(always)]
            fn add_vectors<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector {
                simd.$add(a, b)
            }
            #[inline(always)]
            fn sub_vectors<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector {
                simd.$sub(a, b)
            }
            #[inline(always)]
            fn max_vectors<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector {
                simd.$max(a, b)
            }
            #[inline(always)]
            fn abs_vector<S: Simd>(simd: S, a: S::$vector) -> S::$vector {
                simd.$abs(a)
            }
            #[inline(always)]
            fn largest<S: Simd>(simd: S, a: S::$vector) -> Self {
                simd.$largest(a)
            }
            #[inline(always)]
            fn total<S: Simd>(simd: S, a: S::$vector) -> Self {
                simd.$total(a)
            }
            #[inline(always)]
            fn sqrt(self) -> Self {
                self.sqrt()
            }
            #[inline(always)]
            fn mul_add_one<S: Simd>(self, b: Self, c: Self) -> Self {
                if Self::lanes::<S>() > 1 { self.mul_add(b, c) } else { self * b + c }
            }
            #[inline(always)]
            fn mul_add<S: Simd>(simd: S, a: S::$vector, b: S::$vector, c: S::$vector) -> S::$vector {
                simd.$mul_add(a, b, c)
            }
        }
    };
}

real!(
    f32,
    super::exp::exp_m1,
    f32s,
    splat_f32s,
    add_f32s,
    sub_f32s,
    max_f32s,
    abs_f32s,
    mul_add_e_f32s,
    reduce_max_f32s,
    reduce_sum_f32s
);
real!(
    f64,
    f64::exp_m1,
    f64s,
    splat_f64s,
    add_f64s,
    sub_f64s,
    max_f64s,
    abs_f64s,
    mul_add_e_f64s,
    reduce_max_f64s,
    reduce_sum_f64s
);
