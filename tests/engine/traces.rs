//! Traces of changed runs, traces that keep little, and the bounds on a call.

use proptest::{arbitrary::any, collection::vec};
use residuum::{
    At, Error, Example, Experiment, Intervention, Keep, Logits, Metric, Run, SiteKind::*, Source,
    Target, control::Cancel,
};

use crate::common::{
    Random, Spec, assert_mentions,
    changes::{Action, Change},
    refusal,
    strategies::{changes, for_any_model, pick, tokens},
};

#[test]
fn a_changed_trace_resumes_with_the_bits_of_a_full_pass_under_all_the_changes() {
    let round = (changes(), changes(), any::<bool>(), [pick(), pick(), pick()]);
    for_any_model(vec(round, 1..=6), |model, trace, donor, rounds| {
        for (recorded, added, undoes, [extra, keep, site]) in rounds {
            let [mut recorded, added] = [recorded, added].map(|changes| changes.fitted_to(donor));
            // A trace cannot keep a closure.
            recorded.retain(|change| change.action != Action::Closure);
            let undone = recorded.first().filter(|_| undoes).map(|change| change.site);
            let extra = extra.of(&model.all_sites());
            let keeps = [Keep::default(), Keep::default().and([extra]), Keep::only([extra])];
            let keep = &keeps[keep.below(3)];

            let first = Run::resume(trace)
                .with_all(recorded.iter().map(|change| change.intervention(donor)));
            let changed = model.record(first, keep).unwrap();
            let resumed = undone.into_iter().fold(Run::resume(&changed), Run::undo);
            let is_undone = |change: &Change| {
                undone.is_some_and(|site| site.is_same_as(change.site, model.dims()))
            };
            let holding = recorded.iter().filter(|change| !is_undone(change));
            let full =
                Run::new(trace.tokens()).with_all(holding.map(|change| change.intervention(donor)));

            let site = site.of(&model.all_sites());
            let [resumed, full] = [resumed, full].map(|run| {
                let run = run.with_all(added.iter().map(|change| change.intervention(donor)));
                model.run(run.read(site).logits(Logits::All)).unwrap()
            });
            let what = format!("{recorded:?} less {undone:?}, then {added:?}, keeping {keep:?}");
            assert_eq!(resumed.logits(), full.logits(), "{what}");
            assert_eq!(resumed.reads(), full.reads(), "{site} under {what}");
        }
    });
}

#[test]
fn a_run_on_other_tokens_takes_from_a_trace_only_what_is_the_same() {
    let more = (tokens(1..=5), [pick(), pick(), pick()]);
    for_any_model(more, |model, trace, other, (added, sites)| {
        let added = added.fitted_to(model);
        let longer = [trace.tokens(), &added].concat();
        for (tokens, site) in [other.tokens(), &longer, &longer[..1]].into_iter().zip(sites) {
            let site = site.of(&model.all_sites());
            let [resumed, full] = [Run::resume_on(trace, tokens), Run::new(tokens)]
                .map(|run| model.run(run.read(site).logits(Logits::All)).unwrap());
            assert_eq!(
                (resumed.logits(), resumed.reads()),
                (full.logits(), full.reads()),
                "{site}"
            );
        }
        let work = model.run(Run::resume_on(trace, &longer).logits(Logits::All)).unwrap().work();
        assert_eq!(work.rows as usize, added.len() * model.dims().layers);
    });
}

#[test]
fn a_trace_keeps_what_it_is_asked_to_and_recomputes_the_rest() {
    let model = Spec::tiny("llama").model();
    let tokens = [5, 17, 42, 8];
    let whole = model.trace(&tokens).unwrap();
    let small = model.record(Run::new(&tokens), &Keep::only([Z.at(1)])).unwrap();
    assert_eq!(small.bytes(), size_of_val(whole.activations(Z.at(1)).unwrap().as_slice()));
    for site in model.all_sites() {
        assert_eq!(small.activations(site).unwrap(), whole.activations(site).unwrap(), "{site}");
    }
}

#[test]
fn a_trace_under_a_closure_can_be_read_but_nothing_is_recomputed_without_the_closure() {
    let model = Spec::tiny("gpt2").model();
    let ones = Intervention::custom(Z.at(0), |_, z| z.fill(1.0));
    let trace = model.record(Run::new(&[5, 17]).with(ones), &Keep::default()).unwrap();
    assert!(trace.activations(Z.at(0)).unwrap().as_slice().iter().all(|&x| x == 1.0));
    assert_mentions(
        &refusal(trace.activations(MlpPost.at(1))),
        &["closure", "blocks.0.attn.hook_z"],
    );
    assert_mentions(&refusal(model.run(Run::resume(&trace))), &["closure"]);
}

#[test]
fn a_read_of_some_positions_has_those_rows_of_the_whole() {
    let model = Spec::tiny("qwen3").model();
    let tokens = [5, 17, 42, 8, 9];
    let trace = model.trace(&tokens).unwrap();
    for site in model.all_sites() {
        let output = model.run(Run::new(&tokens).read_at(site, 1..3).logits(Logits::None)).unwrap();
        assert!(
            output.reads()[0].rows().eq(trace.activations(site).unwrap().rows().skip(1).take(2))
        );
    }
    assert_mentions(&refusal(model.run(Run::new(&tokens).read_at(Z.at(0), 4..6))), &["4..6"]);
}

