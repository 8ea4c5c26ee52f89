//! Neurons, causal tracing and edits.

use residuum::{
    Intervention, Model, Repo, Run,
    SiteKind::*,
    analysis::{
        Tracing, causal_trace,
        edit::{Edit, Editing, Editor, Method, save_checkpoint, scores},
        neurons,
    },
    text::{Fact, find_once},
};

use crate::{
    assert_near,
    common::{FAMILIES, Spec, assert_mentions, refusal},
    corpus, models, quiet, with_tokenizer,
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
        shares.len() == 3 && shares.iter().all(|share| (0.001..0.1).contains(share)),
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
    for family in FAMILIES {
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
        [("gpt2", Method::Memit), ("llama", Method::Rome), ("gpt_neox", Method::Memit)]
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
        settings.layers = if method == Method::Rome { vec![1] } else { vec![0, 1] };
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
        Fact::read_all(folder.path().join("facts.json"))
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
