//! With other programs: graphs in Graphviz, and shares under GNU parallel.

use std::process::Command;

use crate::Folder;

fn run(folder: &Folder, program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).current_dir(folder.path("")).output();
    let output = output.unwrap_or_else(|error| panic!("{program} is needed: {error}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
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
