//! Rotary position embedding.

use std::sync::OnceLock;

use super::{
    Kernels,
    simd::{Job, Simd, Vector},
};

/// Positions in one block of the table.
const BLOCK: usize = 64;

/// Turns dimensions `i` and `i + n` of a head, for each of `n` frequencies, by the position times
/// the frequency. Later dimensions are left alone.
#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    frequencies: Vec<f64>,
    /// Filled on first use, since a context may be a million positions long.
    blocks: Vec<OnceLock<Box<[f32]>>>,
}

impl Rotary {
    pub fn new(frequencies: Vec<f64>, context: usize) -> Self {
        Self { frequencies, blocks: vec![OnceLock::new(); context.div_ceil(BLOCK)] }
    }

    pub(super) fn pairs(&self) -> usize {
        self.frequencies.len()
    }

    /// The cosines and sines for a position: evaluated in `f64` by the `libm` crate, which is the
    /// same code on every platform, and rounded once.
    pub(super) fn table(&self, position: usize) -> (&[f32], &[f32]) {
        let (block, n) = (position / BLOCK, self.frequencies.len());
        let table = self.blocks[block].get_or_init(|| {
            let rows = (block * BLOCK..(block + 1) * BLOCK).flat_map(|position| {
                let angles =
                    self.frequencies.iter().map(move |frequency| position as f64 * frequency);
                angles.clone().map(libm::cos).chain(angles.map(libm::sin))
            });
            rows.map(|value| value as f32).collect()
        });
        table[position % BLOCK * 2 * n..][..2 * n].split_at(n)
    }

    #[inline(always)]
    pub(super) fn rotate<S: Simd>(&self, simd: S, position: usize, head: &mut [f32]) {
        #[inline(always)]
        fn turn<S: Simd>([x, y, cos, sin]: [Vector<S>; 4]) -> [Vector<S>; 2] {
            [x.mul_add(cos, -(y * sin)), y.mul_add(cos, x * sin)]
        }
        let (cos, sin) = self.table(position);
        let (x, y) = head[..2 * cos.len()].split_at_mut(cos.len());
        let (x, y, cos, sin) =
            (x.as_chunks_mut(), y.as_chunks_mut(), cos.as_chunks(), sin.as_chunks());
        for (((x, y), cos), sin) in x.0.iter_mut().zip(y.0).zip(cos.0).zip(sin.0) {
            let turned = turn([simd.load(x), simd.load(y), simd.load(cos), simd.load(sin)]);
            (*x, *y) = (turned[0].line(), turned[1].line());
        }
        if !cos.1.is_empty() {
            let turned = turn([
                simd.load_part(x.1, 0.0),
                simd.load_part(y.1, 0.0),
                simd.load_part(cos.1, 0.0),
                simd.load_part(sin.1, 0.0),
            ]);
            turned[0].store_part(x.1);
            turned[1].store_part(y.1);
        }
    }
}

impl Kernels {
    /// Turns one head's vector as at a position.
    pub(crate) fn rotate(&self, rotary: &Rotary, position: usize, head: &mut [f32]) {
        self.backend.run(Rotate(rotary, position, head));
    }
}

struct Rotate<'a>(&'a Rotary, usize, &'a mut [f32]);

impl Job for Rotate<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        self.0.rotate(simd, self.1, self.2);
    }
}
