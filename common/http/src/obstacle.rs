//! Naming what stands between this machine and the box, and the way past it.

use std::error::Error;
use std::{io, iter};

use reqwest::header::{CONTENT_TYPE, LOCATION};
use reqwest::{Response, StatusCode};
use rustls::CertificateError::{self, UnknownIssuer};
use rustls::Error::{InvalidCertificate, InvalidMessage};

use crate::{Address, Refusal, tls};

const GIVE_CREDENTIALS: &str =
    "write the proxy as http://USER:PASSWORD@HOST:PORT, with a user and password that it accepts";
const GET_PAST_PAGE: &str = "sign in to the network if it asks for that, check the box's address, \
                             and have any proxy or gateway let its routes through";

/// A failure that is due to a proxy, a gateway or a certificate, and not to the box's own programs.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}; {fix}")]
pub struct Obstacle {
    pub cause: String,
    pub fix: &'static str,
}

pub fn obstacle_of(error: &anyhow::Error) -> Option<&Obstacle> {
    error.downcast_ref().or_else(|| error.downcast_ref::<Refusal>()?.obstacle.as_ref())
}

impl Obstacle {
    /// For a response that the box would not send. A refusal in the box's own form must not come here.
    pub(crate) fn in_response(response: &Response, address: &Address) -> Option<Self> {
        let status = response.status();
        let kind = response.headers().get(CONTENT_TYPE).and_then(|it| it.to_str().ok());
        let is_page = kind.is_some_and(|it| it.to_ascii_lowercase().starts_with("text/html"));
        let (why, fix) = match status {
            // Some gateways give every response without a type that of a page.
            StatusCode::NO_CONTENT => return None,
            _ if status.is_redirection() => redirect(response, address),
            StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                ("the proxy needs authentication".into(), GIVE_CREDENTIALS)
            }
            StatusCode::PAYLOAD_TOO_LARGE => (
                "a proxy limits the size of uploads".into(),
                "lift the proxy's limit, which for nginx is `client_max_body_size 0`",
            ),
            StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => (
                "a proxy or gateway cannot reach the box".into(),
                "check where it forwards to, and on the box run `shippyctl status`",
            ),
            _ if is_page || status == StatusCode::NETWORK_AUTHENTICATION_REQUIRED => (
                "that is a web page from a proxy, a gateway or a captive portal".into(),
                GET_PAST_PAGE,
            ),
            _ => return None,
        };
        Some(Self { cause: format!("it answered {status}: {why}"), fix })
    }

    /// For a request that got no response.
    pub(crate) fn in_error(error: &reqwest::Error, has_proxy: bool) -> Option<Self> {
        let causes = Vec::from_iter(iter::successors(Some(error as &dyn Error), |it| inner(*it)));
        if let Some(obstacle) = causes.iter().find_map(|it| Self::in_tls(it.downcast_ref()?)) {
            return Some(obstacle);
        }
        let root = causes.last()?.to_string();
        // hyper-util does not export the type of a tunnel's errors.
        let (cause, fix) = match &*root {
            _ if !has_proxy || !error.is_connect() => return None,
            "tunnel error: proxy authorization required" => {
                ("the proxy needs authentication (407)".into(), GIVE_CREDENTIALS)
            }
            "tunnel error: unsuccessful" => (
                "the proxy refused a tunnel to the box, or cannot reach it".into(),
                "check the proxy's password and that it allows CONNECT to that host and port, or \
                 add the host to NO_PROXY",
            ),
            _ => (
                format!("cannot connect through the proxy: {root}"),
                "correct the proxy's address, or add the box's host to NO_PROXY",
            ),
        };
        Some(Self { cause, fix })
    }

    fn in_tls(error: &rustls::Error) -> Option<Self> {
        use CertificateError::{ExpiredContext, NotValidForNameContext, NotValidYetContext};

        if *error == InvalidCertificate(UnknownIssuer) || tls::is_marked_as_ca(error) {
            return Some(Self {
                cause: "its certificate is self-signed, or from a CA that is not trusted here"
                    .into(),
                fix: "set SHIPPY_CA_FILE or ca_file to a PEM file with that certificate, or its CA's",
            });
        }
        let (cause, fix) = match error {
            InvalidCertificate(NotValidForNameContext { .. }) => (
                error.to_string(),
                "name the box as its certificate does, or make one with that name as a subjectAltName",
            ),
            InvalidCertificate(ExpiredContext { .. } | NotValidYetContext { .. }) => {
                (error.to_string(), "renew the certificate, or set this machine's clock")
            }
            InvalidCertificate(_) => (
                error.to_string(),
                "check the box's certificate, and that SHIPPY_CA_FILE or ca_file has its present CA",
            ),
            InvalidMessage(_) => (
                "what answers there does not speak TLS".into(),
                "check the scheme and the port, and sign in to the network if it asks for that",
            ),
            _ => return None,
        };
        Some(Self { cause, fix })
    }
}

/// Like `source`, which passes over the error that an `io::Error` wraps.
fn inner<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    match error.downcast_ref::<io::Error>() {
        Some(error) => Some(error.get_ref()?),
        None => error.source(),
    }
}

/// Says where a redirect leads. It leaves out the route, which can hold a lease's id, and any query or
/// credentials.
fn redirect(response: &Response, address: &Address) -> (String, &'static str) {
    let location = response.headers().get(LOCATION).and_then(|it| it.to_str().ok());
    let Some(target) = location.and_then(|it| response.url().join(it).ok()) else {
        return ("shippy follows no redirect".into(), GET_PAST_PAGE);
    };
    let route = response.url().path().strip_prefix(&address.path);
    let prefix = route.and_then(|route| target.path().strip_suffix(route));
    let place = target.origin().ascii_serialization() + prefix.unwrap_or_default();
    let fix = match prefix {
        Some(_) => "if the box is there, give that address in SHIPPY_SERVER or the configuration",
        None => GET_PAST_PAGE,
    };
    (format!("it redirects to {place:.300}, and shippy follows no redirect"), fix)
}
