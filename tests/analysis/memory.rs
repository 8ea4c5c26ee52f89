//! Every method in the least memory that it asks for.

use std::fmt::Debug;

use residuum::{
    At, Error, Example, Experiment, Intervention, Keep, Metric, Model, Result, Run,
    SiteKind::*,
    Source, Target,
    analysis::{
        Detail, Top, Tracing, attribute, bigram, causal_trace,
        circuit::{Level, rank},
        edit::{Algorithm, Editing, Editor},
        estimate, heads, lens, paths, top_cells,
    },
    experiments::GridLayout,
    text::Fact,
};

use crate::{
    common::{Random, Spec, all_families, assert_mentions, refusal},
    corpus, quiet, with_tokenizer,
};

/// What the rest of a process holds. Below this, a budget refuses nothing.
const HELD: usize = 4 << 20;

/// Starts with no memory free, and takes the budget that each refusal names. Returns the result,
/// and the number of refusals.
fn in_least_memory<T>(model: &Model, method: impl Fn(&Model) -> Result<T>) -> (T, usize) {
    let mut budget = HELD;
    for refusals in 0.. {
        let model = model.with_memory(budget);
        let _held = model.count_memory(HELD);
        let free = model.free_memory();
        let result = method(&model);
        match result {
            Err(Error::Memory { needed, .. }) if needed as usize > budget => {
                assert_eq!(model.free_memory(), free, "a refusal kept some memory");
                budget = needed as usize;
            }
            result => return (result.unwrap(), refusals),
        }
    }
    unreachable!()
}

/// A method is refused once, and with the budget that it names gives the bits that it has without one.
#[track_caller]
fn assert_fits<T: Debug>(model: &Model, name: &str, method: impl Fn(&Model) -> Result<T>) {
    let (found, refusals) = in_least_memory(model, &method);
    assert_eq!(format!("{found:?}"), format!("{:?}", method(model).unwrap()), "{name}");
    assert_eq!(refusals, 1, "{name}");
}

/// Deep enough that a whole trace takes far more than a pass works in.
fn deep_models() -> impl Iterator<Item = (&'static str, Model)> {
    all_families().map(|family| (family, Spec { layers: 6, ..Spec::tiny(family) }.model()))
}

fn long_task(model: &Model) -> Vec<Example> {
    let mut random = Random::new(5);
    let pair = |len: usize| {
        let [clean, mut corrupt] = [(); 2].map(|()| random.tokens(len, model.dims().vocab));
        corrupt[..3].copy_from_slice(&clean[..3]);
        Example::new(clean).corrupt(corrupt).answer([1]).foil([2])
    };
    [40, 33].map(pair).into()
}

#[test]
fn a_trace_that_does_not_fit_keeps_only_the_streams_and_gives_the_same_bits() {
    for (family, model) in deep_models() {
        let tokens = &long_task(&model)[0].clean;
        let steer = Intervention::add(ResidPre.at(2), Random::new(1).floats(48, 1.0));
        let record = |model: &Model| {
            model.record(Run::new(tokens).with(steer.clone()), &Keep::for_resuming())
        };
        let (whole, (lean, _)) = (record(&model).unwrap(), in_least_memory(&model, record));
        assert_eq!(lean.bytes(), Keep::streams(&model).bytes(&model, tokens.len()), "{family}");
        assert!(4 * lean.bytes() < whole.bytes());
        for site in [Z.at(0), ResidPre.at(2), Z.at(2), ResidPost.at(3), Final.at(0)] {
            let [found, expected] = [&lean, &whole].map(|trace| {
                let run = Run::resume(trace).with(Intervention::scale(site, 0.5).at([7, -1]));
                model.run(run).unwrap().logits().clone()
            });
            assert_eq!(found, expected, "{family}, {site}");
        }
    }
}

#[test]
fn sweeps_and_estimates_keep_their_bits_in_the_least_memory() {
    for (family, model) in deep_models() {
        let task = long_task(&model);
        let steered = Target::new(ResidPre.at(3)).steer(Random::new(1).floats(48, 1.0));
        for model in [model.clone(), model.under([steered]).unwrap()] {
            let cells = Experiment::new(&model, &task).grid(&GridLayout::sites(Z)).unwrap().cells;
            let cells: Vec<_> = cells.into_iter().step_by(5).collect();
            for source in [Source::Corrupt, Source::Mean] {
                assert_fits(&model, &format!("{family}: a sweep with {source:?}"), |model| {
                    Ok(Experiment::new(model, &task).source(source).measure(&cells)?.cells)
                });
            }
            for (metric, steps) in [(Metric::LogitDiff, 1), (Metric::Kl, 2)] {
                assert_fits(&model, &format!("{family}: an estimate of {metric}"), |model| {
                    estimate(&Experiment::new(model, &task).metric(metric.clone()), &cells, steps)
                });
            }
        }
    }
}

