mod recovery;

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use tempfile::{TempDir, tempdir};

use super::{
    mock::{STALL, Server, reply},
    *,
};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const NEWER: &str = "ffffffffffffffffffffffffffffffffffffffff";
const BODY: &str = "0123456789";

fn settings(server: &Server, cache: &TempDir) -> Settings {
    Settings {
        cache: cache.path().into(),
        endpoint: server.url.clone(),
        token: Some("secret".into()),
        login_has_expired: false,
        offline: false,
        proxies: proxy::Proxies::default(),
        lookup_timeout: Duration::from_secs(2_000_000),
        download_timeout: Duration::from_secs(30),
        first_pause: Duration::from_millis(1),
        longest_pause: Duration::from_secs(2),
    }
}

fn hub(server: &Server, cache: &TempDir) -> Hub {
    Hub::new("org/model", "main", settings(server, cache))
}

fn file(commit: &str, etag: &str) -> String {
    reply(200, &[("x-repo-commit", commit), ("etag", &format!("W/\"{etag}\""))], BODY)
}

/// A hub that has every file but `absent`.
fn plain() -> Server {
    Server::new(|path| match path.ends_with("/absent") {
        true => reply(404, &[("x-error-code", "EntryNotFound"), ("x-repo-commit", COMMIT)], ""),
        false => file(COMMIT, "e1"),
    })
}

fn get(hub: &Hub, name: &str) -> Result<String> {
    Ok(fs::read_to_string(hub.find(&[name], &|_, _, _| ())?.unwrap().1).unwrap())
}

fn blobs(cache: &TempDir) -> usize {
    fs::read_dir(cache.path().join("models--org--model/blobs")).map_or(0, Iterator::count)
}

#[track_caller]
fn fails_cleanly(server: &Server, advice: &str) {
    let cache = tempdir().unwrap();
    let message = get(&hub(server, &cache), "a").unwrap_err().to_string();
    assert!(message.starts_with("org/model: ") && message.contains(advice), "{message}");
    assert_eq!(blobs(&cache), 0);
    assert!(!cache.path().join("models--org--model/snapshots").exists());
}

#[test]
fn a_download_is_laid_out_as_python_expects_and_reports_progress() {
    let (server, cache) = (plain(), tempdir().unwrap());
    let calls = Arc::new(Mutex::new(Vec::new()));
    let log = calls.clone();
    let progress = move |name: &str, done, total| {
        log.lock().unwrap().push(format!("{name} {done}/{total}"));
    };
    let found = hub(&server, &cache).find(&["absent", "sub/a"], &progress).unwrap();
    let folder = cache.path().join("models--org--model");
    let path = folder.join("snapshots").join(COMMIT).join("sub/a");
    assert_eq!(found, Some((1, path.clone())));
    assert_eq!(fs::read_to_string(&path).unwrap(), BODY);
    #[cfg(unix)]
    assert_eq!(path.read_link().unwrap(), PathBuf::from("../../../blobs/e1"));
    assert_eq!(fs::read_to_string(folder.join("refs/main")).unwrap(), COMMIT);
    assert!(folder.join(".no_exist").join(COMMIT).join("absent").is_file());
    assert!(cache.path().join(".locks/models--org--model/e1.lock").is_file());
    assert_eq!(calls.lock().unwrap().last().unwrap(), "sub/a 10/10");
}

#[test]
fn what_is_cached_needs_no_request() {
    let (server, cache) = (plain(), tempdir().unwrap());
    hub(&server, &cache).find(&["absent", "a"], &|_, _, _| ()).unwrap();
    let (before, hub) = (server.count(""), hub(&server, &cache));
    assert_eq!(hub.find(&["unasked", "a"], &|_, _, _| ()).unwrap().unwrap().0, 1);
    assert_eq!(hub.find(&["absent"], &|_, _, _| ()).unwrap(), None);
    assert_eq!(server.count(""), before);
}

