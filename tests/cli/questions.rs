//! `--do`, the ways to give prompts, and the everyday commands.

use residuum::{
    At, Example, Intervention, Run, SiteKind,
    analysis::{Direction, attention_patterns, token_losses},
};
use serde_json::{Value, json};

use crate::{
    Folder,
    common::{assert_mentions, numbers},
};

const ONE_PROMPT: &str = "--prompt When_Mary_and_John_went_to --corrupt When_Dan_and_John_went_to \
                          --answer _Mary --foil _John";

/// A result without the time that it took.
fn figures(folder: &Folder, line: &str) -> Value {
    let mut json = folder.json(line);
    let keys = json.as_object_mut().unwrap();
    keys.remove("seconds");
    json
}

#[test]
fn a_change_reaches_every_command_that_runs_the_model() {
    let folder = Folder::new();
    folder.write("other.txt", "Dan gave 12 keys\nto Mark\n");
    for line in [
        "logits --prompt When_Mary_went",
        "logits --task task.jsonl",
        "generate --prompt When_Mary -n 6",
        "generate --task other.txt -n 6",
        "loss --prompt When_Mary_went",
        "loss --task other.txt",
        "eval --task task.jsonl",
        "attention --prompt When_Mary_went --heads 1.0",
        "attention --task task.jsonl --to 0..2",
        "lens --prompt When_Mary_went",
        "lens --task task.jsonl",
        "attribute --task task.jsonl",
        "direction --positive task.jsonl --negative other.txt",
        "sweep --task task.jsonl",
        "sweep --task task.jsonl --estimate",
        "paths --task task.jsonl --from mlps",
        "discover --task task.jsonl --max-heads 2",
        "heads --prompt When_Mary_and_Mary",
        "heads",
        "bigram --corpus text.txt",
    ] {
        let plain = figures(&folder, line);
        let mut unscaled = figures(&folder, &format!("{line} --do scale_mlp_all_by=1"));
        // In an attribution, `changes` is what the other terms leave, which here is their rounding.
        if let Some(rest) = unscaled.get_mut("changes") {
            assert!(rest.as_f64().unwrap().abs() < 1e-5, "{line}");
            *rest = json!(0.0);
        }
        assert_eq!(unscaled, plain, "{line}");
        for change in ["scale_mlp_0_by=-30", "mean_resid_1"] {
            assert_ne!(figures(&folder, &format!("{line} --do {change}")), plain, "{line}");
        }
    }
}

#[test]
fn a_probes_sentences_give_the_means() {
    let folder = Folder::new();
    // With a mean in place of the stream, nothing after it can tell the sentences apart.
    let line = "probe --train pairs.csv --test pairs.csv --label attribute";
    let found = folder.json(&format!("{line} --do mean_resid_1"));
    assert_eq!(found["accuracy"][1], found["majority"]);
    assert_ne!(folder.json(line)["accuracy"][1], found["majority"]);
}

#[test]
fn released_flags_are_short_forms_of_changes() {
    let folder = Folder::new();
    folder.write("v.json", format!("{:?}", [0.5, -3.0].repeat(24)));
    for command in ["intervene --task task.jsonl", "generate --prompt When_Mary -n 6"] {
        for (short, long) in [
            ("--heads 0.1,1.0..2 --with zero --at -1", "zero_head_0.1,1.0,1.1_at=-1"),
            ("--layers 0.. --site mlp --with mean", "mean_mlp_all"),
            ("--layers 1 --site resid --add v.json --scale 3", "add_resid_1_file=v.json_by=3"),
            (
                "--layers 1 --site resid --add v.json --scale -1,3",
                "add_resid_1_file=v.json_by=-1,3",
            ),
        ] {
            let expected = figures(&folder, &format!("{command} --do {long}"));
            assert_eq!(figures(&folder, &format!("{command} {short}")), expected, "{short}");
        }
    }
    let patched = figures(&folder, "intervene --task task.jsonl --do corrupt_head_0.1");
    assert_eq!(figures(&folder, "intervene --task task.jsonl --heads 0.1"), patched);
    let standing = folder.json("eval --task task.jsonl --do corrupt_head_0.1");
    assert_eq!(standing["metric"], patched["metric"]);
}

