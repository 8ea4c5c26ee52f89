//! Verification passes sound implementations, and names the site of each planted fault.

use std::collections::BTreeMap;

use residuum::{
    Model, Site,
    SiteKind::{self, *},
    reference::{Dump, Precision, Report, Verdict, forward, verify, verify_against},
};

use crate::common::{
    Checkpoint, Spec, Tensor, assert_mentions, refusal, safetensors,
    strategies::{for_each_family, tokens},
};

/// The prompt of the dumps in `tests/fixtures/dumps`, which are PyTorch's.
const TOKENS: [u32; 5] = [3, 14, 15, 9, 26];

pub fn singles(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&x| x as f32).collect()
}

/// Dumps some sites and the logits of `engine`, with a hook in it, as an implementation of `model`.
pub fn dump_with_hook(
    model: &Model,
    engine: &Model,
    tokens: &[u32],
    is_dumped: impl Fn(Site) -> bool,
    mut hook: impl FnMut(Site, &mut [&mut [f64]]),
) -> Dump {
    let mut dump = Dump::new(model, tokens).unwrap();
    let logits = forward(engine, tokens, |site, rows| {
        hook(site, rows);
        if is_dumped(site) {
            dump.insert(site, singles(&rows.concat())).unwrap();
        }
    });
    dump.insert_logits(singles(&logits.unwrap().concat())).unwrap();
    dump
}

/// Checks `faulty`, with a hook in it, as an implementation of `model` that reports some sites.
fn check(
    model: &Model,
    faulty: &Model,
    reported: impl Fn(SiteKind) -> bool,
    hook: impl FnMut(Site, &mut [&mut [f64]]),
) -> Report {
    let is_dumped = |site: Site| reported(site.kind()) && model.sites().contains(&site);
    verify_against(&dump_with_hook(model, faulty, &TOKENS, is_dumped, hook), Precision::F32)
        .unwrap()
}

fn wrong(report: &Report) -> Vec<String> {
    report
        .checks
        .iter()
        .filter(|check| check.verdict == Verdict::Wrong)
        .map(|check| check.name())
        .collect()
}

fn with_fault(name: &str, plant: impl FnOnce(&mut Checkpoint)) -> Report {
    let mut checkpoint = Checkpoint::tiny(name);
    let model = checkpoint.load().unwrap();
    plant(&mut checkpoint);
    check(&model, &checkpoint.load().unwrap(), |_| true, |_, _| {})
}

#[test]
fn the_engine_passes_in_every_family() {
    for_each_family(3, tokens(1..=30), |model, tokens| {
        let report = verify(model, &tokens.fitted_to(model)).unwrap();
        assert_eq!(report.first_divergence(), None);
        assert_eq!(report.checks.len(), model.all_sites().len() + 1);
        assert!(report.logit_error().unwrap() < 3e-5 && report.residual_error.unwrap() < 3e-5);
    });
}

#[test]
fn pytorchs_dumps_pass_at_their_precision_and_at_no_higher_one() {
    for (name, precision) in [
        ("gpt2-relu", Precision::F32),
        ("neox-parallel", Precision::F32),
        ("qwen3", Precision::F32),
        ("neox-parallel", Precision::F16),
        ("qwen3", Precision::Bf16),
    ] {
        let path = format!("tests/fixtures/dumps/{name}-{precision}.safetensors");
        let model = Checkpoint::tiny(name).load().unwrap();
        let dump = Dump::read(&model, &TOKENS, &path).unwrap();
        assert_eq!(verify_against(&dump, precision).unwrap().first_divergence(), None, "{name}");
        assert_eq!(dump.precision(), precision);

        // People often convert their tensors before they save them.
        let bytes = std::fs::read(&path).unwrap();
        let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let widened = file.iter().map(|(name, tensor)| {
            let (dtype, shape) = (format!("{:?}", tensor.dtype()), tensor.shape().to_vec());
            (name, shape.clone(), Tensor { dtype, shape, bytes: tensor.data().into() }.values())
        });
        let dump = read(&model, &TOKENS, &Vec::from_iter(widened)).unwrap();
        assert_eq!(dump.precision(), precision);
        assert_eq!(verify_against(&dump, precision).unwrap().first_divergence(), None, "{name}");
        let is_f32 = precision == Precision::F32;
        assert_eq!(verify_against(&dump, Precision::F32).unwrap().ok(), is_f32);
    }
}

