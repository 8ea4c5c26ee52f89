//! With no flag but those that ask the question, the figure is right or the input is refused.

use std::fs;

use serde_json::{Value, json};

use crate::{
    Folder,
    common::{assert_mentions, distance, numbers},
};

/// A result without what differs between two runs of one question.
fn figures(folder: &Folder, line: &str) -> Value {
    let mut json = folder.json(line);
    json.as_object_mut().unwrap().retain(|key, _| key != "seconds" && key != "warnings");
    json
}

#[test]
fn a_vector_as_wide_as_the_stream_goes_to_the_stream() {
    let folder = Folder::new();
    let vector: Vec<f32> = (0..48).map(|index| index as f32 / 9.0).collect();
    folder.write("v.json", format!("{vector:?}"));
    let line = "intervene --task ids.jsonl --add v.json --layers 1";
    assert_eq!(figures(&folder, line), figures(&folder, &format!("{line} --site resid")));
    assert_ne!(figures(&folder, line), figures(&folder, &format!("{line} --site head")));

    let line = "intervene --task ids.jsonl --add v.json --heads 1.2";
    assert_mentions(
        &folder.run(line, 2).1,
        &["--layers", "--site attn.hook_result", "--site head"],
    );
    let [z, result] =
        ["head", "attn.hook_result"].map(|site| figures(&folder, &format!("{line} --site {site}")));
    assert_ne!(z, result);
}

#[test]
fn vectors_from_torch_save_steer_as_the_same_numbers_in_json_do() {
    let folder = Folder::new();
    let rounded = |index: usize| half::bf16::from_f32(index as f32 / 50.0).to_f32();
    let rows = [0..48, 48..96].map(|row| row.map(rounded).collect::<Vec<_>>());
    folder.write("rows.json", format!("{rows:?}"));
    folder.write("first.json", format!("{:?}", rows[0]));
    folder.write("second.json", format!("{:?}", rows[1]));
    folder
        .write("one.json", format!("{:?}", (48..96).map(|x| x as f32 / 50.0).collect::<Vec<_>>()));
    let steered = |changes: &str| figures(&folder, &format!("logits --tokens 5,6 --do {changes}"));
    let by_hand = steered("add_resid_0_file=first.json --do add_resid_1_file=second.json");
    for name in ["one.pt", "rows.pt", "by-layer.pt", "list.pt"] {
        folder.write(name, fs::read(format!("tests/fixtures/vectors/{name}")).unwrap());
    }
    assert_eq!(steered("add_resid_1_file=one.pt"), steered("add_resid_1_file=one.json"));
    for name in ["rows.json", "rows.pt", "by-layer.pt", "list.pt"] {
        assert_eq!(steered(&format!("add_resid_all_file={name}")), by_hand, "{name}");
        let from = steered(&format!("add_mlp_0_from=1_file={name}"));
        assert_eq!(from, steered("add_mlp_0_file=second.json"), "{name}");
    }

    for name in ["layer-1.pt", "gap.pt", "by-hook.pt", "list-of-one.pt"] {
        folder.write(name, fs::read(format!("tests/fixtures/vectors/{name}")).unwrap());
    }
    for (change, plain) in [
        ("add_resid_1_file=layer-1.pt", "add_resid_1_file=second.json"),
        ("add_resid_0_from=1_file=layer-1.pt", "add_resid_0_file=second.json"),
        ("add_resid_0_file=gap.pt", "add_resid_0_file=first.json"),
        ("add_resid_0_from=2_file=gap.pt", "add_resid_0_file=second.json"),
        ("add_resid_1_file=by-hook.pt", "add_resid_1_file=second.json"),
        ("add_resid_1_file=list-of-one.pt", "add_resid_1_file=second.json"),
    ] {
        assert_eq!(steered(change), steered(plain), "{change}");
    }
    for (change, cause) in [
        ("add_resid_0_file=layer-1.pt", "has no layer 0, only 1"),
        ("add_resid_all_file=gap.pt", "has no layer 1, only 0, 2"),
    ] {
        assert_mentions(&folder.run(&format!("logits --tokens 5,6 --do {change}"), 2).1, &[cause]);
    }
    let line = "intervene --task ids.jsonl --layers 0 --add";
    assert_eq!(
        figures(&folder, &format!("{line} by-hook.pt")),
        figures(&folder, &format!("{line} first.json --site hook_resid_post"))
    );
}

