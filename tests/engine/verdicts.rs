//! What a verification says beyond the wrong site: whether a pass means anything, and the cause.

use half::bf16;
use residuum::{
    Model, Site,
    SiteKind::{self, *},
    reference::{Dump, Precision, Report, Verdict, forward, verify, verify_against},
};

use crate::{
    common::{Checkpoint, Random, Spec, assert_mentions, refusal},
    verification::{dump_with_hook, singles},
};

const TOKENS: [u32; 12] = [3, 14, 15, 9, 26, 5, 35, 8, 7, 32, 38, 4];

/// Dumps `engine`, with a hook on each value, as an implementation of `model`.
fn dump_of(
    model: &Model,
    engine: &Model,
    is_dumped: fn(SiteKind) -> bool,
    hook: impl Fn(Site, &mut f64),
) -> Dump {
    dump_with_hook(
        model,
        engine,
        &TOKENS,
        |site| is_dumped(site.kind()),
        |site, rows| {
            rows.iter_mut().flat_map(|row| row.iter_mut()).for_each(|x| hook(site, x));
        },
    )
}

fn with_fault(name: &str, is_dumped: fn(SiteKind) -> bool, plant: fn(&mut Checkpoint)) -> Report {
    let mut checkpoint = Checkpoint::tiny(name);
    let model = checkpoint.load().unwrap();
    plant(&mut checkpoint);
    let dump = dump_of(&model, &checkpoint.load().unwrap(), is_dumped, |_, _| {});
    verify_against(&dump, Precision::F32).unwrap()
}

#[test]
fn the_usual_mistakes_are_named_from_every_site_and_from_the_stream_alone() {
    type Case = (&'static str, fn(&mut Checkpoint), &'static str);
    let cases: [Case; 5] = [
        ("gpt2-relu", |c| c.config["layer_norm_epsilon"] = 1e-3.into(), "epsilon is 1e-3"),
        ("gpt2-relu", |c| c.config["activation_function"] = "gelu".into(), "exact GELU, not ReLU"),
        ("qwen2", |c| c.config["rope_parameters"]["rope_theta"] = 5e4.into(), "base is 50000,"),
        (
            "qwen2",
            |c| c.edit("model.layers.1.self_attn.v_proj.bias", |bias| bias.fill(0.0)),
            "v_proj",
        ),
        ("mistral-window", |c| c.config["sliding_window"] = 2.into(), "sees 2 keys"),
    ];
    for (name, plant, cause) in cases {
        let choices: [fn(SiteKind) -> bool; 2] = [|_| true, |kind| kind == ResidPost];
        for is_dumped in choices {
            let report = with_fault(name, is_dumped, plant);
            let causes = &report.fault.as_ref().expect(cause).causes;
            assert!(causes.first().is_some_and(|first| first.contains(cause)), "{cause}: {report}");
        }
    }
}

#[test]
fn a_fault_is_given_with_its_weights_its_heads_and_the_layers_that_repeat_it() {
    let spec = Spec::tiny("gpt2");
    let (model, mut checkpoint) = (spec.model(), spec.checkpoint());
    for layer in 0..spec.layers {
        checkpoint.edit(&format!("h.{layer}.attn.c_attn.bias"), |bias| {
            bias[2 * spec.d_model + 2 * spec.d_head] += 0.5;
        });
    }
    let dump = dump_of(&model, &checkpoint.load().unwrap(), |_| true, |_, _| {});
    let report = verify_against(&dump, Precision::F32).unwrap();
    assert_mentions(
        &report.to_string(),
        &["blocks.0.attn.hook_v", "in head 2", "every layer from 0 to 2", "h.0.attn.c_attn"],
    );
}

#[test]
fn a_factor_of_one_per_cent_is_found_under_products_in_bf16() {
    let model = Spec { dtype: "BF16", ..Spec::tiny("llama") }.model();
    for (factor, expected) in [(1.0, None), (1.01, Some(V.at(1)))] {
        let dump = dump_of(
            &model,
            &model,
            |kind| matches!(kind, ResidPre | ResidMid | V | Z),
            |site, x| {
                *x *= if site == V.at(1) { factor } else { 1.0 };
                if matches!(site.kind(), Q | K | V | Z | AttnOut | MlpPre | MlpPost | MlpOut) {
                    *x = bf16::from_f64(*x).to_f64();
                }
            },
        );
        let report = verify_against(&dump, "products=bf16".parse().unwrap()).unwrap();
        assert_eq!(report.first_divergence().and_then(|check| check.site), expected, "{report}");
    }
}

#[test]
fn a_smaller_epsilon_is_found_under_products_in_bf16_unless_the_norms_are_rounded_too() {
    let mut checkpoint = Spec { dtype: "BF16", ..Spec::tiny("llama") }.checkpoint();
    checkpoint.config["rms_norm_eps"] = 1e-5.into();
    let model = checkpoint.load().unwrap();
    checkpoint.config["rms_norm_eps"] = 1e-6.into();
    let is_dumped = |kind| matches!(kind, ResidPre | AttnNormed);
    let check = |dump| verify_against(&dump, "products=bf16".parse().unwrap()).unwrap();
    let report = check(dump_of(&model, &checkpoint.load().unwrap(), is_dumped, |_, _| {}));
    assert_mentions(&report.to_string(), &["blocks.0.attn.hook_in", "epsilon is 1e-6"]);

    let rounded = dump_of(&model, &model, is_dumped, |site, x| {
        *x = if site.kind() == AttnNormed { bf16::from_f64(*x).to_f64() } else { *x };
    });
    assert_eq!(check(rounded).first_divergence(), None);
}

