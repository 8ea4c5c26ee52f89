//! The text of `--do`, and the files that it reads.

use residuum::{
    At, Example, Intervention as I, Run,
    SiteKind::*,
    analysis::{
        Direction,
        changes::{Instruction, Sites, doses},
    },
};

use crate::{
    common::{Random, assert_mentions, refusal},
    logits, model, quiet, task, under,
};

#[test]
fn each_verb_is_its_intervention_to_the_bit() {
    let model = model("gpt2");
    let example = task(&model, 2).remove(1);
    let folder = tempfile::tempdir().unwrap();
    let vector = Random::new(1).floats(model.dims().d_model, 1.0);
    let path = folder.path().join("my vector=1.json");
    std::fs::write(&path, format!("{vector:?}")).unwrap();
    let (file, doubled) = (path.display(), vector.iter().map(|x| x * 2.0).collect::<Vec<_>>());
    let donor = model.trace(example.corrupt.as_ref().unwrap()).unwrap();
    let mean = I::mean(MlpOut.at(1), &model, &[&example.clean]).unwrap();

    for (text, by_hand) in [
        (
            "zero head 1.1,0.0 at=-1",
            vec![I::zero(Z.at(1)).head(1).at([-1]), I::zero(Z.at(0)).head(0).at([-1])],
        ),
        (
            "  Zero  heads 1.1, 0.0  at = 0, -1 ",
            vec![I::zero(Z.at(1)).head(1).at([0, -1]), I::zero(Z.at(0)).head(0).at([0, -1])],
        ),
        ("zero mlp 1..", vec![I::zero(MlpOut.at(1)), I::zero(MlpOut.at(2))]),
        ("zero blocks.-1.hook_attn_out at=4..", vec![I::zero(AttnOut.at(2)).at(4..7)]),
        ("scale hook_embed by=-.5 at=subject.last", vec![I::scale(Embed.at(0), -0.5).at([2])]),
        ("scale neuron 0.3 by=30", vec![I::scale(MlpPost.at(0), 30.0).neuron(3)]),
        ("mean mlp 1", vec![mean]),
        (
            "corrupt v 0.1 at=..3",
            vec![I::patch(V.at(0), donor.activations(V.at(0)).unwrap()).head(1).at(0..3)],
        ),
        (&format!("add resid 1 file={file} by=2"), vec![I::add(ResidPre.at(1), doubled)]),
        (
            &format!("project-out resid 2 file='{file}'"),
            vec![I::project_out(ResidPre.at(2), &vector[..])],
        ),
        (
            "knockout attn 1..3 at=-1 keys=subject",
            (1..3).map(|layer| I::knockout(layer, 1..3).at([-1])).collect(),
        ),
        ("knockout head 0.1 keys=0 at=1..", vec![I::knockout(0, [0]).head(1).at(1..7)]),
    ] {
        let changed = under(&model, text).on_task(std::slice::from_ref(&example)).unwrap();
        let found = changed.run(Run::of(&example)).unwrap();
        let expected = logits(&model, &example.clean, by_hand);
        assert_eq!(found.logits().as_slice(), expected, "{text}");
        assert_ne!(expected, model.logits(&example.clean).unwrap(), "{text}");
    }
}

#[test]
fn a_slip_is_refused_by_name() {
    let model = model("gpt2");
    for (text, cause) in [
        ("", "a verb, a site"),
        ("ablate head 1.1", "no verb \"ablate\""),
        ("zero haed 1.1", "no site \"haed\""),
        ("zero head", "which parts"),
        ("zero head 1.99", "no head 99"),
        ("zero mlp 3", "no layer 3"),
        ("zero mlp 1..1", "leaves out its end"),
        ("zero mlp 1.1", "takes layers"),
        ("zero mlp 1 pos=3", "no key \"pos\""),
        ("zero mlp 1 at=3 pos=3", "no key \"pos\""),
        ("zero mlp 1 at=3 at=4", "twice"),
        ("zero mlp 1 at=", "no value"),
        ("zero mlp 1 by=2", "takes no `by`"),
        ("scale mlp 1", "needs `by`"),
        ("scale mlp 1 by=nan", "finite"),
        ("scale mlp 1 by=1,2", "several factors"),
        ("add resid 1", "needs `file`"),
        ("add resid 1 file=v.json scale=2", "no key \"scale\""),
        ("zero mlp 0..=1", "leaves out its end"),
        ("knockout attn 1", "needs `keys`"),
        ("knockout mlp 1 keys=0", "`attn` or `head`"),
        ("zero blocks.1.hook_mlp_out 2", "names its layer"),
    ] {
        let targets = text.parse::<Instruction>().and_then(|own| own.targets(&model));
        assert_mentions(&refusal(targets), &[cause]);
    }
    let lists = ["scale mlp 0 by=1,2", "scale mlp 1 by=1,3"].map(|text| text.parse().unwrap());
    assert_mentions(&refusal(doses(&lists, &model)), &["different factors"]);
    assert_mentions(&refusal("blocks.*.hook_nothing".parse::<Sites>()), &["not a site"]);
}

