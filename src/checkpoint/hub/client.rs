//! The two requests that the hub is sent: about a file, and for its bytes.

use std::{io::Read, sync::Arc};

use ureq::{
    Agent, Body,
    http::{Method, Request, Response, StatusCode, Uri},
    tls::{RootCerts, TlsConfig},
};

use super::{
    address,
    failure::{Failure, header},
    partial::Partial,
    settings::Settings,
    writing,
};
use crate::checkpoint::cache;

const REDIRECTS: usize = 10;
/// Linux caches a file in pages as large as its writes, and weights are faster in huge ones.
const WRITE_BYTES: u64 = 2 << 20;

/// What the hub says about a file.
pub enum Lookup {
    Found(Entry),
    /// The hub names the commit that lacks the file; a mirror may not.
    Absent(Option<String>),
}

/// A file on the hub. The commit and the etag are safe to use in paths.
pub struct Entry {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

pub struct Client {
    agent: Agent,
    pub settings: Settings,
}

impl Client {
    /// Costs nothing: certificates are loaded at the first connection.
    pub fn new(settings: Settings) -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("residuum/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(settings.lookup_timeout))
            .timeout_connect(Some(settings.lookup_timeout));
        Self { agent: config.build().into(), settings }
    }

    pub fn lookup(&self, id: &str, revision: &str, name: &str) -> Result<Lookup, Failure> {
        let response = self.follow(Method::HEAD, &self.locate(id, revision, name)?, 0)?;
        let commit = header(&response, "x-repo-commit").filter(|text| cache::is_commit(text));
        let status = response.status();
        if status == 404
            && matches!(header(&response, "x-error-code"), None | Some("EntryNotFound"))
        {
            return Ok(Lookup::Absent(commit.map(String::from)));
        }
        if status != 200 && !status.is_redirection() {
            return Err(Failure::of(&response, self.settings.login_has_expired));
        }
        let commit = commit.ok_or(Failure::Protocol("names no valid commit"))?;
        let etag = header(&response, "x-linked-etag")
            .or_else(|| header(&response, "etag"))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| writing::is_etag(etag))
            .ok_or(Failure::Protocol("names no valid etag"))?;
        // A redirect's own length is not the file's.
        let size = header(&response, "x-linked-size")
            .or_else(|| header(&response, "content-length").filter(|_| status == 200))
            .and_then(|size| size.parse().ok());
        Ok(Lookup::Found(Entry { commit: commit.into(), etag: etag.into(), size }))
    }

    /// Makes one request for the bytes that `partial` lacks. Whatever arrives is kept, even if the
    /// connection then fails.
    pub fn download(
        &self,
        id: &str,
        name: &str,
        entry: &Entry,
        partial: &mut Partial,
        progress: impl Fn(u64, u64),
    ) -> Result<(), Failure> {
        // The request starts at the hub each time, because the store's signed addresses expire.
        let uri = self.locate(id, &entry.commit, name)?;
        let response = self.follow(Method::GET, &uri, partial.len())?;
        let stated_size = match response.status() {
            StatusCode::OK => {
                // A server may ignore the range, and send the file from its start.
                partial.clear()?;
                response.body().content_length()
            }
            StatusCode::PARTIAL_CONTENT => match content_range(&response) {
                Some((start, size)) if start == partial.len() => size,
                _ => {
                    partial.clear()?;
                    return Err(Failure::Protocol("sends another part than the one asked for"));
                }
            },
            StatusCode::RANGE_NOT_SATISFIABLE if partial.len() > 0 => {
                partial.clear()?;
                return self.download(id, name, entry, partial, progress);
            }
            _ => return Err(Failure::of(&response, self.settings.login_has_expired)),
        };
        let size = entry.size.or(stated_size);
        if size.is_none() && header(&response, "transfer-encoding") != Some("chunked") {
            return Err(Failure::Protocol("states no size, so a cut-off file would go unnoticed"));
        }
        receive(response.into_body().into_reader(), size, partial, progress)
    }