#[test]
fn one_prompt_a_file_and_a_task_of_one_agree() {
    let folder = Folder::new();
    for command in ["sweep --at each", "eval", "attribute", "paths --to mlp:1 --to v:1.0"] {
        let of_task = figures(&folder, &format!("{command} --task task.jsonl"));
        assert_eq!(figures(&folder, &format!("{command} {ONE_PROMPT}")), of_task, "{command}");
    }
    folder.write("prompt.txt", "\u{feff}When Mary and John went to\r\n");
    let of_file = figures(&folder, "loss --prompt-file prompt.txt");
    assert_eq!(of_file, figures(&folder, "loss --prompt When_Mary_and_John_went_to"));
    assert_eq!(of_file["loss"], folder.json("loss --task prompt.txt")["per_prompt"][0]["loss"]);
}

#[test]
fn a_mark_names_the_keys_of_a_knockout() {
    let folder = Folder::new();
    let prompt = "--prompt When_Mary_and_John --mark name=Mary";
    let found = folder.json(&format!("logits {prompt} --all --do knockout_attn_1_at=-1_keys=name"));
    let tokens = crate::common::ids(&found["tokens"]);
    let key = found["str_tokens"].as_array().unwrap().iter().position(|text| text == " Mary");
    let run = Run::new(&tokens).with(Intervention::knockout(1, key).at([-1]));
    let expected = folder.model().run(run).unwrap();
    let logits = numbers(&found["logits"][tokens.len() - 1]);
    assert!(logits.iter().map(|&logit| logit as f32).eq(expected.logits()[0].iter().copied()));

    let measured = format!("{prompt} --answer _Dan --metric prob");
    let swept = folder.json(&format!("sweep {measured} --knockout name --at -1 --layers 1"));
    let alone = folder.json(&format!("eval {measured} --do knockout_attn_1_at=-1_keys=name"));
    assert_eq!((&swept["metric"], &swept["axes"]), (&json!([alone["metric"]]), &json!(["layer"])));
}

