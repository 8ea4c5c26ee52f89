//! Opening a folder or a hub id. Downloads are tested against a mock in `src/checkpoint/hub`.

use residuum::{Error, Repo};

#[test]
fn a_repo_can_be_shared_between_threads() {
    let repo = Repo::open("tests").unwrap().on_progress(|_, _, _| ());
    let shown = std::thread::scope(|scope| scope.spawn(|| format!("{:?}", repo.clone())).join());
    assert_eq!(shown.unwrap(), r#"Repo("tests")"#);
}

#[test]
fn a_missing_path_is_not_taken_for_an_id() {
    for path in
        ["./absent", "../absent", "/absent", "a/b/c", "absent/", "~/m", "a b", "a--b", "m@../x"]
    {
        let error = Repo::open(path).unwrap_err();
        assert!(matches!(error, Error::File { .. }), "{path}");
        assert!(error.to_string().contains("no such folder, and not a hub id"), "{error}");
    }
}

#[test]
fn a_file_is_refused_in_favour_of_its_folder() {
    assert!(Repo::open("Cargo.toml").unwrap_err().to_string().contains("give the folder"));
}

#[cfg(feature = "hub")]
#[test]
fn opening_an_id_does_not_ask_whether_it_exists() {
    assert!(Repo::open("nobody/no-such-model@step1000").is_ok());
}
