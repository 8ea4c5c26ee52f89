//! The kernels on a caller's own slices: what they give, and the lengths that they refuse.

use super::{Random, back_ends, bits, everywhere};
use crate::kernels::{
    Activation, CausalAttention, Epilogue, Kernels, KeyValues, Layout, Norm, Rotary, Weights, bf16,
    f16,
};

#[test]
fn an_epilogue_is_a_bias_then_an_activation_then_a_gate_at_any_width_and_alignment() {
    let mut random = Random::new(6);
    for (rows, inputs, outputs) in [(1, 9, 16), (3, 300, 21), (40, 33, 48), (40, 33, 50)] {
        let [input, stored, bias, gate] =
            [rows * inputs, inputs * outputs, outputs, rows * outputs + 1]
                .map(|len| random.floats(len, 1.0));
        let weights = Weights::of(&stored, Layout::OutIn, inputs, outputs).unwrap();
        let (activation, gate) = (Activation::Silu, &gate[1..]);
        for kernels in back_ends() {
            let mut expected = vec![0.0; rows * outputs];
            kernels.matmul(&input, weights, Epilogue::default(), &mut expected).unwrap();
            expected.iter_mut().zip(bias.iter().cycle()).for_each(|(sum, bias)| *sum += bias);
            kernels.activate(activation, &mut expected);
            expected.iter_mut().zip(gate).for_each(|(value, gate)| *value *= gate);

            let epilogue =
                Epilogue { bias: Some(&bias), activation: Some(activation), gate: Some(gate) };
            let mut found = vec![7.0; rows * outputs + 2];
            kernels.matmul(&input, weights, epilogue, &mut found[1..=rows * outputs]).unwrap();
            assert_eq!(found, [&[7.0], &expected[..], &[7.0]].concat());
        }
    }
}

#[test]
fn weights_of_each_type_give_the_same_product() {
    let values = [1.0, -2.5, 0.25, 4.0, 0.0, 3.0];
    let (halves, brains) = (values.map(f16::from_f32), values.map(bf16::from_f32));
    for weights in [
        Weights::of(&values, Layout::OutIn, 3, 2),
        Weights::of(&halves, Layout::OutIn, 3, 2),
        Weights::of(&brains, Layout::OutIn, 3, 2),
    ] {
        let (kernels, mut out) = (Kernels::default(), [0.0; 2]);
        kernels.matmul(&[1.0, 2.0, 4.0], weights.unwrap(), Epilogue::default(), &mut out).unwrap();
        assert_eq!(out, [-3.0, 16.0]);
    }
}

#[test]
fn attention_in_pieces_has_the_bits_of_attention_at_once_and_of_its_parts() {
    let (mut random, len, d_head) = (Random::new(7), 70, 20);
    let rotary = Rotary::new(10_000.0, 12, len).unwrap();
    let (width, kv_width) = (6 * d_head, 2 * d_head);
    let [queries, keys, values] =
        [width, kv_width, kv_width].map(|width| random.floats(len * width, 1.0));
    for window in [len, 21] {
        let unrotated = CausalAttention::new(6, 2, d_head).unwrap().window(window).unwrap();
        let layer = unrotated.rotary(&rotary).unwrap();
        everywhere(|kernels| {
            let [mut whole, mut found] = [(); 2].map(|()| vec![0.0; len * width]);
            kernels.attend(&layer, [&queries, &keys, &values], None, &mut whole).unwrap();

            let mut past = KeyValues::default();
            for rows in [0..5, 5..6, 6..40, 17..33, 33..34, 34..len] {
                past.truncate(rows.start);
                let of = |width: usize| rows.start * width..rows.end * width;
                let new = [&queries[of(width)], &keys[of(kv_width)], &values[of(kv_width)]];
                kernels.attend(&layer, new, Some(&mut past), &mut found[of(width)]).unwrap();
            }
            assert_eq!(bits(&found), bits(&whole));

            let [mut queries, mut keys] = [&queries, &keys].map(Vec::clone);
            for (rows, width) in [(&mut queries, width), (&mut keys, kv_width)] {
                for (position, row) in rows.chunks_mut(width).enumerate() {
                    kernels.rotate(&rotary, position, d_head, row).unwrap();
                }
            }
            kernels.attend(&unrotated, [&queries, &keys, &values], None, &mut found).unwrap();
            assert_eq!(bits(&found), bits(&whole));
            whole
        });
    }
}

#[test]
fn a_softmax_is_that_of_f64() {
    let logits = Random::new(8).floats(77, 9.0);
    let found = everywhere(|kernels| {
        let mut values = logits.clone();
        kernels.softmax(&mut values);
        values
    });
    let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    for (&logit, &found) in logits.iter().zip(&found) {
        assert!((f64::from(found) * total / f64::from(logit).exp() - 1.0).abs() < 3e-6);
    }
}

#[test]
fn every_wrong_length_is_an_error() {
    let (kernels, zeros) = (Kernels::default(), [0.0f32; 64]);
    let of = |len: usize| &zeros[..len];
    let out = |len: usize| vec![0.0; len];
    assert!(Weights::of(of(5), Layout::InOut, 2, 3).is_err());
    assert!(Weights::of(of(7), Layout::InOut, 2, 3).is_err());

    let weights = Weights::of(of(6), Layout::InOut, 2, 3).unwrap();
    let product = |[input, bias, gate, len]: [usize; 4]| {
        let epilogue = Epilogue { bias: Some(of(bias)), activation: None, gate: Some(of(gate)) };
        kernels.matmul(of(input), weights, epilogue, &mut out(len)).is_ok()
    };
    let (layer, rotary) = (CausalAttention::new(2, 1, 4).unwrap(), Rotary::new(1e4, 4, 2).unwrap());
    let attention = |[queries, keys, values, z]: [usize; 4]| {
        kernels.attend(&layer, [queries, keys, values].map(of), None, &mut out(z)).is_ok()
    };
    let norm = Norm::rms(vec![1.0; 4], 1e-5);
    let rows = |[input, len, heads, other]: [usize; 4]| {
        kernels.normalize(&norm, of(input), &mut out(len)).is_ok()
            && kernels.rotate(&rotary, 1, 4, &mut out(heads)).is_ok()
            && kernels.dot(of(3), of(other)).is_ok()
    };
    let calls: [(&dyn Fn([usize; 4]) -> bool, _); 3] =
        [(&product, [4, 3, 6, 6]), (&attention, [16, 8, 8, 16]), (&rows, [8, 8, 8, 3])];
    for (is_taken, lengths) in calls {
        assert!(is_taken(lengths));
        for (which, change) in (0..4).flat_map(|which| [(which, -1), (which, 1)]) {
            let mut wrong = lengths;
            wrong[which] = wrong[which].wrapping_add_signed(change);
            assert!(!is_taken(wrong), "{wrong:?}");
        }
    }

    assert!(!attention([24, 8, 8, 24]), "there are more queries than keys");
    assert!(kernels.rotate(&rotary, 2, 4, &mut out(4)).is_err());
    let mut past = KeyValues::default();
    kernels.attend(&layer, [8, 4, 4].map(of), Some(&mut past), &mut out(8)).unwrap();
    let other = CausalAttention::new(2, 2, 2).unwrap();
    assert!(kernels.attend(&other, [4, 4, 4].map(of), Some(&mut past), &mut out(4)).is_err());
    assert_eq!(past.len(), 1);
}
