//! Neurons, causal tracing and edits.

use rand_pcg::{
    Pcg64,
    rand_core::{RngCore, SeedableRng},
};
use residuum::{
    Intervention, Model, Repo, Run, Sampling, Site,
    SiteKind::*,
    analysis::{
        Tracing, causal_trace,
        edit::{Algorithm, Edit, Editing, Editor, save_checkpoint, scores},
        neurons,
    },
    reference,
    text::{Fact, Keys, find_once},
};

use crate::{
    assert_near,
    common::{FIRST_FAMILIES, Spec, assert_mentions, refusal},
    corpus, models,
    plain::Plain,
    quiet, with_tokenizer,
};

#[test]
fn a_neurons_triggers_are_its_highest_activations_after_the_first_position() {
    let model = Spec::tiny("llama").model();
    let (corpus, asked) = (corpus(&model, 60), [(1, 5), (0, 69), (1, 6)]);
    for (found, (layer, neuron)) in
        neurons::triggers(&model, &corpus, &asked, 4).unwrap().iter().zip(asked)
    {
        let values = |tokens: &Vec<u32>| -> Vec<f32> {
            let trace = model.trace(tokens).unwrap();
            trace
                .activations(MlpPost.at(layer))
                .unwrap()
                .rows()
                .skip(1)
                .map(|row| row[neuron])
                .collect()
        };
        let all: Vec<_> = corpus.iter().map(values).collect();
        let mut peaks: Vec<f32> =
            all.iter().map(|own| own.iter().copied().fold(f32::MIN, f32::max)).collect();
        peaks.sort_by(|a, b| b.total_cmp(a));
        assert!(found.contexts.iter().map(|own| &own.values[own.peak]).eq(&peaks[..4]));
        let positive = all.concat().iter().filter(|&&value| value > 0.0).count() as u64;
        assert_eq!(found.histogram().iter().map(|bin| bin.1).sum::<u64>(), positive);
    }
    let shares = neurons::agreement(&model, &corpus, 70, 25, 0).unwrap();
    assert!(
        shares.len() == 3 && shares.iter().all(|share| (0.001..0.1).contains(&share.mean)),
        "{shares:?}"
    );
}

#[test]
fn searching_by_value_agrees_with_reading_the_value() {
    for model in models() {
        let (neuron, logit) = neurons::promoting(&model, 9, 1).unwrap()[0];
        let all = neurons::promotes(&model, neuron, 45).unwrap().top;
        assert_near(&[all.iter().find(|own| own.0 == 9).unwrap().1], &[logit], 1e-5);
    }
}

#[test]
fn causal_tracing_restores_everything_at_the_end_and_nothing_before_the_subject() {
    for model in models() {
        let trace = |seed| {
            let mut tracing = Tracing::default();
            (tracing.samples, tracing.seed) = (3, seed);
            causal_trace(&model, &[4, 8, 15, 16, 23], 2..4, &[42], &tracing, &quiet).unwrap()
        };
        let found = trace(0);
        assert_near(
            &[found.restored[2][4], found.restored[0][1]],
            &[found.clean, found.corrupt],
            1e-9,
        );
        assert!(found.clean != found.corrupt && found == trace(0) && found != trace(1));
    }
    assert_mentions(&refusal(find_once("Rome is in Italy", "Paris")), &["Paris", "not"]);
    assert_mentions(&refusal(find_once("Rome is Rome", "Rome")), &["Rome", "2 times"]);
}