#[test]
fn exact_gelu_for_the_tanh_form_is_found_at_the_neurons() {
    let [model, faulty] =
        ["gelu_new", "gelu"].map(|activation| Spec { activation, ..Spec::tiny("gpt2") }.model());
    let expected: Vec<_> = (0..3).map(|layer| MlpPost.at(layer).to_string()).collect();
    assert_eq!(wrong(&check(&model, &faulty, |_| true, |_, _| {})), expected);
    // With fewer sites, it shows at the first one after the fault.
    let sparse = check(&model, &faulty, |kind| kind == ResidPre, |_, _| {});
    assert_eq!(wrong(&sparse)[0], "blocks.1.hook_resid_pre");
}

#[test]
fn a_wrong_epsilon_is_found_after_the_first_norm() {
    let report =
        with_fault("gpt2-relu", |checkpoint| checkpoint.config["layer_norm_epsilon"] = 1e-6.into());
    assert_eq!(wrong(&report)[0], "blocks.0.attn.hook_q");
}

#[test]
fn a_transposed_matrix_is_the_one_wrong_site_and_the_rest_is_downstream() {
    let report = with_fault("gpt2-relu", |checkpoint| {
        let name = checkpoint.tensors.keys().find(|name| name.ends_with("h.1.attn.c_proj.weight"));
        checkpoint.edit(&name.unwrap().clone(), |values| {
            let n = values.len().isqrt();
            (0..n).for_each(|i| (0..i).for_each(|j| values.swap(i * n + j, j * n + i)));
        });
    });
    assert_eq!(wrong(&report), ["blocks.1.hook_attn_out"]);
    let logits = report.checks.last().unwrap();
    assert!(logits.verdict == Verdict::Downstream && logits.error > 0.01);
    assert_eq!(report.checks[0].verdict, Verdict::Sound);
}

#[test]
fn interleaved_rotary_is_found_at_the_pattern() {
    // Turning neighbours is turning halves, once each head's even dimensions are put first.
    let (spec, mut patterns) = (Spec::tiny("qwen2"), Vec::new());
    let model = spec.model();
    forward(&model, &TOKENS, |site, rows| match site.kind() {
        Q | K => rows.iter_mut().flat_map(|row| row.chunks_mut(spec.d_head)).for_each(|head| {
            let order = (0..head.len()).step_by(2).chain((1..head.len()).step_by(2));
            let moved: Vec<f64> = order.map(|i| head[i]).collect();
            head.copy_from_slice(&moved);
        }),
        Pattern => patterns.push(rows.iter().map(|row| row.to_vec()).collect::<Vec<_>>()),
        _ => {}
    })
    .unwrap();
    let report = check(
        &model,
        &model,
        |_| true,
        |site, rows| {
            if let (Pattern, Some(layer)) = (site.kind(), site.layer()) {
                rows.iter_mut()
                    .zip(&patterns[layer])
                    .for_each(|(row, new)| row.copy_from_slice(new));
            }
        },
    );
    assert_eq!(wrong(&report), [0, 1, 2].map(|layer| Pattern.at(layer).to_string()));
}

#[test]
fn a_mask_off_by_one_is_found_at_the_pattern_or_else_at_z() {
    let [model, faulty] = [3, 4].map(|window| Spec { window, ..Spec::tiny("mistral") }.model());
    let report = check(&model, &faulty, |_| true, |_, _| {});
    assert_eq!(wrong(&report)[0], "blocks.0.attn.hook_pattern");
    assert!(report.first_divergence().unwrap().position >= 3);
    assert_eq!(
        wrong(&check(&model, &faulty, |kind| kind != Pattern, |_, _| {}))[0],
        "blocks.0.attn.hook_z"
    );

    let peeks = check(
        &model,
        &model,
        |_| true,
        |site, rows| {
            if site == Pattern.at(1) {
                (rows[0][0], rows[0][1]) = (0.5, 0.5);
            }
        },
    );
    assert_eq!(wrong(&peeks), ["blocks.1.attn.hook_pattern"]);
}

