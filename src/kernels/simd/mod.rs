//! The vector trait that every kernel is written over.
//!
//! A [`Vector`] is 16 lanes on every back end: one AVX-512 register, two AVX2 registers or four
//! NEON registers. Each operation is exactly specified by IEEE 754, so a kernel gives the same
//! bits on all of them. Everything below [`Job::run`] is `#[inline(always)]`, because only code
//! inlined into the dispatch is compiled with the back end's instructions.

#[cfg(x86_kernels)]
pub(super) mod avx2;
#[cfg(x86_kernels)]
pub(super) mod avx512;
#[cfg(neon_kernels)]
pub(super) mod neon;
pub(super) mod portable;

use std::ops::{Add, BitAnd, BitXor, Div, Mul, Neg, Sub};

pub(super) const LANES: usize = 16;

/// A vector's lanes in memory: one cache line.
pub(super) type Line = [f32; LANES];

/// The values of MXFP4's floats, by their bits.
pub(super) const FOUR_BIT_FLOATS: Line =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// Lines on the stack, none of which straddles two cache lines.
#[repr(align(64))]
pub(super) struct Aligned<T>(pub T);

/// Sixteen rows of 16 lanes, at any alignment.
pub(super) type Square<'a> = [&'a [u8; size_of::<Line>()]; LANES];

/// Work that is written once and compiled for each back end.
pub(super) trait Job {
    type Output;
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// Proof that the CPU has an instruction set, and its operations on 16 lanes.
///
/// # Safety
/// A value of the type may exist only on a CPU that has every instruction that its methods use.
/// And [`transpose`](Self::transpose) may pass only lanes below 16, since kernels form unchecked
/// indices from them.
pub(super) unsafe trait Simd: Copy {
    /// The registers that hold 16 lanes.
    type Reg: bytemuck::Pod;
    /// Rows in the register tile of a matrix product: at most 8.
    const TILE_ROWS: usize;
    /// Vectors in each of those rows: 1 or 3.
    const TILE_VECTORS: usize;

    /// Runs `job` in a function of its own that may use this instruction set.
    fn run<J: Job>(self, job: J) -> J::Output;

    fn broadcast(self, x: f32) -> Self::Reg;
    fn add(self, a: Self::Reg, b: Self::Reg) -> Self::Reg;
    fn sub(self, a: Self::Reg, b: Self::Reg) -> Self::Reg;
    fn mul(self, a: Self::Reg, b: Self::Reg) -> Self::Reg;
    fn div(self, a: Self::Reg, b: Self::Reg) -> Self::Reg;
    /// `a · b + c`, rounded once.
    fn mul_add(self, a: Self::Reg, b: Self::Reg, c: Self::Reg) -> Self::Reg;
    fn and(self, a: Self::Reg, b: Self::Reg) -> Self::Reg;
    fn xor(self, a: Self::Reg, b: Self::Reg) -> Self::Reg;
    /// Shifts each lane's bit pattern left.
    fn shl(self, a: Self::Reg, bits: i32) -> Self::Reg;
    /// `if a < b { yes } else { no }`. Hardware minima disagree about NaN; this does not.
    fn if_less(self, a: Self::Reg, b: Self::Reg, yes: Self::Reg, no: Self::Reg) -> Self::Reg;
    fn widen_f16(self, halves: [u16; LANES]) -> Self::Reg;
    fn widen_bf16(self, halves: [u16; LANES]) -> Self::Reg;
    /// Calls `each(j, column)` for each lane `j` in turn, with that lane of every row. No bit
    /// pattern is changed.
    fn transpose(self, rows: &Square, each: impl FnMut(usize, Self::Reg));

    /// Shifts each lane's bit pattern right by fewer than 32 bits, with zeros coming in.
    #[inline(always)]
    fn shr(self, a: Self::Reg, bits: i32) -> Self::Reg {
        let mut words: [u32; LANES] = bytemuck::cast(a);
        for word in &mut words {
            *word = word.wrapping_shr(bits as u32);
        }
        bytemuck::cast(words)
    }

    /// Each lane's bit pattern, which is an integer that `f32` can hold, as that number.
    #[inline(always)]
    fn to_float(self, a: Self::Reg) -> Self::Reg {
        let mut words: [i32; LANES] = bytemuck::cast(a);
        for word in &mut words {
            *word = (*word as f32).to_bits().cast_signed();
        }
        bytemuck::cast(words)
    }

    /// The entry of [`FOUR_BIT_FLOATS`] that each lane's lowest four bits choose.
    #[inline(always)]
    fn widen_four_bits(self, a: Self::Reg) -> Self::Reg {
        // The sizes lie on three straight lines, of which the highest counts.
        let bits = Vector(self, a);
        let index = Vector(self, self.to_float((bits & f32::from_bits(7)).1));
        let size = (index * 0.5).at_least(index - 2.0).at_least((index - 4.0) * 2.0);
        (size ^ (bits.shl(28) & -0.0)).1
    }

