//! Which proxy leads to the box, by the rules of curl, which cargo follows too.

use std::fmt;

use anyhow::{Context, Result};
use hyper_util::client::proxy::matcher::Matcher;
use reqwest::Url;

use crate::Address;

/// curl's port for a proxy that names none, unless the proxy speaks TLS.
const DEFAULT_PORT: u16 = 1080;

/// A proxy as its user wrote it. It has no `Debug`, because it may hold a password.
pub struct ProxySetting {
    /// Empty means that no proxy is wanted.
    pub value: String,
    /// The variable or the file that has it.
    pub origin: String,
}

/// It is displayed without its credentials.
pub(crate) struct Proxy {
    pub url: Url,
    origin: String,
}

impl Proxy {
    /// The proxy for `address`: the `configured` one, or else the one that the variables name.
    pub fn choose(
        address: &Address,
        configured: Option<ProxySetting>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let first_set = |names: &[&str]| {
            names.iter().find_map(|&name| {
                let value = variable(name).filter(|it| !it.trim().is_empty())?;
                Some(ProxySetting { value, origin: name.into() })
            })
        };
        // curl ignores `HTTP_PROXY`, because a web server sets it from a request's `Proxy` header.
        let names: &[&str] = match address.is_encrypted {
            true => &["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
            false => &["http_proxy", "all_proxy", "ALL_PROXY"],
        };
        let is_direct = address.names_this_machine()
            || first_set(&["no_proxy", "NO_PROXY"]).is_some_and(|it| lists(&it.value, address));
        let setting = configured.or_else(|| first_set(names));
        let Some(ProxySetting { value, origin }) =
            setting.filter(|it| !is_direct && !it.value.trim().is_empty())
        else {
            return Ok(None);
        };
        let url = parse(value.trim(), address).with_context(|| {
            format!(
                "the proxy in {origin} is not of the form [SCHEME://][USER:PASSWORD@]HOST:PORT, \
                 with http, https or socks5h as the scheme and the password percent-encoded"
            )
        })?;
        Ok(Some(Self { url, origin }))
    }

    pub fn port(&self) -> u16 {
        self.url.port_or_known_default().unwrap_or(DEFAULT_PORT)
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        let (scheme, host) = (self.url.scheme(), self.url.host_str().unwrap_or_default());
        write!(to, "the proxy {scheme}://{host}:{} from {}", self.port(), self.origin)
    }
}

fn parse(text: &str, address: &Address) -> Option<Url> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#', '\\']).unwrap_or(rest.len()));
    // After a slash in a password, the user's name and the password's start would pass for the host.
    if path.contains('@') || shippy_wire::tokens::is_in(text) {
        return None;
    }
    let mut url = Url::parse(&format!("{scheme}://{authority}")).ok()?;
    // `Url` forgets a port that is its scheme's usual one.
    if url.port().is_none() && url.scheme() != "https" && !authority.ends_with(":80") {
        url.set_port(Some(DEFAULT_PORT)).ok()?;
    }
    // reqwest would silently connect without a proxy that this matcher does not understand.
    is_proxied(Matcher::builder().all(url.as_str()).build(), address).then_some(url)
}

/// Whether the value of `NO_PROXY` covers `address`.
fn lists(no_proxy: &str, address: &Address) -> bool {
    let port = format!(":{}", address.port);
    no_proxy.split(|it: char| it == ',' || it.is_whitespace()).any(|entry| {
        // The matcher knows no port, bracket or `*.`, and its `*` leaves IP addresses out.
        let host = entry.strip_suffix(&port).unwrap_or(entry).trim_matches(['*', '[', ']', '.']);
        entry == "*" || !is_proxied(Matcher::builder().all("proxy").no(host).build(), address)
    })
}

fn is_proxied(matcher: Matcher, address: &Address) -> bool {
    address.url.parse().is_ok_and(|uri| matcher.intercept(&uri).is_some())
}