#[test]
fn a_range_of_positions_without_an_end_goes_on_to_the_last_token() {
    let model = Spec::tiny("gpt2").model();
    let logits = |change| {
        model.run(Run::new(&[5, 17, 42, 8]).with(change)).map(|output| output.logits().clone())
    };
    let steer =
        || Intervention::add(ResidPre.at(1), Random::new(1).floats(model.dims().d_model, 1.0));
    let listed = logits(steer().at([2, 3])).unwrap();
    assert_eq!(logits(steer().at(2..)).unwrap(), listed);
    assert_eq!(logits(steer().at(-2..)).unwrap(), listed);
    assert_eq!(logits(steer().at([3, -1, 2, 2])).unwrap(), listed);
    assert_mentions(&refusal(logits(steer().at(4..))), &["no position 4"]);
    assert_mentions(&refusal(logits(steer().at((0..).step_by(2)))), &["no position"]);
}

#[test]
fn all_but_some_positions_takes_in_the_answers_tokens() {
    let model = Spec::tiny("gpt2").model();
    let task = [Example::new([5, 17, 42]).answer([8, 9])];
    let experiment = Experiment::new(&model, &task).source(Source::Zero).metric(Metric::LogProb);
    // In the last layer, position 0 cannot reach the metric.
    let last = Target::new(MlpOut.at(model.dims().layers - 1));
    let cells = [At::All, "except:0".parse().unwrap(), "1,2".parse().unwrap()]
        .map(|at| vec![last.clone().at(at)]);
    let figures = experiment.measure(&cells).unwrap().cells;
    assert_eq!(figures[1], figures[0]);
    assert_ne!(figures[2], figures[0]);
}

/// Pairs that all begin with the same 20 tokens.
fn task(vocab: usize) -> Vec<Example> {
    let mut random = Random::new(4);
    let start = random.tokens(20, vocab);
    let mut prompt = || [&start[..], &random.tokens(5, vocab)].concat();
    (0..9).map(|_| Example::new(prompt()).corrupt(prompt()).answer([1]).foil([2])).collect()
}

#[test]
fn neither_a_budget_nor_a_common_start_changes_a_figure() {
    let model = Spec::tiny("llama").model();
    let task = task(model.dims().vocab);
    let sweep = |model: &_, task: &_| {
        Experiment::new(model, task).per_prompt(true).sweep(Z, &At::All).unwrap()
    };
    let together = sweep(&model, &task[..]);
    assert_eq!(sweep(&model.with_memory(1), &task[..]), together);
    for (index, example) in task.chunks(1).enumerate() {
        let alone = sweep(&model, example).measurements.cells;
        let expected = together.measurements.cells.iter().map(|cell| cell.per_prompt[index]);
        assert!(alone.iter().map(|cell| cell.mean).eq(expected));
    }
}

#[test]
fn a_metric_of_ones_own_gives_what_the_built_in_one_does() {
    let model = Spec::tiny("gpt_neox").model();
    let task = task(model.dims().vocab);
    let difference = |example: &Example, logits: &[f32]| {
        f64::from(logits[example.answers[0][0] as usize])
            - f64::from(logits[example.foils[0][0] as usize])
    };
    let experiment = Experiment::new(&model, &task);
    let built_in = experiment.sweep(MlpOut, &At::All).unwrap().measurements;
    let own = experiment.custom_metric(&difference).sweep(MlpOut, &At::All).unwrap().measurements;
    assert!(built_in.effects().any(|effect| effect.abs() > 1e-3));
    assert!(built_in.effects().zip(own.effects()).all(|(a, b)| (a - b).abs() < 1e-5));
}

#[test]
fn an_experiment_stops_when_it_is_cancelled_and_its_model_can_be_used_again() {
    let plain = Spec::tiny("gpt2").model();
    let task = task(plain.dims().vocab);
    let cancel = Cancel::new();
    // A budget of one byte makes every prompt a chunk, so there is work left after the first report.
    let model = plain.with_memory(1).with_cancel(&cancel);
    let trace = model.trace(&task[0].clean).unwrap();
    let cancel_once_started = |done: u64, _| {
        if done > 0 {
            cancel.cancel()
        }
    };
    let sweep = Experiment::new(&model, &task).on_progress(&cancel_once_started).sweep(Z, &At::All);
    assert!(matches!(sweep, Err(Error::Cancelled)));
    assert!(trace.activations(Pattern.at(0)).is_ok() && plain.run(Run::resume(&trace)).is_ok());
}

#[test]
fn prompts_with_a_long_common_beginning_compute_it_once_and_keep_their_bits() {
    let model = Spec::tiny("mistral").model();
    let task = task(model.dims().vocab);
    let ablation = Intervention::zero(MlpOut.at(0)).at([3]);
    let mut runs: Vec<_> = task
        .iter()
        .map(|example| Run::new(&example.clean).read(Z.at(1)).logits(Logits::All))
        .collect();
    runs.push(Run::new(&task[0].clean[..20]).read(Pattern.at(1)).with(ablation));
    let together = model.run_all(runs.clone()).unwrap();
    assert_eq!(together[0].work().rows as usize, 5 * model.dims().layers);
    for (together, run) in together.iter().zip(runs) {
        let alone = model.run(run).unwrap();
        assert_eq!((together.logits(), together.reads()), (alone.logits(), alone.reads()));
    }
}