#[test]
fn only_the_preferred_weights_are_downloaded() {
    use crate::checkpoint::weight_files::USUAL_NAMES;
    for (index, preferred) in USUAL_NAMES.into_iter().enumerate() {
        let server = Server::new(move |path| {
            match USUAL_NAMES[index..].iter().any(|name| path.ends_with(name)) {
                true => file(COMMIT, "e1"),
                false => {
                    reply(404, &[("x-error-code", "EntryNotFound"), ("x-repo-commit", COMMIT)], "")
                }
            }
        });
        let cache = tempdir().unwrap();
        let (_, path) = hub(&server, &cache).find(&USUAL_NAMES, &|_, _, _| ()).unwrap().unwrap();
        assert!(path.ends_with(preferred));
        assert_eq!(server.count("GET"), 1);
    }
}

#[test]
fn offline_sends_nothing() {
    let (server, cache) = (plain(), tempdir().unwrap());
    let hub =
        Hub::new("org/model", "main", Settings { offline: true, ..settings(&server, &cache) });
    assert!(get(&hub, "a").unwrap_err().to_string().contains("HF_HUB_OFFLINE"));
    assert_eq!(server.count(""), 0);
}

#[test]
fn all_files_come_from_one_commit_while_the_branch_moves() {
    let moved = AtomicBool::new(false);
    let server = Server::new(move |path| match path.contains("/refs%2Fpr%2F1/") {
        true if moved.swap(true, Relaxed) => file(NEWER, "e2"),
        _ => file(COMMIT, "e1"),
    });
    let cache = tempdir().unwrap();
    let hub = &Hub::new("org/model", "refs/pr/1", settings(&server, &cache));
    thread::scope(|scope| {
        for name in ["a", "b", "c"] {
            scope.spawn(move || assert_eq!(get(hub, name).unwrap(), BODY));
        }
    });
    assert_eq!(server.count("/refs%2Fpr%2F1/"), 1);
    assert_eq!(fs::read_dir(hub.cache.snapshot(COMMIT, "")).unwrap().count(), 3);
}

#[test]
fn runs_at_the_same_time_download_once() {
    let (server, cache) = (plain(), tempdir().unwrap());
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(get(&hub(&server, &cache), "a").unwrap(), BODY));
        }
    });
    assert_eq!((server.count("GET"), blobs(&cache)), (1, 1));
}

#[test]
fn a_lost_blob_is_downloaded_again() {
    let (server, cache) = (plain(), tempdir().unwrap());
    let hub = hub(&server, &cache);
    get(&hub, "a").unwrap();
    fs::remove_file(hub.cache.blob("e1")).unwrap();
    assert_eq!(get(&hub, "a").unwrap(), BODY);
    assert_eq!(blobs(&cache), 1);
}

#[test]
fn a_401_after_a_login_has_expired_says_so_and_what_to_do() {
    let advice = "the log-in has expired; run `hf auth login`";
    let told = Server::new(|_| reply(401, &[("x-error-message", "OAuth token has expired")], ""));
    fails_cleanly(&told, advice);
    let gated = Server::new(|_| reply(401, &[("x-error-code", "GatedRepo")], ""));
    let cache = tempdir().unwrap();
    let expired = Settings { token: None, login_has_expired: true, ..settings(&gated, &cache) };
    let message = get(&Hub::new("org/model", "main", expired), "a").unwrap_err().to_string();
    assert!(message.contains(advice), "{message}");
}

#[test]
fn an_optional_file_that_exists_and_cannot_be_fetched_is_an_error() {
    let server = Server::by_request(|request| match request.starts_with("HEAD") {
        true => file(COMMIT, "e1"),
        false => reply(403, &[], ""),
    });
    let cache = tempdir().unwrap();
    let result = hub(&server, &cache).find_optional("tokenizer_config.json", &|_, _, _| ());
    assert!(result.unwrap_err().to_string().contains("cannot get tokenizer_config.json"));
}

#[test]
fn the_token_follows_redirects_only_within_the_hub() {
    let store = Server::new(|_| reply(200, &[], BODY));
    let target = format!("{}/blob", store.url);
    let server = Server::new(move |path| {
        if path.starts_with("/org/") {
            return reply(307, &[("location", "/renamed")], "");
        }
        let about = [("x-repo-commit", COMMIT), ("x-linked-etag", "\"e1\""), ("location", &target)];
        reply(302, &about, "moved")
    });
    assert_eq!(get(&hub(&server, &tempdir().unwrap()), "a").unwrap(), BODY);
    assert_eq!((server.count("Bearer secret"), server.count("")), (4, 4));
    assert_eq!((store.count("secret"), store.count("")), (0, 1));
}

