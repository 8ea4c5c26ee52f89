//! Every method on each of the later families.

use residuum::{
    At, Experiment, Logits, Model, Run,
    SiteKind::*,
    Source, Target,
    analysis::{
        Detail, Embedding, Tracing, attribute, bigram, causal_trace,
        circuit::{Circuit, Judging, Level, rank},
        edit::{Algorithm, Edit, Editing, Editor, save_checkpoint, scores},
        estimate, heads, lens, neurons, paths,
        sae::{Training, train},
    },
    edges::EdgeGraph,
    text::Fact,
    top_tokens,
};

use crate::{
    assert_near,
    common::{FIRST_FAMILIES, Spec, all_families, assert_mentions, refusal},
    corpus, means,
    plain::Plain,
    quiet, task, with_tokenizer,
};

/// The checkpoints that transformers and TransformerLens made, and a Gemma 2 with biases.
fn models() -> impl Iterator<Item = Model> {
    let folders = std::fs::read_dir("tests/reference/families").unwrap();
    let stored = folders.map(|folder| Model::load(folder.unwrap().path()).unwrap());
    stored.chain([Spec { layers: 2, ..Spec::tiny("gemma2") }.model()])
}

#[test]
fn attribution_sums_to_the_models_own_logit_difference_and_the_lens_ends_in_its_prediction() {
    for model in models() {
        let task = task(&model, 1);
        let mut details = vec![Detail::Sources(1, 3)];
        details.extend(model.mlp(0).ok().map(|_| Detail::Neurons(0)));
        let shares = attribute(&model, &task, &details).unwrap();
        let layers: f64 = shares.heads.iter().flatten().chain(&shares.mlps).sum();
        let exact = Plain::run(&model, &task[0].clean, &[]).logit_diff(&task[0]);
        assert_near(&[shares.total, shares.embed + layers + shares.bias], &[exact; 2], 1e-5);
        let sums: Vec<f64> = shares.details.iter().map(|parts| parts.iter().sum()).collect();
        assert_near(&sums, &[shares.heads[1][3], shares.mlps[0]][..sums.len()], 1e-5);

        let predictions = lens(&model, &task[0].clean, 3).unwrap();
        let logits = model.logits(&task[0].clean).unwrap();
        assert_eq!(predictions[model.dims().layers - 1][4].top, top_tokens(&logits, 3).unwrap());
    }
}

#[test]
fn a_heads_scores_from_token_to_token_are_those_of_the_first_layer() {
    for model in models() {
        let attention = model.block(0).unwrap().attention();
        if attention.is_recurrent() {
            let looks = heads::looks_for(&model, (0, 3), 7, 1, Embedding::Bare, 1);
            assert_mentions(&refusal(looks), &["DeltaNet"]);
            continue;
        }
        // Without positions, the first layer reads bare tokens.
        let positions = model.has_site(PosEmbed.at(0)).then(|| PosEmbed.at(0));
        let runs = [[3, 7], [4, 7]].map(|tokens| {
            let run = Run::new(&tokens).with_all(positions.map(residuum::Intervention::zero));
            let output = model.run(run.read(Scores.at(0)).logits(Logits::None)).unwrap();
            let score = f64::from(output.reads()[0][1][2 * 3]);
            attention.score_cap().map_or(score, |cap| cap * (score / cap).atanh())
        });
        let vocab = model.dims().vocab;
        let looks = heads::looks_for(&model, (0, 3), 7, 1, Embedding::Bare, vocab).unwrap().top;
        let score = |token| looks.iter().find(|entry| entry.0 == token).unwrap().1;
        assert_near(&[score(3) - score(4)], &[runs[0] - runs[1]], 1e-3);

        let pairs_of_layers: usize = (0..model.dims().layers).sum();
        assert_eq!(heads::compose(&model, 1).unwrap().pairs.len(), 16 * pairs_of_layers);
        assert!(heads::copying(&model).unwrap().concat().iter().all(|score| score.abs() <= 1.0));
        let best =
            heads::trigrams(&model, (1, 2), None, 1, Embedding::AfterFirstMlp, 1).unwrap()[0];
        let writes =
            heads::writes(&model, (1, 2), best.source, Embedding::AfterFirstMlp, 1).unwrap();
        assert_eq!(writes.top[0].0, best.output);
    }
}