#[test]
fn a_saved_direction_serves_only_its_own_space_and_model() {
    let (model, other) = (model("gpt2"), model("llama"));
    let task = task(&model, 4);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("direction.json");
    let file = path.display();
    let save = |site| {
        let found = Direction::between(&model, &task[..2], &task[2..], site, &At::last(), &quiet);
        let found = found.unwrap();
        found.save(&path, "the first model").unwrap();
        found
    };
    let prompt = Example::new([5, 6, 7]).clean;
    let run = |text: String| under(&model, &text).logits(&prompt).unwrap();
    let add = |change| logits(&model, &prompt, vec![change]);

    let of_heads = save(Z);
    let of_head = &of_heads.vectors()[1][model.dims().columns(1)];
    assert_eq!(run(format!("add head 1.1 file={file}")), add(I::add(Z.at(1), of_head).head(1)));

    let direction = save(ResidPre);
    let of_layer = |layer: usize| &direction.vectors()[layer][..];
    assert_eq!(Direction::load(&model, &path).unwrap().vectors(), direction.vectors());
    assert_eq!(run(format!("add resid 2 file={file}")), add(I::add(ResidPre.at(2), of_layer(2))));
    assert_eq!(
        run(format!("add resid 2 from=1 file={file}")),
        add(I::add(ResidPre.at(2), of_layer(1)))
    );

    let refused =
        |text: String, model| refusal(text.parse::<Instruction>().unwrap().targets(model));
    assert_eq!(run(format!("add mlp 1 file={file}")), add(I::add(MlpOut.at(1), of_layer(1))));
    assert_eq!(
        run(format!("project-out attn 0 from=1 file={file}")),
        add(I::project_out(AttnOut.at(0), of_layer(1)))
    );
    assert_eq!(
        run(format!("add hook_embed from=1 file={file}")),
        add(I::add(Embed.at(0), of_layer(1)))
    );
    assert_eq!(
        run(format!("add attn.hook_result 1.1 file={file}")),
        add(I::add(AttnResult.at(1), of_layer(1)).head(1))
    );
    assert_mentions(&refused(format!("add head 1 file={file}"), &model), &["site resid", "head"]);
    assert_mentions(&refused(format!("add resid 1 file={file}"), &other), &["the first model"]);
    let later = std::fs::read_to_string(&path).unwrap().replace("\"version\":1", "\"version\":2");
    for (contents, cause) in [
        (&*later, "version 2"),
        (r#"{"format": "residuum-direction",}"#, "trailing comma"),
        (r#"{"direction": [[0.5]]}"#, "direction --out"),
    ] {
        std::fs::write(&path, contents).unwrap();
        assert_mentions(&refused(format!("add resid 1 file={file}"), &model), &[cause]);
    }
}

#[test]
fn a_head_that_is_named_with_its_layer_is_changed_once() {
    let model = model("gpt2");
    let run = |text| under(&model, text).logits(&[5, 6, 7]).unwrap();
    assert_eq!(run("scale head 0,0.1 by=2"), run("scale head 0 by=2"));
}

#[test]
fn a_file_may_lie_in_the_home_folder() {
    let instruction: Instruction = "add resid 1 file=~/v.json".parse().unwrap();
    assert_eq!(instruction.file().unwrap(), std::env::home_dir().unwrap().join("v.json"));
}

#[test]
fn no_mix_of_words_makes_a_run_panic() {
    let model = model("llama");
    let task = task(&model, 1);
    let words = [
        &["zero", "mean", "corrupt", "scale", "knockout", "é"][..],
        &[
            "head",
            "k",
            "pattern",
            "attn",
            "neuron",
            "resid",
            "hook_embed",
            "attn.hook_result",
            "blocks...",
        ],
        &[
            "",
            "0",
            "1.1",
            "all.all",
            "-1..",
            "..",
            "...",
            "2.-1",
            "9223372036854775807",
            "-9223372036854775808..",
        ],
        &[
            "",
            "at=subject.last..",
            "at=generated",
            "at=except:..",
            "at=-99",
            "at=9223372036854775807..",
            "=",
        ],
        &["", "", "by=3", "keys=subject", "keys=..", "keys=7..", "at=é=", "by=1e38"],
    ];
    let mut random = Random::new(5);
    let mut ran = 0;
    for _ in 0..20_000 {
        let text = words.map(|choices| random.pick(choices)).join(" ");
        let targets = text.parse::<Instruction>().and_then(|own| own.targets(&model));
        let changed = targets.and_then(|targets| model.under(targets)?.on_task(&task));
        ran += usize::from(changed.and_then(|model| model.run(Run::of(&task[0]))).is_ok());
    }
    assert!(ran > 100, "only {ran} were changes");
}
