//! With other programs: pages in Chromium, graphs in Graphviz, and shares under GNU parallel.

use std::{fs, process::Command};

use serde_json::json;

use crate::{
    Folder,
    common::{assert_mentions, read_json},
};

fn run(folder: &Folder, program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).current_dir(folder.path("")).output();
    let output = output.unwrap_or_else(|error| panic!("{program} is needed: {error}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// What a command's page shows once its script, and then `action`, have run.
fn drawn(folder: &Folder, line: &str, action: &str) -> String {
    folder.run(&format!("{line} --html page.html"), 0);
    let page = fs::read_to_string(folder.path("page.html")).unwrap();
    folder.write("page.html", format!("{page}<script>{action}</script>"));
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
        --disable-component-update --disable-sync --user-data-dir=profile --dump-dom page.html";
    // Chromium's sandbox does not start as root.
    let as_root = (run(folder, "id", &["-u"]).trim() == "0").then_some("--no-sandbox");
    let dom = run(folder, "chromium", &flags.split(' ').chain(as_root).collect::<Vec<_>>());
    dom.split_once("<main>").unwrap().1.split_once("<script id=\"data\"").unwrap().0.into()
}

#[test]
#[ignore = "needs Chromium"]
fn pages_draw_their_figures_and_answer_the_pointer() {
    let folder = Folder::new();
    let hover = "document.querySelectorAll('td')[6].dispatchEvent(new MouseEvent('mousemove', {bubbles: true}))";
    let (map, found) =
        (drawn(&folder, "sweep --task ids.jsonl", hover), folder.json("sweep --task ids.jsonl"));
    assert_eq!((map.matches("<td").count(), map.matches("class=\"legend\"").count()), (8, 1));
    let tip = map.rsplit_once("1, 2:").unwrap().1.split_once("</div>").unwrap().0;
    let change = found["metric"][1][2].as_f64().unwrap() - found["baseline"].as_f64().unwrap();
    assert!((tip.trim().parse::<f64>().unwrap() / change - 1.0).abs() < 1e-3);

    let pick = "const s = document.querySelector('select'); s.selectedIndex = 5; s.dispatchEvent(new Event('change'))";
    let [first, picked] = ["", pick].map(|action| drawn(&folder, "heads --prompt abab", action));
    assert_mentions(&first, &["<canvas", "<option>1.3</option>", "Induction"]);
    assert_ne!(first, picked);
    assert_mentions(
        &drawn(&folder, "discover --task task.jsonl --max-edges 9", ""),
        &["<polyline", ">logits</text>", "Necessity"],
    );
}

#[test]
#[ignore = "needs Chromium"]
fn hostile_tokens_stay_text_in_every_kind_of_page() {
    let (folder, hostile) =
        (Folder::new(), "</script><!--<img/src=x/onerror=document.body.remove()>\u{1b}");
    let mut tokenizer = read_json(folder.path("tokenizer.json"));
    tokenizer["added_tokens"].as_array_mut().unwrap().push(json!({
        "id": 85, "content": hostile, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": false,
    }));
    folder.write("tokenizer.json", tokenizer.to_string());
    folder.write("text.txt", format!("a{hostile}b{hostile}"));
    for line in [
        "lens --tokens 5,85",
        "heads --tokens 85,85",
        "neuron 0.1,0.2,0.3 --corpus text.txt",
        "generate --tokens 85",
    ] {
        let page = drawn(&folder, line, "");
        assert_mentions(&page, &["&lt;/script&gt;&lt;!--&lt;img"]);
        assert!(!page.contains('\u{1b}') && !page.contains("<img src"), "{line}");
    }
}

#[test]
#[ignore = "needs Graphviz"]
fn graphviz_draws_every_edge() {
    let folder = Folder::new();
    let found = folder.json("discover --task task.jsonl --max-edges 15 --dot circuit.dot");
    let edges = run(&folder, "dot", &["-Tsvg", "circuit.dot"]).matches("class=\"edge\"").count();
    assert_eq!(edges, found["edges"].as_array().unwrap().len());
}

#[test]
#[ignore = "needs GNU parallel"]
fn shares_from_gnu_parallel_merge_into_the_single_sweep() {
    let folder = Folder::new();
    let job = "sweep --model . --task ids.jsonl --threads 1 --shard {}/3 --out share-{} ::: 1 2 3";
    let arguments = ["--quote", env!("CARGO_BIN_EXE_residuum")].into_iter().chain(job.split(' '));
    run(&folder, "parallel", &arguments.collect::<Vec<_>>());
    assert_eq!(
        folder.json("merge share-1 share-2 share-3")["metric"],
        folder.json("sweep --task ids.jsonl")["metric"]
    );
}
