//! What can go wrong in a download, and what to do about it.

use std::{io, time::Duration};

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
    #[error(
        "there is no such folder, and the hub answers 401: either it has no such model, or the \
         token is wrong, has expired or may not read it; check the spelling and HF_TOKEN, or \
         log in again with `hf auth login`"
    )]
    UnknownIdOrBadToken,
    #[error("the hub has no such revision; check the branch, tag or commit after `@`")]
    UnknownRevision,
    #[error(
        "the hub no longer has the cached commit; move to the newest with --refresh (`Repo::refresh`)"
    )]
    StaleCommit,
    #[error(
        "the model is gated; accept its terms on its page on the hub, and set HF_TOKEN to a token \
         of that account or run `hf auth login`"
    )]
    Gated,
    #[error(
        "the hub rejects the token, which is wrong or has expired; correct or unset HF_TOKEN, or \
         log in again with `hf auth login`"
    )]
    BadToken,
    #[error(
        "the hub answers 401, and the log-in has expired; run `hf auth login` again, or set HF_TOKEN \
         to an access token, which lasts. If the model is public, check its spelling too"
    )]
    ExpiredLogin,
    #[error("the hub's rate limit is reached; try again in {}, or set HF_TOKEN for a higher limit", describe(*.0))]
    RateLimit(Option<Duration>),
    #[error("the server answered {0}; try again later")]
    Busy(String, Option<Duration>),
    #[error("the server answered {0}; {1}")]
    Status(String, &'static str),
    #[error("{0} is not the address of an HTTP, HTTPS or SOCKS proxy; correct or unset it")]
    BadProxy(String),
    #[error("the server {0}; check HF_ENDPOINT and any proxy")]
    Protocol(&'static str),
    #[error("the server fell silent; try again, or raise {0} (in seconds)")]
    Timeout(&'static str),
    #[error("the hub cannot be reached ({0}); check the network, any proxy and HF_ENDPOINT")]
    Unreachable(ureq::Error),
    #[error("the download was cut off after {0} bytes; try again")]
    CutOff(u64),
    #[error(
        "the file's SHA-256 is not the one that the hub announced, so it was not kept; check \
         HF_ENDPOINT and any proxy"
    )]
    WrongHash,
    #[error("the cache cannot be written ({0}); free space, or set HF_HUB_CACHE to another folder")]
    Disk(#[from] io::Error),
}

impl Failure {
    /// Explains a response that is neither a success nor a redirect.
    pub fn of(response: &Response<Body>, login_has_expired: bool) -> Self {
        let message = header(response, "x-error-message");
        let status = match message {
            Some(message) => format!("{} ({message:?})", response.status()),
            None => response.status().to_string(),
        };
        match (header(response, "x-error-code"), response.status().as_u16()) {
            (_, 401) if login_has_expired || message.is_some_and(|m| m.contains("expired")) => {
                Self::ExpiredLogin
            }
            (Some("GatedRepo"), _) => Self::Gated,
            (Some("RevisionNotFound"), _) => Self::UnknownRevision,
            (_, 401) if message.is_some_and(|m| m.contains("Invalid credentials")) => {
                Self::BadToken
            }
            // The hub gives one answer for a missing model, a private one and a token that is void.
            (_, 401) => Self::UnknownIdOrBadToken,
            (Some("RepoNotFound"), _) => Self::UnknownId,
            (_, 403) => Self::Status(status, "check the id, and that HF_TOKEN may read the model"),
            (_, 429) => Self::RateLimit(requested_pause(response)),
            (_, 408 | 500..) => Self::Busy(status, requested_pause(response)),
            _ => Self::Status(status, "try again later"),
        }
    }

    /// Whether the same request may succeed a little later.
    pub fn is_transient(&self) -> bool {
        use ureq::Error::{ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
        match self {
            Self::RateLimit(_) | Self::Busy(..) | Self::Timeout(_) | Self::CutOff(_) => true,
            // This is how a certificate that is not trusted arrives.
            Self::Unreachable(Io(error)) => error.kind() != io::ErrorKind::InvalidData,
            Self::Unreachable(ConnectionFailed | HostNotFound | Protocol(_) | Timeout(_)) => true,
            _ => false,
        }
    }

    /// How long the server asked us to stay away.
    pub fn requested_pause(&self) -> Option<Duration> {
        match self {
            Self::RateLimit(pause) | Self::Busy(_, pause) => *pause,
            _ => None,
        }
    }
}

fn describe(pause: Option<Duration>) -> String {
    pause.map_or_else(|| "a few minutes".into(), |pause| format!("{} seconds", pause.as_secs()))
}

fn requested_pause(response: &Response<Body>) -> Option<Duration> {
    // The hub's own header, such as `"resolvers";r=0;t=55`, comes with every answer. It is a
    // reason to wait only when the limit has been reached.
    let until_reset = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        limit.split(';').find_map(|part| part.trim().strip_prefix("t="))
    };
    let seconds = header(response, "retry-after").or_else(until_reset)?;
    seconds.parse().ok().map(Duration::from_secs)
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