#[test]
fn the_other_methods_keep_their_bits_in_the_least_memory() {
    for family in ["gpt2", "gemma2", "qwen3_moe"] {
        let model = Spec { layers: 4, ..Spec::tiny(family) }.model();
        let task = long_task(&model);
        let tokens = &task[0].clean;
        let name = |method: &str| format!("{family}: {method}");
        assert_fits(&model, &name("lens"), |model| lens(model, tokens, 2));
        assert_fits(&model, &name("attribute"), |model| {
            attribute(model, &task, &[Detail::Neurons(1)])
        });
        assert_fits(&model, &name("gradients"), |model| {
            model.gradients(&task[0], &Metric::LogitDiff, &[], &[Z.at(0), MlpPost.at(2)])
        });
        assert_fits(&model, &name("edges"), |model| {
            rank(&Experiment::new(model, &task), Level::Edges, 1)
        });
        assert_fits(&model, &name("paths"), |model| {
            let sweep = paths(&Experiment::new(model, &task), &"q:3.1".parse()?, &At::All)?;
            Ok(sweep.measurements.cells)
        });
        assert_fits(&model, &name("the top neurons"), |model| {
            let experiment = Experiment::new(model, &task);
            let cells = experiment.grid(&GridLayout::neurons())?.cells;
            let top = top_cells(&experiment, &cells, &Top::new(3))?;
            Ok((top.ranking, top.measurements.cells))
        });
        assert_fits(&model, &name("causal tracing"), |model| {
            causal_trace(model, &tokens[..9], 1..3, &[2], &Tracing::default().samples(2), &quiet)
        });
        assert_fits(&model, &name("kinds of head"), |model| heads::scores(model, tokens));
        assert_fits(&model, &name("composition"), |model| heads::compose(model, 1));
        assert_fits(&model, &name("bigrams"), |model| bigram::compare(model, &corpus(model, 3)));
    }
}

#[test]
fn an_edit_keeps_its_bits_when_the_statistics_wait_in_the_cache() {
    let (_folder, model, tokenizer) = with_tokenizer("llama");
    let corpus = corpus(&model, 30);
    let facts = [Fact::new("When {}", "Mary", "to", None).unwrap()];
    let edited_logits = |model: &Model, cache: Option<&std::path::Path>| {
        let mut settings = Editing::new(model, Algorithm::Memit);
        (settings.layers, settings.cache) = (vec![0, 1], cache.map(Into::into));
        settings.check(model, &tokenizer, &facts)?;
        let edit = Editor::new(model, &corpus, &settings)?.edit(&tokenizer, &facts, &quiet)?;
        edit.apply(model)?.logits(&[5, 6])
    };
    let expected = edited_logits(&model, None).unwrap();
    assert_ne!(expected, model.logits(&[5, 6]).unwrap());
    let cache = tempfile::tempdir().unwrap();
    // The second time, the statistics are found in the cache.
    for cache in [None, Some(cache.path()), Some(cache.path())] {
        let found = in_least_memory(&model, |model| edited_logits(model, cache));
        assert_eq!(found, (expected.clone(), 1));
    }
}

#[test]
fn one_heads_composition_is_its_part_of_the_whole() {
    let model = Spec::tiny("qwen3").model();
    let mut whole = heads::compose(&model, 1).unwrap().pairs;
    whole.retain(|pair| pair.1 == (2, 3));
    assert_eq!(whole.len(), 8);
    assert_eq!(heads::compose_into(&model, (2, 3), 1).unwrap().pairs, whole);
}

#[test]
fn a_refusal_names_the_work_its_memory_and_the_budget() {
    let model = Spec { d_mlp: 5000, ..Spec::tiny("llama") }.model().with_memory(8 << 20);
    let message = refusal(model.logits(&[1; 300]));
    assert_mentions(&message, &["300 tokens", "needs 36 MiB", "is 8 MiB"]);
    assert!(model.with_memory(36 << 20).logits(&[1; 300]).is_ok());
}

#[test]
fn a_long_prompt_that_does_not_fit_is_refused_before_the_short_ones_run() {
    let model = Spec { d_mlp: 5000, ..Spec::tiny("llama") }.model().with_memory(8 << 20);
    let runs = [Run::new(&[1; 3]), Run::new(&[2; 300])];
    let outcome = model.run_each(runs, |index, _| panic!("run {index} was done in vain"));
    assert_mentions(&refusal(outcome), &["300 tokens", "needs 36 MiB"]);
}

#[test]
fn a_ranking_keeps_no_room_for_the_rest_of_the_vocabulary() {
    let top = residuum::top_tokens(&Random::new(0).floats(5000, 1.0), 10).unwrap();
    assert_eq!((top.len(), top.capacity()), (10, 10));
}