#[test]
fn scaling_a_value_is_scaling_its_neuron_and_a_saved_edit_gives_the_same_bits() {
    for family in FIRST_FAMILIES {
        let (source, model, _) = with_tokenizer(family);
        let (tokens, folder) = ([5, 6, 7], tempfile::tempdir().unwrap());
        let tripled: Vec<_> =
            neurons::value(&model, (1, 9)).unwrap().iter().map(|x| 3.0 * x).collect();
        let edit = Edit::set_value(&model, (1, 9), &tripled).unwrap();
        let edited = edit.apply(&model).unwrap();
        let scaled = Intervention::custom(MlpPost.at(1), |_, row| row[9] *= 3.0);
        let (logits, exact) =
            (edited.logits(&tokens).unwrap(), model.run(Run::new(&tokens).with(scaled)).unwrap());
        assert_near(&logits, exact.logits().as_slice(), 1e-5);
        assert_ne!(logits, model.logits(&tokens).unwrap());

        let (file, out, repo) = (
            folder.path().join("edit"),
            folder.path().join("out"),
            Repo::open(source.path()).unwrap(),
        );
        edit.save(&file).unwrap();
        assert_eq!(
            Edit::load(&file).unwrap().apply(&model).unwrap().logits(&tokens).unwrap(),
            logits
        );
        save_checkpoint(&edited, &repo, &out).unwrap();
        assert_eq!(Model::load(&out).unwrap().logits(&tokens).unwrap(), logits);
        assert!(out.join("tokenizer.json").is_file());
        assert_mentions(&refusal(save_checkpoint(&edited, &repo, source.path())), &["exists"]);
        assert_mentions(&refusal(edit.apply(&edited)), &["other weights"]);
    }
}

#[test]
fn both_methods_make_the_new_targets_likelier_than_the_old() {
    for (family, method) in
        [("gpt2", Algorithm::Memit), ("llama", Algorithm::Rome), ("gpt_neox", Algorithm::Memit)]
    {
        let ((_source, model, tokenizer), cache) =
            (with_tokenizer(family), tempfile::tempdir().unwrap());
        let fact = |subject: &str| {
            let made = |new, old| Fact::new("When {}", subject, new, Some(old)).unwrap();
            let mut both = [made("to", "and"), made("and", "to")].into_iter();
            both.find(|own| {
                scores(&model, &tokenizer, std::slice::from_ref(own), false).unwrap().efficacy
                    == 0.0
            })
        };
        let facts = ["Mary", "John", "Dan"].map(|subject| fact(subject).unwrap());
        let mut settings = Editing::new(&model, method);
        // Random weights hold no facts, and need a harder push than trained ones.
        (settings.reach, settings.caution, settings.cache) = (4.0, 1.0, Some(cache.path().into()));
        settings.layers = if method == Algorithm::Rome { vec![1] } else { vec![0, 1] };
        let edited = |sequences| {
            let editor = Editor::new(&model, &corpus(&model, sequences), &settings).unwrap();
            editor.edit(&tokenizer, &facts, &quiet).unwrap().apply(&model).unwrap()
        };
        let first = edited(30);
        assert_eq!(scores(&first, &tokenizer, &facts, false).unwrap().efficacy, 1.0, "{family}");
        // The cache gives the same bits, and is not used for another corpus.
        assert_eq!(edited(30).logits(&[1, 2]).unwrap(), first.logits(&[1, 2]).unwrap());
        assert_ne!(edited(31).logits(&[1, 2]).unwrap(), first.logits(&[1, 2]).unwrap());
        assert_eq!(cache.path().read_dir().unwrap().count(), 2 * settings.layers.len());
    }
}

#[test]
fn counterfact_records_are_read_with_a_space_before_each_target() {
    let folder = tempfile::tempdir().unwrap();
    let read = |text: &str| {
        std::fs::write(folder.path().join("facts.json"), text).unwrap();
        Fact::read(folder.path().join("facts.json"), &Keys::new(), ..)
    };
    let record = r#"{"requested_rewrite": {"prompt": "The home of {} is", "subject": "Ann", "target_new": {"str": "New York"}, "target_true": {"str": "Oslo"}}, "paraphrase_prompts": ["Ann lives in"]}"#;
    let fact = read(&format!("\u{feff}[\r\n{record}]")).unwrap().remove(0);
    assert_eq!(
        (&*fact.prompt(), &*fact.new, fact.old.as_deref()),
        ("The home of Ann is", " New York", Some(" Oslo"))
    );
    assert_eq!(read(record).unwrap(), [fact]);
    assert_mentions(
        &refusal(read(&format!("\n{}", record.replace("{}", "Bo")))),
        &["line 2", "Ann"],
    );
}

