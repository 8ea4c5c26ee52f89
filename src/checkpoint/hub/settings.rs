//! The environment variables that Python's hub client reads.

use std::{
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use super::proxy::Proxies;
use crate::{
    Result,
    checkpoint::cache::{self, Variables},
    limits, read,
};

/// A mirror may fetch a whole file before it sends the first byte.
const DOWNLOAD_SECONDS: f64 = 600.0;
const LOOKUP_SECONDS: f64 = 60.0;
/// Longer waits are cut to this, about 23 days, which no platform's timers overflow on.
const MOST_SECONDS: f64 = 2e6;

/// How to reach the hub and where to keep its files. Not `Debug`, since it holds the token.
#[derive(Clone)]
pub struct Settings {
    pub cache: PathBuf,
    /// The hub's address, without a final slash.
    pub endpoint: String,
    pub token: Option<String>,
    /// Whether the stored token is past its time. It is then not sent, since the hub would refuse
    /// even a public model with it.
    pub login_has_expired: bool,
    pub offline: bool,
    pub proxies: Proxies,
    /// The longest silence while asking about a file.
    pub lookup_timeout: Duration,
    /// The longest silence while downloading one.
    pub download_timeout: Duration,
    /// The pause before the first retry. Later pauses are multiples of it.
    pub first_pause: Duration,
    /// The longest pause that a server may ask for. A longer one is left to the user.
    pub longest_pause: Duration,
}

impl Settings {
    /// An empty value counts as unset.
    pub fn from_variables(variables: Variables) -> Result<Self> {
        let value = |name: &str| variables(name).filter(|value| !value.is_empty());
        let text = |name: &str| value(name).map(|value| value.to_string_lossy().trim().to_owned());
        let is_on = |value: Option<String>| {
            value.is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
        };
        let timeout = |name: &str, default: f64| {
            let seconds = text(name).and_then(|text| text.parse::<f64>().ok());
            let seconds = seconds.filter(|&seconds| seconds > 0.0).unwrap_or(default);
            Duration::from_secs_f64(seconds.clamp(0.001, MOST_SECONDS))
        };

        let mut login_has_expired = false;
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
            let file = cache::path_in("HF_TOKEN_PATH", variables)
                .or_else(|| Some(cache::home(variables)?.join("token")))?;
            let token = read::text(&file, limits::CONFIG_BYTES).ok()?.trim().to_owned();
            login_has_expired = has_expired(&token, &file.with_file_name("stored_tokens"));
            (!login_has_expired).then_some(token)
        });
        let anonymous = is_on(text("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Self {
            cache: cache::root(variables)?,
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|token| !token.is_empty() && !anonymous),
            login_has_expired: login_has_expired && !anonymous,
            offline: is_on(text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE"))),
            proxies: Proxies::from_variables(text),
            lookup_timeout: timeout("HF_HUB_ETAG_TIMEOUT", LOOKUP_SECONDS),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT", DOWNLOAD_SECONDS),
            first_pause: Duration::from_secs(1),
            // The hub counts requests in windows of five minutes, so this outlasts one.
            longest_pause: Duration::from_secs(360),
        })
    }
}

/// A log-in through the browser lasts for a time, which Python's client records in an INI file with
/// a section for each token. Only that client can renew one.
fn has_expired(token: &str, stored_tokens: &Path) -> bool {
    let text = read::text(stored_tokens, limits::CONFIG_BYTES).unwrap_or_default();
    let now = UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs());
    text.split("\n[").any(|section| {
        let field = |name: &str| {
            let mut pairs = section.lines().filter_map(|line| line.split_once('='));
            pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
        };
        let end = field("expires_at").and_then(|seconds| seconds.parse::<u64>().ok());
        field("hf_token") == Some(token) && end.is_some_and(|end| end <= now)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, &str)]) -> Settings {
        let lookup = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.into());
        Settings::from_variables(&lookup).unwrap()
    }

    #[test]
    fn the_token_comes_from_the_variable_or_else_the_file() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("token"), "stored\n").unwrap();
        let home = ("HF_HOME", folder.path().to_str().unwrap());
        assert_eq!(with(&[home, ("HF_TOKEN", "set")]).token.unwrap(), "set");
        assert_eq!(with(&[home, ("HF_TOKEN", "")]).token.unwrap(), "stored");
        assert_eq!(with(&[home, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "Yes")]).token, None);
    }

    #[test]
    fn a_stored_login_is_sent_only_until_it_expires() {
        let folder = tempfile::tempdir().unwrap();
        let stored = "[old]\nhf_token = past\nexpires_at = 1700000000\n\n\
                      [new]\nhf_token = future\nexpires_at = 99999999999\n\n[plain]\nhf_token = lasting\n";
        std::fs::write(folder.path().join("stored_tokens"), stored).unwrap();
        let home = ("HF_HOME", folder.path().to_str().unwrap());
        for (token, is_sent) in [("future", true), ("lasting", true), ("past", false)] {
            std::fs::write(folder.path().join("token"), token).unwrap();
            let settings = with(&[home]);
            assert_eq!((settings.token.is_some(), settings.login_has_expired), (is_sent, !is_sent));
        }
        assert!(!with(&[home, ("HF_TOKEN", "set")]).login_has_expired);
    }

    #[test]
    fn any_timeout_is_usable() {
        let cases = [("5", 5.0), ("1e400", MOST_SECONDS), ("-1", 60.0), ("NaN", 60.0), ("x", 60.0)];
        for (text, seconds) in cases {
            let settings = with(&[("HF_HOME", "/b"), ("HF_HUB_ETAG_TIMEOUT", text)]);
            assert_eq!(settings.lookup_timeout.as_secs_f64(), seconds);
        }
    }
}
