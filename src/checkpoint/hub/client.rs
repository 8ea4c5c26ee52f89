//! The two requests that the hub is sent: about a file, and for its bytes.

use std::{
    io::{Read, Write},
    sync::Arc,
};

use ureq::{
    Agent, Body, Proxy,
    http::{Method, Request, Response, Uri},
    tls::{RootCerts, TlsConfig},
};

use super::{
    Settings, cache,
    failure::{Failure, header},
};

const REDIRECTS: usize = 10;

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
    settings: Settings,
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
            .proxy(Proxy::try_from_env().filter(|_| settings.proxy))
            .user_agent(concat!("residuum/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(settings.lookup_timeout))
            .timeout_connect(Some(settings.lookup_timeout));
        Self { agent: config.build().into(), settings }
    }

    pub fn lookup(&self, id: &str, revision: &str, name: &str) -> Result<Lookup, Failure> {
        let response = self.follow(Method::HEAD, id, revision, name)?;
        let commit = header(&response, "x-repo-commit").filter(|text| cache::is_commit(text));
        let status = response.status();
        if status == 404
            && matches!(header(&response, "x-error-code"), None | Some("EntryNotFound"))
        {
            return Ok(Lookup::Absent(commit.map(String::from)));
        }
        if status != 200 && !status.is_redirection() {
            return Err(Failure::of(&response));
        }
        let commit = commit.ok_or(Failure::Protocol("names no valid commit"))?;
        let etag = header(&response, "x-linked-etag")
            .or_else(|| header(&response, "etag"))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| cache::is_etag(etag))
            .ok_or(Failure::Protocol("names no valid etag"))?;
        // A redirect's own length is not the file's.
        let size = header(&response, "x-linked-size")
            .or_else(|| header(&response, "content-length").filter(|_| status == 200))
            .and_then(|size| size.parse().ok());
        Ok(Lookup::Found(Entry { commit: commit.into(), etag: etag.into(), size }))
    }

    /// Writes the whole file to `output`, or fails.
    pub fn download(
        &self,
        id: &str,
        name: &str,
        entry: &Entry,
        output: &mut impl Write,
        progress: impl Fn(u64, u64),
    ) -> Result<(), Failure> {
        progress(0, entry.size.unwrap_or(0));
        let response = self.follow(Method::GET, id, &entry.commit, name)?;
        if response.status() != 200 {
            return Err(Failure::of(&response));
        }
        let size = entry.size.or(response.body().content_length());
        if size.is_none() && header(&response, "transfer-encoding") != Some("chunked") {
            return Err(Failure::Protocol("states no size, so a cut-off file would go unnoticed"));
        }
        let mut body = response.into_body().into_reader();
        let (mut buffer, mut done) = (Vec::new(), 0);
        loop {
            // Linux caches a file in pages as large as its writes, and weights are faster in huge ones.
            buffer.clear();
            let read = body.by_ref().take(2 << 20).read_to_end(&mut buffer);
            done += buffer.len() as u64;
            match read.map_err(ureq::Error::from) {
                Ok(0) => break,
                Ok(_) => {}
                Err(ureq::Error::Timeout(_)) => {
                    return Err(Failure::Timeout("HF_HUB_DOWNLOAD_TIMEOUT"));
                }
                Err(_) => return Err(Failure::CutOff(done)),
            }
            if size.is_some_and(|size| done > size) {
                return Err(Failure::Protocol("sends more bytes than it announced"));
            }
            output.write_all(&buffer)?;
            progress(done, size.unwrap_or(0));
        }
        match size {
            Some(size) if done < size => return Err(Failure::CutOff(done)),
            Some(_) => {}
            None => progress(done, done),
        }
        Ok(())
    }

    /// Follows redirects by hand, so that the token goes to the hub's scheme, host and port alone.
    /// A `HEAD` stops where the hub describes a file and points to the store that holds it.
    fn follow(
        &self,
        method: Method,
        id: &str,
        revision: &str,
        name: &str,
    ) -> Result<Response<Body>, Failure> {
        if self.settings.offline {
            return Err(Failure::Offline);
        }
        let name = name.split('/').map(escape).collect::<Vec<_>>().join("/");
        let url = format!("{}/{id}/resolve/{}/{name}", self.settings.endpoint, escape(revision));
        let hub = absolute(&url).ok_or(Failure::Protocol("has no valid http or https address"))?;
        let is_hub = |uri: &Uri| uri.scheme() == hub.scheme() && uri.authority() == hub.authority();
        let mut uri = hub.clone();
        for _ in 0..=REDIRECTS {
            let response = self.send(&method, &uri, is_hub(&uri))?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            uri = header(&response, "location")
                .and_then(|location| redirect(&uri, location))
                .ok_or(Failure::Protocol("redirects to an invalid or unencrypted address"))?;
            if method == Method::HEAD
                && !is_hub(&uri)
                && header(&response, "x-repo-commit").is_some()
            {
                return Ok(response);
            }
        }
        Err(Failure::Protocol("redirects without end"))
    }

    fn send(&self, method: &Method, uri: &Uri, to_hub: bool) -> Result<Response<Body>, Failure> {
        let (timeout, variable) = match *method {
            Method::HEAD => (self.settings.lookup_timeout, "HF_HUB_ETAG_TIMEOUT"),
            _ => (self.settings.download_timeout, "HF_HUB_DOWNLOAD_TIMEOUT"),
        };
        let mut request =
            Request::builder().method(method).uri(uri).header("accept-encoding", "identity");
        if let Some(token) = self.settings.token.as_ref().filter(|_| to_hub) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        // The token is the only part of the request that has not been checked.
        let request = request.body(()).map_err(|_| Failure::BadToken)?;
        let request = self.agent.configure_request(request);
        let request = request.timeout_per_read(Some(timeout)).timeout_per_write(Some(timeout));
        self.agent.run(request.build()).map_err(|error| match error {
            ureq::Error::Timeout(ureq::Timeout::PerRead) => Failure::Timeout(variable),
            error => Failure::Unreachable(error),
        })
    }
}

fn absolute(url: &str) -> Option<Uri> {
    url.parse().ok().filter(|uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https")))
}

/// Where a `Location` header leads, unless that is from `https` to `http`.
fn redirect(from: &Uri, location: &str) -> Option<Uri> {
    let (scheme, host) = (from.scheme_str()?, from.authority()?);
    let to = absolute(&if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{host}{location}")
    } else {
        location.into()
    })?;
    (scheme == "http" || to.scheme_str() == Some("https")).then_some(to)
}

/// Percent-encodes one segment of a path.
fn escape(segment: &str) -> String {
    let one = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => {
            char::from(byte).to_string()
        }
        _ => format!("%{byte:02X}"),
    };
    segment.bytes().map(one).collect()
}
