//! AVX-512: a vector is one register.

use std::arch::x86_64::{__m512, _CMP_LT_OQ};

use bytemuck::cast;
pub(in crate::kernels) use pulp::x86::V4 as Avx512;

use super::{FOUR_BIT_FLOATS, Job, LANES, Simd, Square, transpose_by_zips};

/// Methods that are one intrinsic.
macro_rules! direct {
    ($($method:ident($($arg:ident),+) = $set:ident.$intrinsic:ident;)*) => {$(
        #[inline(always)]
        fn $method(self, $($arg: __m512),+) -> __m512 {
            self.$set.$intrinsic($($arg),+)
        }
    )*};
}

// SAFETY: `V4::try_new` makes a value only after it has found AVX-512, and `transpose` passes
// lanes 0 to 15.
unsafe impl Simd for Avx512 {
    type Reg = __m512;
    // Of the 32 registers, 24 hold sums, and 11 loads feed 24 multiply-adds. A taller tile has more
    // rows than there are registers for their addresses, and a wider one waits on the cache.
    const TILE_ROWS: usize = 8;
    const TILE_VECTORS: usize = 3;

    #[inline(never)]
    fn run<J: Job>(self, job: J) -> J::Output {
        self.vectorize(
            #[inline(always)]
            || job.run(self),
        )
    }

    direct! {
        add(a, b) = avx512f._mm512_add_ps;
        sub(a, b) = avx512f._mm512_sub_ps;
        mul(a, b) = avx512f._mm512_mul_ps;
        div(a, b) = avx512f._mm512_div_ps;
        mul_add(a, b, c) = avx512f._mm512_fmadd_ps;
        and(a, b) = avx512dq._mm512_and_ps;
        xor(a, b) = avx512dq._mm512_xor_ps;
    }

    #[inline(always)]
    fn broadcast(self, x: f32) -> __m512 {
        self.avx512f._mm512_set1_ps(x)
    }

    #[inline(always)]
    fn shl(self, a: __m512, bits: i32) -> __m512 {
        cast(self.avx512f._mm512_sll_epi32(cast(a), self.sse2._mm_cvtsi32_si128(bits)))
    }

    #[inline(always)]
    fn if_less(self, a: __m512, b: __m512, yes: __m512, no: __m512) -> __m512 {
        self.avx512f._mm512_mask_blend_ps(
            self.avx512f._mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b),
            no,
            yes,
        )
    }

    #[inline(always)]
    fn low_bytes(self, a: __m512) -> [i8; LANES] {
        cast(self.avx512f._mm512_cvtepi32_epi8(cast(a)))
    }

    #[inline(always)]
    fn shr(self, a: __m512, bits: i32) -> __m512 {
        cast(self.avx512f._mm512_srl_epi32(cast(a), self.sse2._mm_cvtsi32_si128(bits)))
    }

    #[inline(always)]
    fn widen_four_bits(self, a: __m512) -> __m512 {
        self.avx512f._mm512_permutexvar_ps(cast(a), cast(FOUR_BIT_FLOATS))
    }

    #[inline(always)]
    fn widen_f16(self, halves: [u16; LANES]) -> __m512 {
        self.avx512f._mm512_cvtph_ps(cast(halves))
    }

    #[inline(always)]
    fn widen_bf16(self, halves: [u16; LANES]) -> __m512 {
        self.shl(cast(self.avx512f._mm512_cvtepu16_epi32(cast(halves))), 16)
    }

    /// Works on 8 lanes at a time. Rows `i` and `i + 8` share a register, which the loads arrange,
    /// so that no shuffle has to cross its middle.
    #[inline(always)]
    fn transpose(self, square: &Square, mut each: impl FnMut(usize, __m512)) {
        /// Interleaves two vectors within each half. An entry picks one of the two vectors' 32 lanes.
        const ZIP: [[u32; LANES]; 2] = [
            [0, 16, 1, 17, 2, 18, 3, 19, 8, 24, 9, 25, 10, 26, 11, 27],
            [4, 20, 5, 21, 6, 22, 7, 23, 12, 28, 13, 29, 14, 30, 15, 31],
        ];
        let f = self.avx512f;
        // The bound is hidden from the compiler so that this stays a loop, and the two halves' loads
        // cannot be merged. The masks change no value, and spare bounds checks.
        for half in 0..std::hint::black_box(2) & 3 {
            let half = half & 1;
            let mut rows = [self.broadcast(0.0); 8];
            for (i, row) in rows.iter_mut().enumerate() {
                let low = square[i].as_chunks::<32>().0[half];
                let high = square[i + 8].as_chunks::<32>().0[half];
                let low = f._mm512_castps256_ps512(cast(low));
                *row = self.avx512dq._mm512_insertf32x8::<1>(low, cast(high));
            }
            let columns = transpose_by_zips(
                rows,
                #[inline(always)]
                |a, b| {
                    [
                        f._mm512_permutex2var_ps(a, cast(ZIP[0]), b),
                        f._mm512_permutex2var_ps(a, cast(ZIP[1]), b),
                    ]
                },
            );
            for (lane, &column) in columns.iter().enumerate() {
                each(8 * half + lane, column);
            }
        }
    }
}