#[test]
fn the_normed_bigram_path_has_the_unembeddings_bias_and_cap() {
    for model in models() {
        let kinds = [PosEmbed, AttnOut, MlpOut, PleOut];
        let dropped = model.all_sites().into_iter().filter(|site| kinds.contains(&site.kind()));
        let unscaled = residuum::Intervention::scale(Final.at(0), model.carried(..).recip() as f32);
        let run = Run::new(&[7]).with_all(dropped.map(residuum::Intervention::zero)).with(unscaled);
        let row = bigram::row(&model, 7, bigram::DirectPath::Normed).unwrap();
        assert_near(&row, model.run(run).unwrap().logits().as_slice(), 1e-5);
    }
}

#[test]
fn the_qk_circuit_has_the_gains_of_a_norm_across_heads() {
    let model = Spec { variant: false, ..Spec::tiny("olmo2") }.model();
    let trace = model.trace(&[3, 7]).unwrap();
    let table = |kind: residuum::SiteKind| trace.activations(kind.at(1)).unwrap();
    let query = heads::qk(&model, (1, 3), 1).unwrap().apply(&table(ResidPre)[1]).unwrap();
    let product: f32 = query.iter().zip(&table(ResidPre)[0]).map(|(a, b)| a * b).sum();
    // The circuit leaves out only the two norms' scales.
    let size = |row: &[f32]| (row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32).sqrt();
    let score = product / size(&table(Q)[1]) / size(&table(K)[0]);
    assert_near(&[score], &[table(Scores)[1][2 * 3]], 1e-4);
}

#[test]
fn an_edges_estimate_is_the_gradient_times_the_change_in_its_senders_term() {
    for model in models() {
        let task = task(&model, 1);
        let experiment = Experiment::new(&model, &task);
        let ranked = rank(&experiment, Level::Edges, 1).unwrap();
        assert_eq!(ranked.members().count(), EdgeGraph::new(&model).unwrap().edges());
        let into_logits = |name: &str| name.starts_with("a0.") && name.ends_with("->logits");
        let estimated: f64 =
            ranked.members().filter(|(name, _)| into_logits(name)).map(|(_, score)| score).sum();

        let [clean, corrupt] = [&task[0].clean, task[0].corrupt.as_ref().unwrap()]
            .map(|tokens| Plain::run(&model, tokens, &[]));
        let changes = corrupt.sites[&AttnOut.at(0)].iter().zip(&clean.sites[&AttnOut.at(0)]);
        let stream = clean.sites[&Final.at(0)].iter().zip(changes);
        let step = 1e-7 * model.carried(..);
        let moved: Vec<f64> = stream.map(|(x, (new, old))| x + step * (new - old)).collect();
        let moved = Plain::run(&model, &task[0].clean, &[(Final.at(0), &moved)]);
        let derivative = (moved.logit_diff(&task[0]) - clean.logit_diff(&task[0])) / 1e-7;
        assert_near(&[estimated], &[derivative], 1e-4);

        let whole = ranked.measure(&experiment).unwrap();
        assert_eq!(whole.cells[0].mean, whole.baseline.mean);
        let empty = Circuit::of_edges(&model, &[] as &[String]).unwrap();
        let judged = empty.judge(&experiment, &Judging::default()).unwrap();
        assert_near(&[judged.faithfulness.metric.mean], &[corrupt.logit_diff(&task[0])], 2e-5);
    }
}

#[test]
fn estimates_paths_and_causal_tracing_agree_with_plain_runs() {
    for model in models() {
        let task = task(&model, 1);
        let experiment = Experiment::new(&model, &task);
        let [clean, corrupt] = [&task[0].clean, task[0].corrupt.as_ref().unwrap()]
            .map(|tokens| Plain::run(&model, tokens, &[]));
        let baseline = clean.logit_diff(&task[0]);
        let pairs = clean.sites[&Z.at(0)].iter().zip(&corrupt.sites[&Z.at(0)]);
        let near: Vec<f64> = pairs.map(|(old, new)| old + 1e-7 * (new - old)).collect();
        let moved = Plain::run(&model, &task[0].clean, &[(Z.at(0), &near)]).logit_diff(&task[0]);
        let cells = [Z, AttnResult].map(|kind| vec![Target::new(kind.at(0))]);
        let estimates = means(&estimate(&experiment, &cells, 1).unwrap());
        assert_near(&estimates, &[baseline + (moved - baseline) / 1e-7; 2], 2e-4);

        // From the last layer, the only path that no head is on is the whole effect.
        let direct = paths(&experiment, &"logits".parse().unwrap(), &At::All).unwrap().measurements;
        let whole =
            experiment.clone().source(Source::Corrupt).sweep(Z, &At::All).unwrap().measurements;
        let last = model.dims().layers - 1;
        assert_near(&means(&direct)[4 * last..], &means(&whole)[4 * last..], 1e-5);

        let traced =
            causal_trace(&model, &[4, 8, 15, 16], 1..3, &[2], &Tracing::default(), &quiet).unwrap();
        assert_near(&[traced.restored[last][3]], &[traced.clean], 1e-9);
    }
}

