//! Outputs are checked before the work, and no result is lost.
#![cfg(unix)]

#[path = "../../src/checkpoint/hub/mock.rs"]
#[expect(dead_code, reason = "the library's own tests use the rest")]
mod mock;

use std::{
    fs,
    os::unix::fs::symlink,
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::{Folder, common::assert_mentions};

/// A folder whose model has no weights, so that a command fails as soon as it starts to work.
fn without_weights() -> Folder {
    let folder = Folder::new();
    fs::remove_file(folder.path("model.safetensors")).unwrap();
    folder
}

/// The names of the temporary files and locks in and below a folder.
fn hidden_files(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in folder.read_dir().unwrap().flatten() {
        let name = entry.file_name().into_string().unwrap();
        if name.starts_with(".residuum-") {
            names.push(name);
        } else if entry.file_type().unwrap().is_dir() {
            names.extend(hidden_files(&entry.path()));
        }
    }
    names
}

fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "the run never got that far");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

/// A command line that runs after a shell has run `setup`.
fn after(folder: &Folder, setup: &str, line: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{setup}; exec \"$0\" {line} --model .")]);
    shell.arg(env!("CARGO_BIN_EXE_residuum")).current_dir(folder.path(""));
    shell
}

/// Starts a run that claims its output, and then waits for a task on its standard input.
fn waiting_run(folder: &Folder, setup: &str, line: &str) -> Child {
    let mut command = after(folder, setup, &format!("{line} --task /dev/stdin"));
    let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    wait_until(|| {
        let mut locks =
            hidden_files(&folder.path("")).into_iter().filter(|name| name.contains("lock"));
        // Reading the kernel's list shows that the lock is held, without contending for it.
        locks.next().is_some() && holds_a_lock(&child)
    });
    child
}

fn holds_a_lock(child: &Child) -> bool {
    let locks = fs::read_to_string("/proc/locks");
    locks.map_or(true, |locks| locks.contains(&format!(" {} ", child.id())))
}

fn give_task(folder: &Folder, mut child: Child) -> Option<i32> {
    let mut task = fs::File::open(folder.path("ids.jsonl")).unwrap();
    std::io::copy(&mut task, &mut child.stdin.take().unwrap()).unwrap();
    child.wait().unwrap().code()
}

#[test]
fn a_bad_output_input_or_number_is_refused_before_the_model_is_opened() {
    let folder = without_weights();
    symlink("circle", folder.path("circle")).unwrap();
    let long_name = format!("sweep --task ids.jsonl --html {}", "n".repeat(300));
    let edit = "edit --prompt {}_went --subject Mary --target to --corpus text.txt";
    for (line, parts) in [
        ("sweep --task ids.jsonl --html text.txt/page", ["--html", "its folder is a file"]),
        ("sweep --task ids.jsonl --html page/", ["--html", "names a folder"]),
        ("sweep --task ids.jsonl --html page/.", ["--html", "names a folder"]),
        ("sweep --task ids.jsonl --html circle", ["--html", "circle"]),
        (&long_name, ["--html", "cannot be written"]),
        ("bigram fit --corpus text.txt --out text.txt/fit", ["--out", "its folder is a file"]),
        (&format!("{edit} --cache text.txt/cache"), ["--cache", "cannot be written"]),
        (&format!("{edit} --cache out/cache --out out"), ["--cache", "separate"]),
        ("heads --pairs absent.csv --template {}", ["absent.csv", "No such file"]),
        ("sweep --task ids.jsonl --estimate --steps 1001", ["--steps", "1000"]),
        ("bigram fit --corpus text.txt --rank 0", ["--rank", "0"]),
    ] {
        assert_mentions(&folder.run(line, 2).1, &parts);
    }
    assert_eq!(hidden_files(&folder.path("")), [""; 0]);
}

#[test]
fn a_folder_that_cannot_be_written_is_refused_before_the_model_is_opened() {
    use std::os::unix::{
        fs::{MetadataExt, PermissionsExt},
        process::CommandExt,
    };

    let folder = without_weights();
    fs::create_dir(folder.path("closed")).unwrap();
    fs::set_permissions(folder.path("closed"), fs::Permissions::from_mode(0o555)).unwrap();
    let mut command = folder.command("lens --tokens 1 --html closed/page");
    if folder.path("closed").metadata().unwrap().uid() == 0 {
        // Root may write anywhere, so a copy of the program is run as nobody.
        fs::set_permissions(folder.path(""), fs::Permissions::from_mode(0o755)).unwrap();
        let mut copy = Command::new("cp");
        assert!(copy.arg(command.get_program()).arg(folder.path("")).status().unwrap().success());
        let mut as_nobody = Command::new(folder.path("residuum"));
        as_nobody.args(command.get_args()).current_dir(folder.path("")).uid(65534);
        command = as_nobody;
    }
    let stderr = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert_mentions(&stderr, &["--html", "closed", "cannot be written", "permission denied"]);
}