#[test]
fn without_a_foil_the_answer_is_compared_with_the_mean_logit() {
    for family in ["gpt2", "gemma2", "llama"] {
        let folder = Folder::of(&crate::common::Spec::tiny(family).checkpoint());
        folder.write("one.jsonl", r#"{"clean": [5, 6, 7], "answer": [1]}"#);
        let logits = folder.model().logits(&[5, 6, 7]).unwrap();
        let mean = logits.iter().map(|&logit| f64::from(logit)).sum::<f64>() / logits.len() as f64;
        let found = folder.json("attribute --task one.jsonl");
        let parts = ["embed", "heads", "mlps", "bias"].map(|key| numbers(&found[key]).iter().sum());
        for total in [numbers(&found["total"])[0], parts.iter().sum::<f64>()] {
            assert!((total - (f64::from(logits[1]) - mean)).abs() < 1e-4, "{family}: {total}");
        }
    }
}

#[test]
fn a_file_as_people_type_it_gives_the_figures_of_a_clean_one() {
    let folder = Folder::new();
    let clean = r#"{"clean": "When Dan went to", "answer": " Mary", "foil": " John", "group": "A"}
                   {"clean": "When Mark went to", "answer": " John", "foil": " Mary", "group": "A"}"#;
    folder.write("clean.jsonl", clean);
    let expected = figures(&folder, "eval --task clean.jsonl");
    let items = format!(r#"{{"version": 2, "items": [{}]}}"#, clean.replace('\n', ","));
    for (name, text) in [
        (
            "a.csv",
            "clean,answer,foil,group\nWhen Dan went to,Mary,John,A\nWhen Mark went to,John ,Mary,a \n",
        ),
        (
            "b.csv",
            "clean,answers,foils,group\nWhen Dan went to,['Mary'],['John'],A\nWhen Mark went to,[' John'],['Mary'],a\n",
        ),
        ("c.json", &items),
    ] {
        folder.write(name, text);
        assert_eq!(figures(&folder, &format!("eval --task {name}")), expected, "{name}");
    }

    folder.write("clean.jsonl", r#"{"clean": "clean"} {"clean": "When Mary went"}"#);
    let expected = figures(&folder, "logits --task clean.jsonl");
    for (name, text) in [
        ("a.txt", "clean  \r\nWhen Mary went\t\r\n"),
        ("b.json", r#"["clean", "When Mary went"]"#),
        ("c.json", r#"{"sentences": ["clean", "When Mary went"]}"#),
    ] {
        folder.write(name, text);
        assert_eq!(figures(&folder, &format!("logits --task {name}")), expected, "{name}");
    }
}

#[test]
fn a_tables_answer_gets_no_space_where_writing_has_none() {
    let folder = Folder::new();
    for (prompt, answer) in
        [("When Mary (", "to"), ("gave 1", "2"), ("Dan 是", "to"), ("Dan", "北")]
    {
        folder.write("a.csv", format!("clean,answer\n{prompt},{answer}\n"));
        folder.write("a.jsonl", json!({"clean": prompt, "answer": answer}).to_string());
        assert_eq!(figures(&folder, "eval --task a.csv"), figures(&folder, "eval --task a.jsonl"));
    }
}

#[test]
fn the_spellings_of_a_label_are_one_class() {
    let folder = Folder::new();
    folder.write("train.csv", "text,label\nMary,pos\nJohn,POS\nDan,pos \nto,neg\n");
    folder.write("test.csv", "text,label\nMary,Pos\nto,NEG\n");
    let found = folder.json("probe --train train.csv --test test.csv");
    assert_eq!((&found["labels"], &found["majority"]), (&json!(["neg", "pos"]), &json!(0.5)));
}

#[test]
fn what_would_give_a_meaningless_figure_is_refused_with_its_cause() {
    let folder = Folder::new();
    folder.write("zeros.json", format!("{:?}", [0.0; 48]));
    folder.write("v.gguf", b"GGUF\x03\0\0\0");
    folder.write("no-foil.csv", "clean,answer,foil\nDan,to,and\nMary,to,\n");
    folder.write("no-answer.csv", "clean,answer,foil\nDan, ,and\nMary,to,and\n");
    folder.write("wrong.csv", "id,clean,answer,wrong\n1,Dan,to,and\n");
    folder.write("right.csv", "clean,right\nWhen Dan,to\n");
    folder.write("list.csv", "clean,answer\nDan,['to']\n");
    folder.write("pair.json", r#"{"clean": "Dan", "corrupt": "Dan", "answers": [" to", " and"]}"#);
    folder.write("years.csv", "clean,correct_idx\n1732 to 17,32\n");
    folder.write("splits.json", r#"{"train": [{"clean": "Dan"}], "test": [{"clean": "Dan"}]}"#);
    folder.write("choices.json", r#"{"question": "Dan", "choices": ["to", "and"]}"#);
    folder.write("reply.jsonl", r#"{"clean": [5, 6], "answer": [7, 8, 9]}"#);
    for (line, causes) in [
        ("eval --task no-foil.csv", &["line 3", "no `foil`"][..]),
        ("eval --task no-foil.csv --metric logprob", &["line 3", "no `foil`"]),
        ("attribute --task no-foil.csv", &["line 3", "no `foil`"]),
        ("sweep --task no-foil.csv --with zero --metric accuracy", &["line 3", "no `foil`"]),
        ("eval --task no-answer.csv", &["line 2", "no `answer`"]),
        ("eval --task wrong.csv", &["--key foil=wrong", "--metric logprob"]),
        ("eval --task right.csv", &["--key answer=right", "--metric loss"]),
        ("eval --task list.csv", &["a list goes under `answers`"]),
        ("eval --task pair.json", &["--key foil=answers.1", "--key answers=answers"]),
        ("eval --task years.csv", &["--key year=correct_idx"]),
        ("logits --task splits.json", &["`train`, `test`"]),
        ("logits --task choices.json", &["no `clean`"]),
        ("eval --task ids.jsonl --metric kl", &["would be 0"]),
        ("logits --tokens 3 --do add_resid_0_file=zeros.json", &["length of 0"]),
        ("generate --tokens 3 --layers 0 --add zeros.json --project-out", &["length of 0"]),
        ("logits --tokens 3 --do add_resid_0_file=v.gguf", &["v.gguf", "cut off"]),
        ("logits --prompt When_Mary --mark a=When --mark a=Mary", &["--mark", "twice"]),
        (
            "direction --positive reply.jsonl --negative reply.jsonl",
            &["the two sides are the same"],
        ),
        ("logits --task reply.jsonl --do zero_mlp_0_at=generated", &["nothing is generated"]),
        (
            "eval --task reply.jsonl --metric kl --do zero_mlp_0_at=generated",
            &["nothing is generated"],
        ),
        ("logits --tokens 3 --do zero_mlp_0_at=except:0", &["leaves out every one"]),
        ("activations --corpus task.jsonl --sites hook_embed --out a", &["plain text"]),
        (
            "edit --prompt {}_went --subject Mary --target to --corpus text.txt",
            &["first token", "--bos"],
        ),
    ] {
        assert_mentions(&folder.run(line, 2).1, causes);
    }
    // The accuracy beside the metric would read the foils.
    assert_mentions(&folder.run("eval --task wrong.csv --metric logprob", 0).1, &["foil=wrong"]);
    for line in [
        "eval --task wrong.csv --key foil=wrong",
        "eval --task pair.json --key answers=answers",
        "eval --task pair.json --key answer=answers.0 --key foil=answers.1",
    ] {
        assert_eq!(folder.run(line, 0).1, "", "{line}");
    }
}

#[test]
fn every_command_that_takes_positions_reaches_an_answers_tokens() {
    let folder = Folder::new();
    folder.write("a.jsonl", r#"{"clean": [5, 6], "answer": [7, 8, 9]}"#);
    folder.write("b.jsonl", r#"{"clean": [5, 6], "answer": [3, 4]}"#);
    folder.write("joined-a.jsonl", r#"{"clean": [5, 6, 7, 8, 9]}"#);
    folder.write("joined-b.jsonl", r#"{"clean": [5, 6, 3, 4]}"#);
    for (line, key) in [
        ("direction --positive FILEa.jsonl --negative FILEb.jsonl --at AT", "direction"),
        ("attention --task FILEa.jsonl --from AT --to 0", "attention"),
        ("activations --task FILEa.jsonl --sites hook_embed --out FILEout --at AT", "tokens"),
    ] {
        for (at, joined_at) in [("generated", "2.."), ("all", "all")] {
            let found = folder.json(&line.replace("FILE", "").replace("AT", at));
            let joined = folder.json(&line.replace("FILE", "joined-").replace("AT", joined_at));
            assert_eq!(found[key], joined[key], "{line} at {at}");
        }
    }
    let ranks = |line: &str| numbers(&folder.json(&format!("lens --track-id 3 {line}"))["rank"]);
    let found = ranks("--task a.jsonl --at generated");
    assert_eq!(distance(&found, &ranks("--tokens 5,6,7,8,9 --at 2..")), 0.0);
}

#[test]
fn an_answers_tokens_are_not_read_where_nobody_means_them() {
    let folder = Folder::new();
    folder.write("bare.jsonl", r#"{"clean": [5, 6, 4]}"#);
    folder.write("short.jsonl", r#"{"clean": [5, 6, 4], "answer": [7]}"#);
    folder.write("reply.jsonl", r#"{"clean": [5, 6, 4], "answer": [7, 8, 9]}"#);
    folder.write("several.jsonl", r#"{"clean": [5, 6, 4], "answers": [[7, 8], [9, 3]]}"#);
    let saving = "activations --sites hook_embed --out out";
    for (line, task, key) in [
        (saving, "several", "tokens"),
        (&format!("{saving} --at -2.."), "reply", "tokens"),
        ("attention --from -2.. --to 1..", "reply", "attention"),
        ("lens --track-id 3 --at -2..", "reply", "rank"),
        ("lens --track-id 3 --at all", "reply", "rank"),
    ] {
        let [found, bare] =
            [task, "bare"].map(|name| folder.json(&format!("{line} --task {name}.jsonl")));
        assert_eq!(found[key], bare[key], "{line}");
    }
    let refusal = folder.run(&format!("{saving} --task several.jsonl --at generated"), 2).1;
    assert_mentions(&refusal, &["several answers"]);
    assert_eq!(
        numbers(&folder.json("lens --track-id 3 --task short.jsonl --at generated")["rank"]),
        numbers(&folder.json("lens --track-id 3 --tokens 5,6,4,7 --at 3")["rank"])
    );
}

#[test]
fn a_direction_leaves_out_the_first_position_unless_it_is_named_alone() {
    let folder = Folder::new();
    folder.write("a.jsonl", r#"{"clean": [5, 6, 7]}"#);
    folder.write("b.jsonl", r#"{"clean": [8, 9]}"#);
    folder.write("first-a.jsonl", r#"{"clean": [5]}"#);
    folder.write("first-b.jsonl", r#"{"clean": [8]}"#);
    let line = |a: &str, b: &str, at: &str| {
        format!("direction --positive {a}.jsonl --negative {b}.jsonl --at {at}")
    };
    let at = |at: &str| folder.json(&line("a", "b", at))["direction"].clone();
    assert_eq!(at("all"), at("1.."));
    assert_eq!(at("0,1"), at("1"));
    assert_eq!(at("0"), folder.json(&line("first-a", "first-b", "last"))["direction"]);
    for at in ["all", "last"] {
        assert_mentions(&folder.run(&line("a", "first-b", at), 2).1, &["first-b.jsonl", "--bos"]);
    }
}

#[test]
fn a_loss_or_a_divergence_is_not_refused_for_answers_that_it_does_not_use() {
    let folder = Folder::new();
    folder.write("bare.txt", "When Dan\nWhen Mary\n");
    folder.write("blank-foil.csv", "clean,answer,foil\nWhen Dan,to,and\nWhen Mary,to,\n");
    folder.write("blank-answer.csv", "clean,answer\nWhen Dan,\nWhen Mary,to\n");
    folder.write("list.csv", "clean,answer,foil\nWhen Dan,to,['to']\nWhen Mary,to,and\n");
    let pair = |clean| json!({"clean": clean, "corrupt": clean, "answers": [" to", " and"]});
    folder.write("pair.json", json!([pair("When Dan"), pair("When Mary")]).to_string());
    for metric in ["loss", "kl --do zero_mlp_0"] {
        let found = |task: &str| figures(&folder, &format!("eval --task {task} --metric {metric}"));
        for task in ["blank-foil.csv", "blank-answer.csv", "list.csv", "pair.json"] {
            assert_eq!(found(task), found("bare.txt"), "{task} under {metric}");
        }
        assert!(found("task.jsonl")["accuracy"].is_number());
    }
}

#[test]
fn a_chats_loss_counts_only_the_tokens_of_its_turns() {
    let folder = Folder::new();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        folder.write(name, fs::read(format!("tests/fixtures/chat/{name}")).unwrap());
    }
    let prompt = "--chat --prompt _Mary_went_to";
    let found = folder.json(&format!("loss {prompt}"));
    let tokens = found["str_tokens"].as_array().unwrap()[1..].iter();
    let counted = tokens.zip(found["loss"].as_array().unwrap()).filter(|(_, loss)| !loss.is_null());
    let (text, losses): (String, Vec<f64>) =
        counted.map(|(token, loss)| (token.as_str().unwrap(), loss.as_f64().unwrap())).unzip();
    assert_eq!(text.trim(), "Mary went to");
    let mean = losses.iter().sum::<f64>() / losses.len() as f64;
    for figure in [&found["mean"], &folder.json(&format!("eval {prompt}"))["metric"]] {
        assert!((figure.as_f64().unwrap() - mean).abs() < 1e-9, "{figure}");
    }

    // The changelog's way to count the template too.
    let ids = found["tokens"].to_string().replace(['[', ']'], "");
    let whole = folder.json(&format!("loss --tokens {ids}"));
    assert!(whole["loss"].as_array().unwrap().iter().all(Value::is_number));
}

#[test]
fn the_next_run_removes_what_a_killed_one_left_but_not_what_a_live_one_is_writing() {
    let folder = Folder::new();
    folder.write(".residuum-1-dead", "half");
    fs::create_dir(folder.path(".residuum-2-folder")).unwrap();
    folder.write(".residuum-2-folder/part", "half");
    folder.write(".residuum-notes", "the user's");
    let live = fs::File::create(folder.path(".residuum-3-live")).unwrap();
    live.lock().unwrap();
    folder.run("logits --tokens 5 --csv out.csv", 0);
    let names = ["1-dead", "2-folder", "notes", "3-live"];
    let remain = names.map(|name| folder.path(&format!(".residuum-{name}")).exists());
    assert_eq!(remain, [false, false, true, true]);
}

#[test]
fn a_warning_travels_with_the_result_and_with_what_is_saved() {
    let folder = Folder::new();
    let task = String::from_utf8(std::fs::read(folder.path("task.jsonl")).unwrap()).unwrap();
    folder.write("odd.jsonl", task.replace("went to", "went\u{a0}to"));
    let has_it = |json: Value| json["warnings"].to_string().contains("no-break space");
    assert!(has_it(folder.json("sweep --task odd.jsonl --html page.html")));
    assert!(std::fs::read_to_string(folder.path("page.html")).unwrap().contains("no-break space"));
    assert_eq!(folder.json("sweep --task task.jsonl")["warnings"], json!([]));

    for line in ["discover --max-heads 2 --out heads.json", "judge --circuit heads.json"] {
        let printed = folder.run(&format!("{line} --task odd.jsonl --json"), 0).0;
        assert_eq!(printed.matches("\"warnings\"").count(), 1, "{line}");
    }
    folder.run("graph --prompt went\u{a0}to --html graph.html", 0);
    assert!(fs::read_to_string(folder.path("graph.html")).unwrap().contains("no-break space"));

    for (saves, opens) in [
        ("sweep --task odd.jsonl --shard 0/1 --out share.json", "merge share.json"),
        (
            "discover --task odd.jsonl --max-heads 2 --out circuit.json",
            "intervene --task task.jsonl --circuit circuit.json",
        ),
        (
            "direction --positive odd.jsonl --negative task.jsonl --out way.json",
            "logits --tokens 3 --do add_resid_1_file=way.json",
        ),
    ] {
        folder.json(saves);
        assert!(has_it(folder.json(opens)), "{opens}");
    }
}