    fn locate(&self, id: &str, revision: &str, name: &str) -> Result<Uri, Failure> {
        if self.settings.offline {
            return Err(Failure::Offline);
        }
        address::of_file(&self.settings.endpoint, id, revision, name)
            .ok_or(Failure::Protocol("has no valid http or https address"))
    }

    /// Follows redirects by hand, so that the token goes to the hub's scheme, host and port alone.
    /// A `HEAD` stops where the hub describes a file and points to the store that holds it.
    fn follow(&self, method: Method, hub: &Uri, offset: u64) -> Result<Response<Body>, Failure> {
        let mut uri = hub.clone();
        for _ in 0..=REDIRECTS {
            let response = self.send(&method, &uri, address::same_origin(&uri, hub), offset)?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            uri = header(&response, "location")
                .and_then(|location| address::redirect(&uri, location))
                .ok_or(Failure::Protocol("redirects to an invalid or unencrypted address"))?;
            let points_to_store =
                !address::same_origin(&uri, hub) || header(&response, "x-linked-etag").is_some();
            let names_commit = header(&response, "x-repo-commit").is_some();
            if method == Method::HEAD && points_to_store && names_commit {
                return Ok(response);
            }
        }
        Err(Failure::Protocol("redirects without end"))
    }

    fn send(
        &self,
        method: &Method,
        uri: &Uri,
        to_hub: bool,
        offset: u64,
    ) -> Result<Response<Body>, Failure> {
        let (timeout, variable) = match *method {
            Method::HEAD => (self.settings.lookup_timeout, "HF_HUB_ETAG_TIMEOUT"),
            _ => (self.settings.download_timeout, "HF_HUB_DOWNLOAD_TIMEOUT"),
        };
        let mut request =
            Request::builder().method(method).uri(uri).header("accept-encoding", "identity");
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        if let Some(token) = self.settings.token.as_ref().filter(|_| to_hub) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        // The token is the only part of the request that has not been checked.
        let request = request.body(()).map_err(|_| Failure::BadToken)?;
        let request = (self.agent.configure_request(request))
            .proxy(self.settings.proxies.for_address(uri)?)
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout));
        self.agent.run(request.build()).map_err(|error| match error {
            ureq::Error::Timeout(ureq::Timeout::PerRead) => Failure::Timeout(variable),
            error => Failure::Unreachable(error),
        })
    }
}

/// The first byte and the file's size, from a header such as `bytes 100-999/1000`.
fn content_range(response: &Response<Body>) -> Option<(u64, Option<u64>)> {
    let (range, size) =
        header(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    let (start, _) = range.split_once('-')?;
    Some((start.parse().ok()?, size.parse().ok()))
}

/// Appends a response's body to `partial`, which must then hold `size` bytes.
fn receive(
    mut body: impl Read,
    size: Option<u64>,
    partial: &mut Partial,
    progress: impl Fn(u64, u64),
) -> Result<(), Failure> {
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
        let until_boundary = WRITE_BYTES - partial.len() % WRITE_BYTES;
        let outcome = body.by_ref().take(until_boundary).read_to_end(&mut buffer);
        if size.is_some_and(|size| partial.len() + buffer.len() as u64 > size) {
            partial.clear()?;
            return Err(Failure::Protocol("sends more bytes than it announced"));
        }
        partial.append(&buffer)?;
        match outcome.map_err(ureq::Error::from) {
            Ok(0) => break,
            Ok(_) => progress(partial.len(), size.unwrap_or(0)),
            Err(ureq::Error::Timeout(_)) => {
                return Err(Failure::Timeout("HF_HUB_DOWNLOAD_TIMEOUT"));
            }
            Err(_) => return Err(Failure::CutOff(partial.len())),
        }
    }
    match size {
        Some(size) if partial.len() < size => return Err(Failure::CutOff(partial.len())),
        Some(_) => {}
        None => progress(partial.len(), partial.len()),
    }
    Ok(())
}
