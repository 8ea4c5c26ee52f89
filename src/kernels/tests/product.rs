//! The matrix product.

use half::{bf16, f16};

use super::{Random, UNDERFLOW, bits, everywhere, gamma};
use crate::{
    kernels::{Activation, Dtype, Epilogue, Layout, Matrix, Operand, Weights, matmul::DEPTH},
    reference::ExactSum,
};

/// `input · weights` on every back end, where `weights` is `[outputs][inputs]` and fits `dtype`.
fn product(input: &[f32], weights: &[Vec<f32>], dtype: Dtype, layout: Layout) -> Vec<f32> {
    let (outputs, inputs) = (weights.len(), weights[0].len());
    let stored = (0..inputs * outputs).flat_map(|at| {
        let weight = match layout {
            Layout::InOut => weights[at % outputs][at / outputs],
            Layout::OutIn => weights[at / inputs][at % inputs],
        };
        match dtype {
            Dtype::F32 => weight.to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(weight).to_le_bytes().to_vec(),
            Dtype::Bf16 => bf16::from_f32(weight).to_le_bytes().to_vec(),
            _ => panic!("{dtype} is not a type of float"),
        }
    });
    // The allocation ends where the weights do, so that a sanitizer sees any read past them.
    let offset = inputs % 4;
    let bytes: Box<[u8]> = std::iter::repeat_n(0, offset).chain(stored).collect();
    let weights = Weights::new(&bytes[offset..], dtype, layout, inputs, outputs).unwrap();
    everywhere(|kernels| {
        let packed = kernels.pack(weights);
        let [as_stored, packed_ahead] = [Operand::from(weights), (&packed).into()].map(|weights| {
            let mut out = vec![f32::NAN; input.len() / inputs * outputs];
            kernels.matmul(input, weights, Epilogue::default(), &mut out).unwrap();
            out
        });
        assert!(bits(&as_stored) == bits(&packed_ahead), "packing ahead changed a bit");
        as_stored
    })
}

/// The documented order of summation.
fn in_order(row: &[f32], column: &[f32]) -> f32 {
    let block = |(a, b): (&[f32], &[f32])| a.iter().zip(b).fold(0.0, |s, (a, b)| a.mul_add(*b, s));
    row.chunks(DEPTH).zip(column.chunks(DEPTH)).map(block).reduce(|a, b| a + b).unwrap()
}

#[test]
fn a_product_is_summed_in_the_stated_order_whatever_its_shape_storage_and_threads() {
    let mut random = Random::new(1);
    let heights = (1..=38).map(|rows| (rows, 30 + rows, 33));
    let edges =
        [(1, 1, 1), (1, 800, 150), (2, 515, 1700), (4, 256, 16), (7, 513, 530), (130, 259, 70)];
    for (case, (rows, inputs, outputs)) in heights.chain(edges).enumerate() {
        // Multiples of 1/64 below 2 are exact in all three types.
        let column =
            |_| random.floats(inputs, 2.0).iter().map(|x| (x * 64.0).trunc() / 64.0).collect();
        let weights: Vec<Vec<f32>> = (0..outputs).map(column).collect();
        let input = random.floats(rows * inputs, 1.0);
        let pairs = input.chunks(inputs).flat_map(|row| weights.iter().map(move |w| (row, w)));
        let expected: Vec<f32> = pairs.map(|(row, column)| in_order(row, column)).collect();
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads([1, 2, 7][case % 3]).build().unwrap();
        for dtype in [Dtype::F32, Dtype::F16, Dtype::Bf16] {
            for layout in [Layout::InOut, Layout::OutIn] {
                let found = pool.install(|| product(&input, &weights, dtype, layout));
                assert!(
                    bits(&found) == bits(&expected),
                    "{rows}×{inputs}×{outputs} {dtype:?} {layout:?}"
                );
            }
        }
    }
}

/// With 2 and 7 threads, the blocks of these sums are tasks of their own.
#[test]
fn a_deep_product_of_few_rows_adds_its_blocks_in_order_and_is_finished_once() {
    let mut random = Random::new(3);
    let (inputs, outputs) = (7 * DEPTH - 9, 150);
    let (stored, bias) = (random.floats(inputs * outputs, 1.0), random.floats(outputs, 1.0));
    let bytes = bytemuck::cast_slice(&stored);
    let weights = Weights::new(bytes, Dtype::F32, Layout::InOut, inputs, outputs).unwrap();
    for (rows, threads) in [(1, 2), (5, 2), (20, 7)] {
        let input = random.floats(rows * inputs, 1.0);
        let row = |row: usize| &input[row * inputs..][..inputs];
        let expected = (0..rows * outputs).map(|at| {
            let column: Vec<_> = stored[at % outputs..].iter().step_by(outputs).copied().collect();
            (in_order(row(at / outputs), &column) + bias[at % outputs]).max(0.0)
        });
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let found = everywhere(|kernels| {
            let epilogue =
                Epilogue { bias: Some(&bias), activation: Some(Activation::Relu), gate: None };
            let mut out = Matrix::default();
            pool.install(|| kernels.product(rows, row, weights, epilogue, &mut out));
            out.to_vec()
        });
        assert_eq!(found, expected.collect::<Vec<_>>());
    }
}

/// A term is rounded at most once for each later step of its block, and once for each later block.
/// So the error is at most `γ(depth + blocks − 1) · Σ|aᵢ·wᵢ|`, plus what each step underflows.
#[test]
fn a_product_keeps_its_error_bound_under_cancellation_and_among_subnormals() {
    let mut random = Random::new(2);
    let (inputs, outputs) = (1100usize, 19);
    for (scale, cancels) in [(1.0, false), (1e15, true), (1e-21, false), (1e-20, true)] {
        let mut vector = |sign: f32| {
            let mut values = random.floats(inputs, scale);
            for i in (0..inputs / 2 - 1).filter(|_| cancels) {
                values[inputs - 1 - i] = sign * values[i];
            }
            values
        };
        let weights: Vec<_> = (0..outputs).map(|_| vector(-1.0)).collect();
        let input: Vec<f32> = (0..5).flat_map(|_| vector(1.0)).collect();
        let mut rounded = 0;
        for (at, found) in
            product(&input, &weights, Dtype::F32, Layout::OutIn).into_iter().enumerate()
        {
            let (mut error, mut size) = (ExactSum::default(), ExactSum::default());
            for (&a, &w) in input[at / outputs * inputs..].iter().zip(&weights[at % outputs]) {
                error.add_product(a, w);
                size.add_product(a.abs(), w.abs());
            }
            error.add_product(found, -1.0);
            let roundings = DEPTH + inputs.div_ceil(DEPTH) - 1;
            let underflow = inputs as f64 * UNDERFLOW * (1.0 + gamma(roundings));
            assert!(error.to_f64().abs() <= gamma(roundings) * size.to_f64() + underflow);
            rounded += usize::from(error.to_f64() != 0.0 && found != 0.0);
        }
        assert!(rounded > 50, "at {scale:e}, results were flushed to zero or never rounded");
    }
}