#[test]
fn the_result_is_printed_even_if_a_write_fails() {
    let folder = Folder::new();
    for (line, key) in [
        ("sweep --task ids.jsonl --html out", "baseline"),
        ("bigram fit --corpus text.txt --epochs 1 --out out", "loss"),
        ("edit --neuron 0.1 --scale 0 --out out", "seconds"),
        ("discover --task ids.jsonl --max-heads 2 --eap out", "faithfulness"),
        ("probe --train pairs.csv --test pairs.csv --label attribute --out out", "majority"),
        ("sae train --corpus text.txt --site hook_embed --steps 2 --batch 8 --out out", "seconds"),
    ] {
        let output = after(&folder, "ulimit -f 1", &format!("{line} --json")).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{line}");
        assert!(serde_json::from_slice::<Value>(&output.stdout).unwrap()[key].is_f64());
        assert_mentions(&String::from_utf8(output.stderr).unwrap(), &["error", "too large"]);
        assert!(!folder.path("out").exists() && hidden_files(&folder.path("")).is_empty());
    }
}

#[test]
fn an_edit_goes_on_with_a_warning_if_its_statistics_cannot_be_cached() {
    let folder = Folder::new();
    let line = "edit --prompt {}.to --bos --subject Mary --target John --corpus text.txt --steps 1 --cache cache --json";
    let output = after(&folder, "ulimit -f 1", line).output().unwrap();
    assert_mentions(
        &String::from_utf8(output.stderr).unwrap(),
        &["warning", "statistics are not kept"],
    );
    assert_eq!(output.status.code(), Some(0));
    assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["facts"], 1);
}

#[test]
fn an_output_is_written_through_a_link() {
    let folder = Folder::new();
    fs::create_dir(folder.path("store")).unwrap();
    folder.write("store/old", "old");
    for (line, target, written) in [
        ("lens --tokens 1 --html link", "store/old", "store/old"),
        ("lens --tokens 1 --html link", "store/new", "store/new"),
        ("edit --neuron 0.1 --scale 0 --out link/", "store/model", "store/model/config.json"),
    ] {
        symlink(target, folder.path("link")).unwrap();
        folder.run(line, 0);
        assert!(folder.path("link").is_symlink());
        assert!(fs::read(folder.path(written)).unwrap().len() > 100);
        fs::remove_file(folder.path("link")).unwrap();
    }
}

#[test]
fn a_link_to_an_input_or_into_the_hubs_cache_is_refused() {
    let folder = Folder::new();
    fs::create_dir_all(folder.path("hub/models--a--b/blobs")).unwrap();
    folder.write("hub/models--a--b/blobs/e1", "cached");
    for target in ["ids.jsonl", "config.json", "hub/models--a--b/blobs/e1"] {
        let before = fs::read(folder.path(target)).unwrap();
        symlink(format!("../{target}"), folder.path("hub/link")).unwrap();
        assert_mentions(&folder.run("sweep --task ids.jsonl --html hub/link", 2).1, &["an input"]);
        assert_eq!(fs::read(folder.path(target)).unwrap(), before);
        fs::remove_file(folder.path("hub/link")).unwrap();
    }
}