#[test]
fn zsres_records_and_plain_tables_are_facts_and_a_range_skips_the_others() {
    let fact =
        Fact::read("tests/fixtures/published/questions.json", &Keys::new(), ..).unwrap().remove(0);
    assert_eq!(fact.prompt(), "Which town is Harbour Lantern in?");
    assert_eq!((&*fact.new, fact.old.as_deref()), (" Leeds", Some(" Dover")));
    assert_eq!(fact.paraphrases, ["In what town is Harbour Lantern?"]);

    let file = tempfile::NamedTempFile::new().unwrap();
    let table =
        "Edits\nprompt,subject,city\n{} is in,Ann,Rome\n{} is in,Bo,Oslo\nNo one is in,Cy,Bern\n";
    std::fs::write(&file, table).unwrap();
    let keys = Keys::new().rename("target_new", "city");
    let second = Fact::new("Bo is in", "Bo", "Oslo", None).unwrap();
    assert_eq!(Fact::read(&file, &keys, 1..2).unwrap(), [second]);
    assert_mentions(&refusal(Fact::read(&file, &keys, 1..)), &["line 5", "Cy"]);
    assert_mentions(&refusal(Fact::read(&file, &keys, 3..9)), &["3 records", "starts at 3"]);
    assert_mentions(
        &refusal(Fact::read(&file, &Keys::new(), ..)),
        &["`city`", "--key target_new="],
    );
}

/// The log probability of each token of `answer` after `prompt`, by the plain `f64` model, whose
/// activations `change` may alter.
fn log_probabilities(
    model: &Model,
    prompt: &[u32],
    answer: &[u32],
    change: impl FnMut(Site, &mut [&mut [f64]]),
) -> Vec<f64> {
    let logits = reference::forward(model, &[prompt, answer].concat(), change).unwrap();
    let of_token = |(row, &token): (&Vec<f64>, &u32)| {
        row[token as usize] - row.iter().map(|logit| logit.exp()).sum::<f64>().ln()
    };
    logits[prompt.len() - 1..].iter().zip(answer).map(of_token).collect()
}

#[test]
fn scores_compare_the_mean_log_probability_of_a_targets_tokens() {
    let (_folder, model, tokenizer) = with_tokenizer("gpt2");
    let mut cases_where_sums_disagree = 0;
    for (new, old) in [("Danny", "to"), ("and", "Johanna"), ("Mary to", "a"), ("Mark", "Dan and")] {
        let fact = Fact::new("When {}", "Mary", new, Some(old)).unwrap();
        let prompt = tokenizer.encode("When Mary", false).unwrap();
        let [(new_sum, new_mean), (old_sum, old_mean)] = [new, old].map(|target| {
            let target = tokenizer.encode_continuation(&format!(" {target}")).unwrap();
            let sum: f64 = log_probabilities(&model, &prompt, &target, |_, _| ()).iter().sum();
            (sum, sum / target.len() as f64)
        });
        let efficacy = scores(&model, &tokenizer, &[fact], false).unwrap().efficacy;
        assert_eq!(efficacy, f64::from(new_mean > old_mean), "{new} against {old}");
        cases_where_sums_disagree += usize::from((new_sum > old_sum) != (new_mean > old_mean));
    }
    assert!(cases_where_sums_disagree > 0);
}

/// Box and Muller's transform of a seeded PCG stream, which is what a seed stands for.
fn normal_draws(seed: u64) -> impl Iterator<Item = f64> {
    let mut generator = Pcg64::seed_from_u64(seed);
    let mut uniform = move || (generator.next_u64() >> 11) as f64 / 2f64.powi(53);
    std::iter::repeat_with(move || {
        (-2.0 * (1.0 - uniform()).ln()).sqrt() * (std::f64::consts::TAU * uniform()).cos()
    })
}