#[test]
fn a_refusal_says_what_to_do() {
    for (status, header, advice) in [
        (401, ("x-error-code", "GatedRepo"), "accept its terms"),
        (401, ("x-error-message", "Invalid username or password."), "check the spelling"),
        (401, ("x-error-message", "Invalid credentials in Authorization header"), "the token"),
        (401, ("x-error-code", "RepoNotFound"), "the token is wrong"),
        (404, ("x-error-code", "RepoNotFound"), "check the spelling"),
        (404, ("server", "mirror"), "check the spelling"),
        (404, ("x-error-code", "RevisionNotFound"), "no such revision"),
        (403, ("server", "hub"), "HF_TOKEN"),
        (429, ("retry-after", "17"), "17 seconds"),
        (429, ("ratelimit", "\"resolvers\";r=0;t=55"), "55 seconds"),
        (503, ("server", "hub"), "try again later"),
        (302, ("location", "/again"), "without end"),
    ] {
        fails_cleanly(&Server::new(move |_| reply(status, &[header], "")), advice);
    }
}

#[test]
fn a_bare_404_in_a_model_that_exists_is_an_absent_file() {
    let server = Server::new(|path| match path.ends_with("config.json") {
        true => file(COMMIT, "e1"),
        false => reply(404, &[], ""),
    });
    assert_eq!(hub(&server, &tempdir().unwrap()).find(&["a"], &|_, _, _| ()).unwrap(), None);
}

#[test]
fn a_file_of_the_wrong_length_never_becomes_a_blob() {
    let of_size = |size| {
        let about = [("x-repo-commit", COMMIT), ("etag", "e1"), ("x-linked-size", size)];
        Server::new(move |_| reply(200, &about, BODY))
    };
    fails_cleanly(&of_size("9"), "more bytes");

    let cache = tempdir().unwrap();
    let hub = hub(&of_size("11"), &cache);
    let message = get(&hub, "a").unwrap_err().to_string();
    assert!(message.contains("cut off after 10 bytes"), "{message}");
    assert!(!hub.cache.blob("e1").exists() && hub.cached("a").is_none());
}

#[test]
fn the_server_cannot_name_paths_outside_the_cache() {
    fails_cleanly(&Server::new(|_| file(COMMIT, "../../e1")), "no valid etag");
    fails_cleanly(&Server::new(|_| file("../../c", "e1")), "no valid commit");
}

#[test]
fn a_silent_server_times_out() {
    let (cache, brief) = (tempdir().unwrap(), Duration::from_millis(200));
    let server = Server::new(|_| STALL.into());
    let quick = Settings { lookup_timeout: brief, ..settings(&server, &cache) };
    let message = get(&Hub::new("org/model", "main", quick), "a").unwrap_err().to_string();
    assert!(message.contains("HF_HUB_ETAG_TIMEOUT"), "{message}");

    let server = Server::new(|_| file(COMMIT, "e1").trim_end_matches("789").to_owned() + STALL);
    let quick = Settings { download_timeout: brief, ..settings(&server, &cache) };
    let message = get(&Hub::new("org/model", "main", quick), "a").unwrap_err().to_string();
    assert!(message.contains("HF_HUB_DOWNLOAD_TIMEOUT"), "{message}");
    assert!(hub(&server, &cache).cached("a").is_none());
}

#[test]
fn a_cache_that_cannot_be_written_is_told_from_a_network_fault() {
    let (server, cache) = (plain(), tempdir().unwrap());
    let hub = hub(&server, &cache);
    fs::create_dir(hub.cache.folder()).unwrap();
    fs::write(hub.cache.folder().join("blobs"), "").unwrap();
    assert!(get(&hub, "a").unwrap_err().to_string().contains("HF_HUB_CACHE"));
}