#[test]
fn a_nan_in_a_dump_is_wrong_and_one_in_the_weights_is_an_error() {
    let mut checkpoint = Spec::tiny("gpt2").checkpoint();
    let model = checkpoint.load().unwrap();
    for bad in [f64::NAN, -f64::NAN, f64::INFINITY] {
        let plant = |site, rows: &mut [&mut [f64]]| {
            if site == V.at(1) {
                rows[2][0] = bad
            }
        };
        assert_eq!(wrong(&check(&model, &model, |_| true, plant))[0], "blocks.1.attn.hook_v");
    }
    checkpoint.edit("h.1.mlp.c_fc.weight", |values| values[7] = f32::NAN);
    assert_mentions(
        &refusal(verify(&checkpoint.load().unwrap(), &TOKENS)),
        &["blocks.1.mlp.hook_pre", "NaN"],
    );
}

fn read(
    model: &Model,
    tokens: &[u32],
    tensors: &[(&str, Vec<usize>, Vec<f32>)],
) -> residuum::Result<Dump> {
    let tensor = |(name, shape, values): &(&str, Vec<usize>, Vec<f32>)| {
        (name.to_string(), Tensor::new("F32", shape.clone(), values.clone()))
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, safetensors(&tensors.iter().map(tensor).collect::<BTreeMap<_, _>>(), 1))
        .unwrap();
    Dump::read(model, tokens, &file)
}

#[test]
fn a_pattern_is_read_in_either_order_even_with_as_many_heads_as_tokens() {
    let (model, site) = (Spec::tiny("gpt2").model(), Pattern.at(0));
    for len in [4, 5] {
        let trace = model.trace(&TOKENS[..len]).unwrap();
        let by_query = trace.activations(site).unwrap().as_slice().to_vec();
        let by_head = (0..4).flat_map(|head| by_query.chunks(len).skip(head).step_by(4)).flatten();
        let by_head: Vec<f32> = by_head.copied().collect();
        for (shape, values) in [(vec![len, 4, len], by_query), (vec![1, 4, len, len], by_head)] {
            let dump = read(&model, &TOKENS[..len], &[(&site.to_string(), shape, values)]).unwrap();
            assert_eq!(verify_against(&dump, Precision::F32).unwrap().first_divergence(), None);
        }
    }
}

#[test]
fn a_dump_that_does_not_fit_is_refused_with_the_cause() {
    let model = Spec::tiny("gpt2").model();
    let one = |name, shape: &[usize]| (name, shape.to_vec(), vec![0.0; shape.iter().product()]);
    for (tensor, cause) in [
        (one("logits", &[4, 45]), ["logits", "[4, 45]", "[5, 45]"]),
        (one("logits", &[2, 5, 45]), ["logits", "[2, 5, 45]", "5 tokens"]),
        (one("blocks.0.attn.hook_z", &[4, 5, 12]), ["hook_z", "[4, 5, 12]", "[5, 4, 12]"]),
        (one("blocks.3.hook_mlp_out", &[5, 48]), ["blocks.3.hook_mlp_out", "3 layers", "no"]),
        (one("hidden_states", &[5, 48]), ["no tensor", "logits", "hook_z"]),
    ] {
        assert_mentions(&refusal(read(&model, &TOKENS, &[tensor])), &cause);
    }
    let twice = [one("logits", &[5, 45]), ("lm_head", vec![45], vec![1.0; 45])];
    assert_mentions(&refusal(read(&model, &TOKENS, &twice)), &["lm_head", "logits", "differ"]);
    let extra =
        read(&model, &TOKENS, &[one("logits", &[5, 45]), one("ln_final.hook_scale", &[5, 1])]);
    assert_mentions(&extra.unwrap().warnings()[0], &["ln_final.hook_scale", "not checked"]);
    assert_mentions(
        &refusal(verify_against(&Dump::new(&model, &TOKENS).unwrap(), Precision::F32)),
        &["no activations"],
    );
}

#[test]
fn the_rounding_of_a_gated_mlps_second_projection_is_no_fault_behind_a_large_gate() {
    let spec =
        crate::common::Spec { layers: 1, variant: false, ..crate::common::Spec::tiny("llama") };
    let mut checkpoint = spec.checkpoint();
    // The first neuron's gate is huge, and its other input nearly cancels at some positions.
    checkpoint.edit("layers.0.mlp.gate_proj.weight", |weights| {
        weights[..spec.d_model].iter_mut().for_each(|weight| *weight *= 1e5);
    });
    let tokens = crate::common::Random::new(0).tokens(200, spec.vocab);
    let report = residuum::reference::verify(&checkpoint.load().unwrap(), &tokens).unwrap();
    assert!(report.ok(), "{report}");
}
