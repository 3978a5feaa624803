//! A server's URL, checked and taken apart.

use std::net::IpAddr;
use std::str::FromStr;

use reqwest::Url;

pub struct Address {
    /// Without a final slash.
    pub url: String,
    pub port: u16,
    pub is_encrypted: bool,
    is_loopback: bool,
    /// In lower case.
    host: String,
    /// Without a final slash.
    pub(crate) path: String,
}

impl Address {
    /// Whether nobody on the way can read what is sent and answered.
    pub fn is_private(&self) -> bool {
        self.is_encrypted || self.is_loopback
    }

    /// Whether a proxy would take the host for itself. Unlike loopback, such a name may be resolved by DNS.
    pub(crate) fn names_this_machine(&self) -> bool {
        let is_own = |it: IpAddr| it.to_canonical().is_loopback() || it.is_unspecified();
        self.host.trim_end_matches('.').rsplit('.').next() == Some("localhost")
            || self.host.parse().is_ok_and(is_own)
    }

    /// Whether `url` is this address, however it is spelt.
    pub fn is(&self, url: &str) -> bool {
        url.parse().is_ok_and(|other: Self| {
            (self.is_encrypted, &self.host, self.port, &self.path)
                == (other.is_encrypted, &other.host, other.port, &other.path)
        })
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        // A token in a URL would go to a name server, or into the logs of whatever answers.
        if shippy_wire::tokens::is_in(url) {
            return Err("holds a token, and must be only http://HOST:PORT or https://HOST");
        }
        // reqwest parses with `Url` too, so the host that is judged here is the one that it reaches.
        // `Url` would mend stray slashes and spaces, and `self.url` is kept as it was written.
        let is_plain = url.split_once("://").is_some_and(|(_, rest)| !rest.starts_with('/'))
            && url.chars().all(|it| it.is_ascii_graphic() && !"@?#\\".contains(it));
        let parsed = Url::parse(url).ok();
        let parsed = parsed.filter(|it| is_plain && matches!(it.scheme(), "http" | "https"));
        let parsed = parsed.ok_or("is not of the form http://HOST:PORT or https://HOST")?;
        let host = parsed.host_str().unwrap_or_default().trim_matches(['[', ']']);
        Ok(Self {
            url: url.trim_end_matches('/').into(),
            port: parsed.port_or_known_default().unwrap_or_default(),
            is_encrypted: parsed.scheme() == "https",
            host: host.into(),
            path: parsed.path().trim_end_matches('/').into(),
            is_loopback: host == "localhost"
                || host.parse().is_ok_and(|it: IpAddr| it.is_loopback()),
        })
    }
}