#[test]
fn a_dump_that_could_hide_a_large_fault_is_inconclusive_and_says_what_to_add() {
    let model = Spec::tiny("llama").model();
    let only_logits = dump_of(&model, &model, |_| false, |_, _| {});
    let [fine, coarse] = [Precision::F32, Precision::Bf16]
        .map(|precision| verify_against(&only_logits, precision).unwrap());
    assert!(fine.ok() && fine.resolution < 1e-3, "{fine}");
    assert_eq!(coarse.verdict(), Verdict::Inconclusive, "{coarse}");
    assert_mentions(&coarse.to_string(), &["could hide", "Add blocks."]);

    for (tokens, position) in [(&[3][..], 0), (&[3, 3, 3], 2), (&[3, 4, 5], 0)] {
        let mut dump = dump_with_hook(&model, &model, tokens, |_| false, |_, _| {});
        dump.check_only_positions(&[position]).unwrap();
        let report = verify_against(&dump, Precision::F32).unwrap();
        assert_mentions(&report.to_string(), &["Inconclusive", "different tokens"]);
    }
}

#[test]
fn steps_after_the_last_site_are_not_called_sound_unless_they_are_left_out_by_name() {
    let (model, site) = (Spec::tiny("llama").model(), ResidPost.at(0));
    let mut dump = Dump::new(&model, &TOKENS).unwrap();
    dump.insert(site, model.trace(&TOKENS).unwrap().activations(site).unwrap()).unwrap();
    assert_eq!(verify_against(&dump, Precision::F32).unwrap().verdict(), Verdict::Inconclusive);
    dump.check_only_layers(&[0]).unwrap();
    assert!(verify_against(&dump, Precision::F32).unwrap().ok());
    dump.check_only_layers(&[1]).unwrap();
    assert_mentions(&refusal(verify_against(&dump, Precision::F32)), &["these layers"]);
    // The last layer's output may show only in the logits.
    dump.insert_logits(model.logits(&TOKENS).unwrap()).unwrap();
    dump.check_only_layers(&[1, 2]).unwrap();
    assert!(verify_against(&dump, Precision::F32).unwrap().ok());
}

#[test]
fn another_choice_of_experts_is_a_fault_only_if_rounding_cannot_explain_it() {
    let is_wrong = |checkpoint: &Checkpoint, precision| {
        let model = checkpoint.load().unwrap();
        let tokens = TOKENS.map(|token| token % model.dims().vocab as u32);
        let mut dump = Dump::new(&model, &tokens).unwrap();
        let engine = |site, rows: &mut [&mut [f64]]| {
            if site == Routing.at(0) {
                rows[5].rotate_left(1);
            } else if site == MlpOut.at(0) || site == MlpNormed.at(0) {
                dump.insert(site, singles(&rows.concat())).unwrap();
            }
        };
        forward(&model, &tokens, engine).unwrap();
        verify_against(&dump, precision).unwrap().fault.is_some()
    };
    let mut checkpoint = Checkpoint::read("tests/reference/families/mixtral".as_ref());
    assert!(is_wrong(&checkpoint, Precision::Bf16));
    // The three experts now differ only in one small weight of the router.
    checkpoint.edit("model.layers.0.block_sparse_moe.gate.weight", |weights| {
        let first = weights[..weights.len() / 3].to_vec();
        for (expert, row) in weights.chunks_mut(first.len()).enumerate() {
            row.copy_from_slice(&first);
            row[0] = 1e-3 * expert as f32;
        }
    });
    assert!(is_wrong(&checkpoint, Precision::F32) && !is_wrong(&checkpoint, Precision::Bf16));
}

#[test]
fn the_last_row_of_logits_is_enough_in_f32() {
    let model = Spec::tiny("llama").model();
    let logits = forward(&model, &TOKENS, |_, _| {}).unwrap();
    for (position, verdict) in [(11, Verdict::Sound), (10, Verdict::Wrong)] {
        let mut dump = Dump::new(&model, &TOKENS).unwrap();
        dump.insert_logits(singles(&logits[position])).unwrap();
        assert_eq!(verify_against(&dump, Precision::F32).unwrap().verdict(), verdict);
    }
}

#[test]
fn a_long_prompt_is_checked_in_parts_with_the_same_figures_in_a_small_budget() {
    let spec = Spec { context: 2000, ..Spec::tiny("llama") };
    let (model, tokens) = (spec.model(), Random::new(0).tokens(300, spec.vocab));
    let [whole, small] =
        [1 << 30, 12 << 20].map(|bytes| verify(&model.with_memory(bytes), &tokens).unwrap());
    assert!(whole.ok() && small.ok() && small.checks.len() < whole.checks.len(), "{whole}{small}");
    assert_eq!(whole.logit_error(), small.logit_error());
    assert_mentions(&refusal(verify(&model.with_memory(12 << 20), &[1; 2000])), &["2000 tokens"]);
}