#[test]
fn neurons_and_autoencoders_work_or_are_refused_for_want_of_mlps() {
    for model in models() {
        let corpus = corpus(&model, 12);
        let mut training = Training::default();
        (training.features, training.active, training.steps, training.batch) = (Some(16), 4, 5, 32);
        let sae = train(&model, &corpus, MlpUnit.at(0), &training, None, &quiet);
        let promoting = neurons::promoting(&model, 9, 1);
        let agreement = neurons::agreement(&model, &corpus, 20, 3, 0);
        if model.mlp(0).is_err() {
            for message in [refusal(sae), refusal(promoting), refusal(agreement)] {
                assert_mentions(&message, &["no MLPs"]);
            }
            continue;
        }
        let (neuron, logit) = promoting.unwrap()[0];
        let all = neurons::promotes(&model, neuron, model.dims().vocab).unwrap().top;
        assert_near(&[all.iter().find(|entry| entry.0 == 9).unwrap().1], &[logit], 1e-5);
        assert_eq!(agreement.unwrap().len(), model.dims().layers);
        if !model.has_site(MlpUnit.at(0)) {
            assert_mentions(&refusal(sae), &["no norm before the MLP"]);
            continue;
        }
        // With its error kept, a spliced autoencoder changes nothing.
        let sae = sae.unwrap();
        let task = task(&model, 1);
        let experiment = Experiment::new(&model, &task).source(Source::Zero);
        let splice = sae.splice(&model).unwrap().keep_error(true);
        let measured = splice.measure(&experiment, &[Vec::new()], &At::All).unwrap();
        assert_near(&[measured.cells[0].mean], &[measured.baseline.mean], 1e-5);
    }
}

#[test]
fn facts_are_edited_in_and_saved_in_every_family_that_has_mlps() {
    for family in all_families().filter(|family| !FIRST_FAMILIES.contains(family)) {
        let (source, model, tokenizer) = with_tokenizer(family);
        let corpus = corpus(&model, 30);
        for (method, layers) in [(Algorithm::Rome, vec![1]), (Algorithm::Memit, vec![0, 1])] {
            let mut settings = Editing::new(&model, method);
            // Random weights hold no facts, and need a harder push than trained ones.
            (settings.reach, settings.caution, settings.layers) = (4.0, 1.0, layers);
            let editor = Editor::new(&model, &corpus, &settings);
            if family == "toy" {
                assert_mentions(&refusal(editor), &["no MLPs"]);
                assert_mentions(
                    &refusal(Edit::set_value(&model, (0, 0), &[0.0; 48])),
                    &["no MLPs"],
                );
                continue;
            }
            let efficacy = |model: &Model, facts: &[Fact]| {
                scores(model, &tokenizer, facts, false).unwrap().efficacy
            };
            let facts = [("to", "and"), ("and", "to")]
                .map(|(new, old)| [Fact::new("When {}", "Mary", new, Some(old)).unwrap()]);
            let facts = facts.iter().find(|facts| efficacy(&model, &facts[..]) == 0.0).unwrap();
            let edited =
                editor.unwrap().edit(&tokenizer, facts, &quiet).unwrap().apply(&model).unwrap();
            assert_eq!(efficacy(&edited, facts), 1.0, "{family}, {method:?}");

            let folder = tempfile::tempdir().unwrap();
            let saved = folder.path().join("edited");
            save_checkpoint(&edited, &residuum::Repo::open(source.path()).unwrap(), &saved)
                .unwrap();
            assert_eq!(
                Model::load(&saved).unwrap().logits(&[5, 6]).unwrap(),
                edited.logits(&[5, 6]).unwrap()
            );
        }
    }
}

#[test]
fn a_pattern_that_is_redone_in_f64_is_the_engines() {
    for model in models() {
        let trace = model.trace(&[3, 7, 4, 9, 7]).unwrap();
        let [stream, pattern] =
            [ResidPre, Pattern].map(|kind| trace.activations(kind.at(1)).unwrap());
        let redone = residuum::reference::pattern(&model, 1, stream).unwrap();
        assert_near(&redone.concat(), pattern.as_slice(), 1e-5);
    }
}
