//! Connecting to the directory's server.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ldap3::{LdapConnAsync, LdapConnSettings};
use rustls::ClientConfig;
use shippy_daemon::config::{Config, Ldap};
use url::Url;

pub struct Server {
    pub settings: Ldap,
    pub port: u16,
    url: Url,
    tls: Arc<ClientConfig>,
    password: String,
}

impl Server {
    /// Reads every file that a connection needs.
    pub fn new(settings: Ldap) -> Result<Self> {
        let url = Url::parse(&settings.url).context("ldap.url is not a URL")?;
        let is_ldaps = url.scheme() == "ldaps";
        let is_encrypted = is_ldaps || settings.uses_start_tls();
        let mut tls = shippy_http::tls_configuration(is_encrypted, settings.ca_file.as_deref())?;
        tls.alpn_protocols.clear();
        let text =
            settings.password_file.as_deref().map(Config::read).transpose()?.unwrap_or_default();
        let password = text.trim_start_matches('\u{feff}').trim().to_owned();
        // A server takes a bind with an empty password for an anonymous one, and says that it succeeded.
        ensure!(settings.bind_dn.is_none() || !password.is_empty(), "ldap.password_file is empty");
        ensure!(
            ldap3::parse_filter(&settings.filter).is_ok(),
            "ldap.filter is not a search filter"
        );
        let port = url.port().unwrap_or(if is_ldaps { 636 } else { 389 });
        Ok(Self { settings, port, url, tls: tls.into(), password })
    }

    pub async fn connect(&self) -> Result<ldap3::Ldap> {
        let options = LdapConnSettings::new().set_config(self.tls.clone());
        let options = options.set_starttls(self.settings.uses_start_tls());
        let connected = LdapConnAsync::from_url_with_settings(options, &self.url).await;
        let (connection, mut ldap) =
            connected.with_context(|| format!("cannot connect to {}", self.url))?;
        tokio::spawn(connection.drive());
        if let Some(name) = &self.settings.bind_dn {
            let bound = ldap.simple_bind(name, &self.password).await?.success();
            bound.with_context(|| format!("cannot bind as {name}"))?;
        }
        Ok(ldap)
    }
}