    /// The lowest byte of each lane's bit pattern.
    #[inline(always)]
    fn low_bytes(self, a: Self::Reg) -> [i8; LANES] {
        let words: [u32; LANES] = bytemuck::cast(a);
        let mut bytes = [0; LANES];
        for (byte, word) in bytes.iter_mut().zip(words) {
            *byte = word as i8;
        }
        bytes
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Vector<Self> {
        Vector(self, self.broadcast(x))
    }

    #[inline(always)]
    fn load(self, line: &Line) -> Vector<Self> {
        Vector(self, bytemuck::cast(*line))
    }

    /// Loads fewer than 16 values, and `fill` in the other lanes.
    #[inline(always)]
    fn load_part(self, values: &[f32], fill: f32) -> Vector<Self> {
        let mut line = [fill; LANES];
        line[..values.len()].copy_from_slice(values);
        self.load(&line)
    }
}

/// Sixteen `f32` lanes, after the back end that can compute with them.
#[derive(Clone, Copy)]
pub(super) struct Vector<S: Simd>(pub S, pub S::Reg);

macro_rules! operators {
    ($($operator:ident $method:ident $simd:ident),*) => {$(
        impl<S: Simd> $operator for Vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$simd(self.1, other.1))
            }
        }

        impl<S: Simd> $operator<f32> for Vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(self.0.splat(other))
            }
        }
    )*};
}
operators!(Add add add, Sub sub sub, Mul mul mul, Div div div, BitAnd bitand and, BitXor bitxor xor);

impl<S: Simd> Neg for Vector<S> {
    type Output = Self;
    #[inline(always)]
    fn neg(self) -> Self {
        self ^ -0.0
    }
}

impl<S: Simd> Vector<S> {
    #[inline(always)]
    pub fn mul_add(self, b: Self, c: Self) -> Self {
        Self(self.0, self.0.mul_add(self.1, b.1, c.1))
    }

    #[inline(always)]
    pub fn shl(self, bits: i32) -> Self {
        Self(self.0, self.0.shl(self.1, bits))
    }

    #[inline(always)]
    pub fn if_less(self, than: Self, yes: Self, no: Self) -> Self {
        Self(self.0, self.0.if_less(self.1, than.1, yes.1, no.1))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self & f32::from_bits(0x7fff_ffff)
    }

    /// The larger of the two; a NaN in `self` stays.
    #[inline(always)]
    pub fn at_least(self, floor: Self) -> Self {
        self.if_less(floor, floor, self)
    }

    /// The smaller of the two; a NaN in `self` stays.
    #[inline(always)]
    pub fn at_most(self, ceiling: Self) -> Self {
        ceiling.if_less(self, ceiling, self)
    }

    #[inline(always)]
    pub fn line(self) -> Line {
        bytemuck::cast(self.1)
    }

    /// Stores as many lanes as `out` holds.
    #[inline(always)]
    pub fn store_part(self, out: &mut [f32]) {
        out.copy_from_slice(&self.line()[..out.len()]);
    }

    /// The sum of the lanes, as a balanced tree: lane `i` with `i + 8`, then `i + 4`, and so on.
    #[inline(always)]
    pub fn sum(self) -> f32 {
        let mut lanes = self.line();
        for half in [8, 4, 2, 1] {
            for i in 0..half {
                lanes[i] += lanes[i + half];
            }
        }
        lanes[0]
    }
}

/// Transposes a square of registers, given the operation that interleaves two of them.
///
/// Each round moves one bit of the row index into the lane index, so `log₂ N` rounds swap the two.
#[inline(always)]
fn transpose_by_zips<R: Copy, const N: usize>(
    mut rows: [R; N],
    zip: impl Fn(R, R) -> [R; 2],
) -> [R; N] {
    for _ in 0..N.ilog2() {
        let old = rows;
        for i in 0..N / 2 {
            [rows[2 * i], rows[2 * i + 1]] = zip(old[i], old[i + N / 2]);
        }
    }
    rows
}

/// Asks for the cache line at `address` in the second-level cache. The address need not be valid: a
/// prefetch never faults.
#[inline(always)]
pub(super) fn prefetch<T>(address: *const T) {
    prefetch_to::<false>(address.cast());
}

/// The same for the first-level cache. AMD's cores read a long run of memory faster when asked so.
#[inline(always)]
pub(super) fn prefetch_near<T>(address: *const T) {
    prefetch_to::<true>(address.cast());
}

#[inline(always)]
fn prefetch_to<const IS_NEAR: bool>(address: *const i8) {
    #[cfg(x86_kernels)]
    // SAFETY: every x86-64 CPU has SSE, and the instruction does not dereference its operand.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if IS_NEAR {
            _mm_prefetch::<_MM_HINT_T0>(address);
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address);
        }
    }
    #[cfg(neon_kernels)]
    // SAFETY: `prfm` is in the base instruction set, and does not dereference its operand.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
