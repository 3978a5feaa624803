//! A server's URL, and what follows from it.

use std::net::IpAddr;
use std::str::FromStr;

use hyper::Uri;

pub struct Address {
    /// Without a final slash.
    pub url: String,
    pub port: u16,
    pub is_encrypted: bool,
    is_loopback: bool,
    /// In lower case.
    host: String,
    /// Without a final slash.
    path: String,
}

impl Address {
    /// Whether nobody on the way can read what is sent and answered.
    pub fn is_private(&self) -> bool {
        self.is_encrypted || self.is_loopback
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
        // It would go to a name server, or into the logs of whatever answers.
        if shippy_wire::tokens::is_in(url) {
            return Err("holds a token, and must be only http://HOST:PORT or https://HOST");
        }
        let uri = url.parse::<Uri>().ok().filter(|uri| {
            matches!(uri.scheme_str(), Some("http" | "https")) && !url.contains(['@', '?', '#'])
        });
        let uri = uri.ok_or("is not of the form http://HOST:PORT or https://HOST")?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_encrypted = uri.scheme_str() == Some("https");
        Ok(Self {
            url: url.trim_end_matches('/').into(),
            port: uri.port_u16().unwrap_or(if is_encrypted { 443 } else { 80 }),
            is_encrypted,
            host: host.to_ascii_lowercase(),
            path: uri.path().trim_end_matches('/').into(),
            is_loopback: host == "localhost"
                || host.parse().is_ok_and(|it: IpAddr| it.is_loopback()),
        })
    }
}
