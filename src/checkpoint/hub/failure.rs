//! What can go wrong in a download, and what to do about it.

use std::io;

use ureq::{Body, http::Response};

/// Why a file could not be fetched.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(
        "there is no such folder, it is not in the cache, and HF_HUB_OFFLINE is set; unset that to download it"
    )]
    Offline,
    #[error(
        "there is no such folder, and the hub shows no such model; check the spelling, and for a \
         private model set HF_TOKEN"
    )]
    UnknownId,
    #[error("the hub has no such revision; check the branch, tag or commit after `@`")]
    UnknownRevision,
    #[error("the hub no longer has the cached commit; delete {0} to move to the newest")]
    StaleCommit(String),
    #[error(
        "the model is gated; accept its terms on its page on the hub, and set HF_TOKEN to a token \
         of that account"
    )]
    Gated,
    #[error("the hub rejects the token; correct or remove HF_TOKEN or the stored token file")]
    BadToken,
    #[error(
        "the hub's rate limit is reached; try again in {0}, or set HF_TOKEN for a higher limit"
    )]
    RateLimit(String),
    #[error("the server answered {0}; {1}")]
    Status(String, &'static str),
    #[error("the server {0}; check HF_ENDPOINT and any proxy")]
    Protocol(&'static str),
    #[error("the server fell silent; try again, or raise {0} (in seconds)")]
    Timeout(&'static str),
    #[error("the hub cannot be reached ({0}); check the network, any proxy and HF_ENDPOINT")]
    Unreachable(ureq::Error),
    #[error("the download was cut off after {0} bytes; nothing of it was kept, so try again")]
    CutOff(u64),
    #[error("the cache cannot be written ({0}); free space, or set HF_HUB_CACHE to another folder")]
    Disk(#[from] io::Error),
}

impl Failure {
    /// Explains a response that is neither a success nor a redirect.
    pub fn of(response: &Response<Body>) -> Self {
        let message = header(response, "x-error-message");
        let status = match message {
            Some(message) => format!("{} ({message:?})", response.status()),
            None => response.status().to_string(),
        };
        match (header(response, "x-error-code"), response.status().as_u16()) {
            (Some("GatedRepo"), _) => Self::Gated,
            (Some("RevisionNotFound"), _) => Self::UnknownRevision,
            (_, 401) if message.is_some_and(|m| m.contains("Invalid credentials")) => {
                Self::BadToken
            }
            // To a stranger, the hub does not tell a missing repository from a private one.
            (Some("RepoNotFound"), _) | (_, 401) => Self::UnknownId,
            (_, 403) => Self::Status(status, "check the id, and that HF_TOKEN may read the model"),
            (_, 429) => Self::RateLimit(match seconds_to_wait(response) {
                Some(seconds) => format!("{seconds} seconds"),
                None => "a few minutes".into(),
            }),
            _ => Self::Status(status, "try again later"),
        }
    }
}

fn seconds_to_wait(response: &Response<Body>) -> Option<u64> {
    let reset =
        || header(response, "ratelimit")?.split(';').find_map(|p| p.trim().strip_prefix("t="));
    header(response, "retry-after").or_else(reset)?.parse().ok()
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