#[test]
fn the_json_holds_the_librarys_figures() {
    let folder = Folder::new();
    let (model, example) = (folder.model(), Example::new([5, 6, 7]));
    let task = [example.clone()];
    let losses = token_losses(&model, &task, &|_, _| ()).unwrap().losses;
    assert_eq!(folder.json("loss --tokens 5,6,7")["loss"], json!(losses[0]));

    let found = folder.json("attention --tokens 5,6,7 --heads 1.3,0.2");
    let expected = attention_patterns(&model, &example, &[(0, 2)]).unwrap();
    assert_eq!(found["pattern"][1][2][1].as_f64().unwrap() as f32, expected.weights[0][2][1]);
    assert_eq!(found["axes"], json!(["head", "query", "key"]));

    let found = folder.json("lens --tokens 5,6,7 --top 2");
    let second = &found["layers"][0][1]["id"];
    let tracked = folder.json(&format!("lens --tokens 5,6,7 --track-id {second} --at -1"));
    assert_eq!(tracked["rank"][0], json!([2]));

    folder.write("other.jsonl", r#"{"clean": [9, 8]}"#);
    let found = folder.json("direction --positive ids.jsonl --negative other.jsonl --out d.json");
    let other = [Example::new([9, 8])];
    let expected =
        Direction::between(&model, &task, &other, SiteKind::ResidPre, &At::last(), &|_, _| ());
    let saved = Direction::load(&model, folder.path("d.json")).unwrap();
    assert_eq!(saved.vectors(), expected.unwrap().vectors());
    assert_eq!(found["direction"][1][3].as_f64().unwrap() as f32, saved.vectors()[1][3]);

    let saved =
        folder.json("activations --task ids.jsonl --at 1.. --sites blocks.*.hook_mlp_out --out a");
    assert_eq!(
        (&saved["tokens"], &saved["sites"][1]),
        (&json!(2), &json!("blocks.1.hook_mlp_out"))
    );
}

#[test]
fn a_list_of_factors_gives_a_reply_for_each() {
    let folder = Folder::new();
    folder.write("prompts.txt", "When Mary\nDan gave\n");
    let found = folder.json("generate --task prompts.txt -n 5 --do scale_mlp_0_by=1,-30.5");
    let reply = &found["replies"][3];
    assert_eq!((&reply["prompt"], &reply["by"]), (&json!(1), &json!(-30.5)));
    let alone = folder.json("generate --prompt Dan_gave -n 5 --do scale_mlp_0_by=-30.5");
    assert_eq!(reply["generated"], alone["generated"]);
    assert_ne!(reply["generated"], found["replies"][2]["generated"]);
}

#[test]
fn a_change_or_a_prompt_that_cannot_be_honoured_is_refused() {
    let folder = Folder::new();
    folder.write("v.json", format!("{:?}", [0.5; 48]));
    folder.write("prompts", "When Mary and John went\nDan gave 12 keys\n");
    for (line, cause) in [
        ("qk --head 0.1 --id 3 --do zero_mlp_0", "--do"),
        ("verify --tokens 3 --do zero_mlp_0", "--do"),
        ("logits --tokens 3 --do zero_mlp_0_at=generated", "nothing is generated"),
        ("logits --tokens 3 --do zero_mlp_0_at=subject", "no mark"),
        ("logits --tokens 3 --do corrupt_mlp_0", "--corrupt"),
        ("logits --tokens 3 --do scale_mlp_0_by=1,2", "several factors"),
        ("logits --tokens 3 --do add_resid_0_file=v.json --csv v.json", "overwrite an input"),
        ("logits --tokens 3 --do add_resid_0_file=w.json", "w.json"),
        ("logits --tokens 3 --chat", "text"),
        ("logits --prompt a --chat", "chat template"),
        ("logits --prompt a --task task.jsonl", "cannot be used with"),
        ("ov --head 0.1 --id 3 --chat", "--chat"),
        ("sweep --prompt a", "--answer"),
        ("sweep --prompt a --answer b", "--foil"),
        ("sweep --prompt a --answer b --foil c", "--corrupt"),
        ("sweep --task task.jsonl --knockout 0 --site mlp", "knockout"),
        ("intervene --task task.jsonl --do zero_mlp_0 --with mean", "the verb says"),
        ("intervene --task task.jsonl --do zero_mlp_0 --at 0", "--at goes with"),
        ("attention --task text.txt", "--to"),
        ("attention --task ids.jsonl --from 0 --to last", "swapped"),
        ("sweep --task ids.jsonl --knockout last --at 0", "swapped"),
        ("logits --tokens 3,4 --do knockout_attn_0_at=0_keys=1", "swapped"),
        ("intervene --task ids.jsonl --do knockout_attn_0_at=0_keys=1", "swapped"),
        ("loss --task prompts", "`.txt`"),
    ] {
        assert_mentions(&folder.run(line, 2).1, &[cause]);
    }
}

#[test]
fn a_figure_that_a_slip_would_explain_comes_with_a_warning() {
    let (_, stderr) = Folder::new().run("lens --prompt When_Mary --track a", 0);
    assert_mentions(&stderr, &["warning", "no leading space"]);
}

#[test]
fn the_help_lists_each_command_once_under_a_question() {
    let help = String::from_utf8(Folder::bare().arg("--help").output().unwrap().stdout).unwrap();
    let section_of = |command: &str| {
        let entry = format!("\n  {command} ");
        assert_eq!(help.matches(&entry).count(), 1, "{command}");
        help.split("\n\n").find(|section| section.contains(&entry)).unwrap().lines().next().unwrap()
    };
    assert_eq!(section_of("eval"), "What does the model do?");
    assert_eq!(section_of("sweep"), "Which parts cause that?");
    assert_eq!(section_of("completions"), "Checks and tools");
}