#[test]
fn causal_tracing_restores_the_window_of_layers_that_the_plain_model_does() {
    let model = Spec { layers: 5, ..Spec::tiny("gpt2") }.model();
    let prompt = [4, 8, 15, 16];
    let answer = [42, 7];
    let subject = 1..3;
    let width = model.dims().d_model;

    let vocabulary: Vec<u32> = (0..model.dims().vocab as u32).collect();
    let embedding = &Plain::run(&model, &vocabulary, &[]).sites[&Embed.at(0)];
    let mean = embedding.iter().sum::<f64>() / embedding.len() as f64;
    let variance =
        embedding.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / embedding.len() as f64;
    let draws = normal_draws(5).take(2 * subject.len() * width);
    let noise: Vec<f64> = draws.map(|draw| 3.0 * variance.sqrt() * draw).collect();
    let clean = Plain::run(&model, &prompt, &[]).sites;

    // The answer's probability over both samples of noise, with some sites restored at a position.
    let probability = |restored: &[Site], position: usize| {
        let with_noise = |sample: &[f64]| {
            let change = |site: Site, rows: &mut [&mut [f64]]| {
                if site == Embed.at(0) {
                    let values = rows[subject.clone()].iter_mut().flat_map(|row| row.iter_mut());
                    values.zip(sample).for_each(|(value, noise)| *value += noise);
                }
                if restored.contains(&site) {
                    rows[position].copy_from_slice(&clean[&site][position * width..][..width]);
                }
            };
            log_probabilities(&model, &prompt, &answer, change).iter().sum::<f64>().exp()
        };
        noise.chunks(subject.len() * width).map(with_noise).sum::<f64>() / 2.0
    };

    // An even window reaches one layer further down than up, as in ROME's code.
    for (kind, window, layers_of_each) in [
        (ResidPost, 1, [0..1, 1..2, 2..3, 3..4, 4..5]),
        (MlpOut, 3, [0..2, 0..3, 1..4, 2..5, 3..5]),
        (AttnOut, 4, [0..2, 0..3, 0..4, 1..5, 2..5]),
    ] {
        let mut tracing = Tracing::default();
        tracing.kind = kind;
        tracing.window = window;
        tracing.samples = 2;
        tracing.seed = 5;
        let traced =
            causal_trace(&model, &prompt, subject.clone(), &answer, &tracing, &quiet).unwrap();
        assert_near(&[traced.corrupt / probability(&[], 0)], &[1.0], 1e-4);
        for (row, layers) in traced.restored.iter().zip(layers_of_each) {
            let sites: Vec<Site> = layers.map(|layer| kind.at(layer)).collect();
            let ratio = |position: usize| row[position] / probability(&sites, position);
            assert_near(&[0, 1, 2, 3].map(ratio), &[1.0; 4], 1e-4);
        }
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Solves a positive definite system, given as rows that end in their right-hand sides.
fn solve(mut rows: Vec<Vec<f64>>) -> Vec<f64> {
    for pivot in 0..rows.len() {
        let pivot_row: Vec<f64> = rows[pivot].iter().map(|x| x / rows[pivot][pivot]).collect();
        for row in &mut rows {
            let factor = row[pivot];
            row.iter_mut().zip(&pivot_row).for_each(|(x, above)| *x -= factor * above);
        }
        rows[pivot] = pivot_row;
    }
    rows.iter().map(|row| row[rows.len()]).collect()
}

/// The update is `C⁻¹k · shiftᵀ / (kᵀC⁻¹k)`. After one step of Adam the shift is the signs of the
/// gradient at a length of a fifth of the stream's, so the plain model gives every factor.
#[test]
fn romes_update_is_the_papers_formula_on_the_plain_models_numbers() {
    let (_folder, model, tokenizer) = with_tokenizer("llama");
    let layer = 1;
    let width = model.dims().d_model;
    let neuron_count = model.dims().d_mlp;
    let text = corpus(&model, 30);

    // The subject ends each prompt but for one token, " went". Five texts of the model's go before it.
    let mut prompts = vec![tokenizer.encode("When Mary went", false).unwrap()];
    for (seed, opening) in (0..).zip(["The", "Therefore", "Because", "I", "You"]) {
        let start = tokenizer.encode(opening, false).unwrap();
        let sampling = Sampling::random(1.0, seed).top_k(5);
        let generated = model.generate(&start, 9, &[], sampling).unwrap();
        let prefix: String = generated.map(|token| tokenizer.token(token.unwrap())).collect();
        prompts
            .push(tokenizer.encode(&format!("{opening}{prefix}. When Mary went"), false).unwrap());
    }
    let at_subject = |prompt: &Vec<u32>, site: Site, width: usize| {
        Plain::run(&model, prompt, &[]).sites[&site][(prompt.len() - 2) * width..][..width].to_vec()
    };
    let keys: Vec<_> =
        prompts.iter().map(|prompt| at_subject(prompt, MlpPost.at(layer), neuron_count)).collect();
    let key: Vec<f64> =
        (0..neuron_count).map(|i| keys.iter().map(|key| key[i]).sum::<f64>() / 6.0).collect();

    let of_sequence =
        |tokens: &Vec<u32>| Plain::run(&model, tokens, &[]).sites[&MlpPost.at(layer)].clone();
    let corpus_keys: Vec<f64> = text.iter().flat_map(of_sequence).collect();
    let count = (corpus_keys.len() / neuron_count) as f64;
    let ridge = 1e-4 * dot(&corpus_keys, &corpus_keys) / corpus_keys.len() as f64;
    let moment = |i: usize, j: usize| {
        let sum: f64 = corpus_keys.chunks(neuron_count).map(|key| key[i] * key[j]).sum();
        sum / count + if i == j { ridge } else { 0.0 }
    };
    let equation = |i| (0..neuron_count).map(|j| moment(i, j)).chain([key[i]]).collect();
    let whitened = solve((0..neuron_count).map(equation).collect());

    let target = tokenizer.encode_continuation(" to").unwrap();
    let likelihood = |column: usize, nudge: f64| {
        let of_prompt = |prompt: &Vec<u32>| {
            log_probabilities(&model, prompt, &target, |site, rows| {
                if site == ResidPost.at(layer) {
                    rows[prompt.len() - 2][column] += nudge;
                }
            })
        };
        prompts.iter().flat_map(of_prompt).sum::<f64>()
    };
    let stream = at_subject(&prompts[5], ResidPost.at(layer), width);
    let step = 0.2 * (dot(&stream, &stream) / width as f64).sqrt();
    let unchanged = likelihood(0, 0.0);
    let shift: Vec<f64> =
        (0..width).map(|column| step.copysign(likelihood(column, 1e-6) - unchanged)).collect();

    let mut settings = Editing::new(&model, Algorithm::Rome);
    settings.layers = vec![layer];
    settings.steps = 1;
    let fact = Fact::new("When {} went", "Mary", "to", None).unwrap();
    let edit = Editor::new(&model, &text, &settings).unwrap().edit(&tokenizer, &[fact], &quiet);
    let edited = edit.unwrap().apply(&model).unwrap();
    let mut changes = Vec::new();
    let mut expected = Vec::new();
    for (neuron, weight) in whitened.iter().enumerate() {
        let [old, new] =
            [&model, &edited].map(|model| neurons::value(model, (layer, neuron)).unwrap());
        changes.extend(new.iter().zip(old).map(|(new, old)| new - old));
        expected.extend(shift.iter().map(|shift| weight * shift / dot(&key, &whitened)));
    }
    let largest = expected.iter().fold(0.0, |largest: f64, x| largest.max(x.abs()));
    assert_near(&changes, &expected, 1e-3 * largest);
}