#[test]
fn a_signal_leaves_no_temporary_file_even_behind_a_link() {
    let folder = Folder::new();
    folder.write("text.txt", "When Mary and John went to the park. ".repeat(20_000));
    fs::create_dir(folder.path("store")).unwrap();
    symlink("store/rows", folder.path("link")).unwrap();
    let line = "activations --corpus text.txt --sites blocks.1.attn.hook_z --isa scalar --out link";
    for (name, status) in [("INT", 130), ("TERM", 143)] {
        let mut child = folder.command(line).spawn().unwrap();
        // These are the lock and the file that is being filled.
        wait_until(|| hidden_files(&folder.path("store")).len() == 2);
        signal(&child, name);
        assert_eq!(child.wait().unwrap().code(), Some(status));
        assert_eq!(hidden_files(&folder.path("")), [""; 0]);
        assert!(!folder.path("store/rows").exists());
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_hang_up_ends_a_run_cleanly_unless_it_is_under_nohup() {
    let folder = Folder::new();
    // A signal that this test's own process ignores stays ignored in the child.
    let inherited = Command::new("sh").args(["-c", "kill -HUP $$"]).status().unwrap().success();
    if !inherited {
        let mut child = waiting_run(&folder, "true", "sweep --html page");
        let _open = child.stdin.take();
        signal(&child, "HUP");
        assert_eq!(child.wait().unwrap().code(), Some(129));
        assert_eq!(hidden_files(&folder.path("")), [""; 0]);
    }
    let child = waiting_run(&folder, "trap '' HUP", "sweep --html page");
    signal(&child, "HUP");
    assert_eq!(give_task(&folder, child), Some(0));
    assert!(folder.path("page").exists());
}

#[test]
fn a_second_run_with_the_same_output_is_refused() {
    let folder = Folder::new();
    symlink("share", folder.path("link")).unwrap();
    let first = waiting_run(&folder, "true", "sweep --shard 0/2 --out share");
    for line in [
        "sweep --task ids.jsonl --shard 1/2 --out share",
        "edit --neuron 0.1 --scale 0 --save link",
    ] {
        assert_mentions(&folder.run(line, 2).1, &["another run", "share"]);
    }
    folder.run("sweep --task ids.jsonl --shard 1/2 --out other", 0);
    assert_eq!(give_task(&folder, first), Some(0));
    folder.run("merge share other", 0);
    assert_eq!(hidden_files(&folder.path("")), [""; 0]);
}

#[test]
fn a_killed_run_keeps_nobody_out() {
    let folder = Folder::new();
    let mut child = waiting_run(&folder, "true", "sweep --html page");
    child.kill().unwrap();
    child.wait().unwrap();
    folder.run("sweep --task ids.jsonl --html page", 0);
    assert_eq!(hidden_files(&folder.path("")), [""; 0]);
}

#[test]
fn the_whole_page_is_written_when_standard_output_is_closed() {
    let folder = Folder::new();
    let line = "generate --tokens 5,6 -n 9 --html page";
    folder.run(line, 0);
    fs::rename(folder.path("page"), folder.path("expected")).unwrap();
    let closed = Stdio::from(std::io::pipe().unwrap().1);
    let status = folder.command(line).stdout(closed).status().unwrap();
    assert_eq!(status.code(), Some(0));
    assert_eq!(fs::read(folder.path("page")).unwrap(), fs::read(folder.path("expected")).unwrap());
}

#[test]
fn refresh_moves_a_cached_branch_and_a_retry_is_reported() {
    let folder = Folder::new();
    let branch = folder.path("hub/models--org--model/refs/main");
    fs::create_dir_all(branch.parent().unwrap()).unwrap();
    fs::write(&branch, "a".repeat(40)).unwrap();
    let newer = "b".repeat(40);
    let moved = mock::reply(200, &[("x-repo-commit", &newer), ("etag", "e1")], "");
    let mut answers = [mock::reply(503, &[], ""), moved].into_iter();
    let server = mock::Server::by_request(move |_| answers.next().unwrap());

    let mut command = Command::new(env!("CARGO_BIN_EXE_residuum"));
    command.args(["info", "--cpu", "--model", "org/model", "--refresh"]).env_clear();
    let output = command.env("HF_ENDPOINT", &server.url).env("HF_HOME", folder.path("")).output();
    assert_mentions(&String::from_utf8(output.unwrap().stderr).unwrap(), &["503", "trying again"]);
    assert_eq!((fs::read_to_string(branch).unwrap(), server.count("HEAD")), (newer, 2));
}

#[test]
fn no_file_that_a_model_is_read_from_is_written_over() {
    let folder = Folder::new();
    for name in ["pytorch_model.bin", "model_final.pth", "merges.txt"] {
        folder.write(name, "kept");
        let output = folder.command("logits --tokens 1,2").args(["--html", name]).output().unwrap();
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &["an input"]);
        assert_eq!(fs::read(folder.path(name)).unwrap(), b"kept");
    }
}

#[test]
fn a_judge_that_is_refused_writes_nothing() {
    let folder = Folder::new();
    folder.run("judge --task ids.jsonl --heads 0.1 --out judged.json --key foil=nope", 2);
    assert!(!folder.path("judged.json").exists());
}