#[test]
fn a_commit_may_have_64_digits() {
    let commit = "ab".repeat(32);
    let answer = file(&commit, "e1");
    let server = Server::new(move |_| answer.clone());
    let cache = tempdir().unwrap();
    assert_eq!(get(&hub(&server, &cache), "a").unwrap(), BODY);
    let offline = Settings { offline: true, ..settings(&server, &cache) };
    assert_eq!(get(&Hub::new("org/model", &commit, offline), "a").unwrap(), BODY);
}

#[test]
fn a_relative_redirect_is_followed() {
    let server = Server::new(|path| match path {
        "/org/model/stored/a?x=1" => file(COMMIT, "e1"),
        _ => reply(307, &[("location", "../../stored/a?x=1")], ""),
    });
    assert_eq!(get(&hub(&server, &tempdir().unwrap()), "a").unwrap(), BODY);
}

#[test]
fn a_download_goes_through_a_socks_proxy() {
    use std::{
        io::{self, Read, Write},
        net::{TcpListener, TcpStream},
    };

    let (server, cache) = (plain(), tempdir().unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy_url = format!("socks5://{}", listener.local_addr().unwrap());
    let hub_address = server.url.trim_start_matches("http://").to_owned();
    let (connected, connections) = std::sync::mpsc::channel();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            // The greeting lists ways to log in, and the request names an IPv4 address and a port.
            let mut greeting = [0; 2];
            client.read_exact(&mut greeting).unwrap();
            client.read_exact(&mut vec![0; greeting[1].into()]).unwrap();
            client.write_all(&[5, 0]).unwrap();
            client.read_exact(&mut [0; 10]).unwrap();
            client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
            connected.send(()).unwrap();
            let mut hub = TcpStream::connect(&hub_address).unwrap();
            let mut upward = (client.try_clone().unwrap(), hub.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut upward.0, &mut upward.1));
            io::copy(&mut hub, &mut client).unwrap();
        }
    });
    let proxies =
        proxy::Proxies::from_variables(|name| (name == "ALL_PROXY").then(|| proxy_url.clone()));
    let hub = Hub::new("org/model", "main", Settings { proxies, ..settings(&server, &cache) });
    assert_eq!(get(&hub, "a").unwrap(), BODY);
    assert_eq!(connections.try_iter().count(), 2);
}

#[test]
fn refreshing_moves_a_cached_branch_and_keeps_unchanged_files() {
    let cache = tempdir().unwrap();
    get(&hub(&plain(), &cache), "a").unwrap();
    let broken = Server::new(|_| reply(503, &[], ""));
    assert!(hub(&broken, &cache).refreshed().is_err());

    let moved = Server::new(|_| file(NEWER, "e1"));
    let stale = hub(&moved, &cache);
    assert_eq!(stale.commit.get().unwrap(), COMMIT);
    assert_eq!(get(&stale.refreshed().unwrap(), "a").unwrap(), BODY);
    assert_eq!(hub(&moved, &cache).commit.get().unwrap(), NEWER);
    assert_eq!(moved.count("GET"), 0);
}

#[test]
fn a_cached_model_does_without_an_optional_file_that_it_cannot_ask_for() {
    let cache = tempdir().unwrap();
    get(&hub(&plain(), &cache), "a").unwrap();
    let optional = |hub: Hub| hub.find_optional("b", &|_, _, _| ()).unwrap();
    let broken = Server::new(|_| reply(503, &[], ""));
    let offline = Settings { offline: true, ..settings(&broken, &cache) };
    assert_eq!(optional(Hub::new("org/model", "main", offline)), None);
    assert_eq!(optional(hub(&broken, &cache)), None);
    assert_eq!(broken.count(""), 1);
    assert!(optional(hub(&plain(), &cache)).is_some());
}

#[test]
fn a_mirror_is_asked_only_once_for_an_optional_file_that_it_lacks() {
    let cache = tempdir().unwrap();
    get(&hub(&plain(), &cache), "a").unwrap();
    let optional = |server| hub(server, &cache).find_optional("b", &|_, _, _| ()).unwrap();
    let mirror = Server::new(|_| reply(404, &[], ""));
    assert_eq!([optional(&mirror), optional(&mirror)], [None, None]);
    assert_eq!(mirror.count(""), 1);
    let whole_hub = plain();
    assert!(optional(&whole_hub).is_some());
}
