//! Which daemons a box or a worker needs, and what they are to be given.

use std::env;
use std::os::unix::ffi::OsStringExt;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};
use shippy_daemon::Config;
use shippy_daemon::Daemon::{
    self, Broker, Directory, Frontend, Overflow, Sandbox, Signin, Store, Worker,
};

use crate::secrets::Secret;

pub struct Role {
    /// In the order of [`Daemon::ALL`].
    pub daemons: Vec<Daemon>,
    pub secrets: Vec<Secret>,
}

impl Role {
    pub fn for_box(Config { exec, tls, overflow, ldap, .. }: Config) -> Result<Self> {
        let wanted = [
            Some(Signin),
            ldap.is_some().then_some(Directory),
            Some(Broker),
            exec.local.then_some(Sandbox),
            overflow.is_some().then_some(Overflow),
            Some(Store),
            Some(Frontend),
        ];
        let mut secrets = Vec::new();
        if let Some(tls) = tls {
            secrets.push(Secret::from_file(["tls", "certificate"], Frontend, tls.certificate)?);
            secrets.push(Secret::from_file(["tls", "key"], Frontend, tls.key)?);
        }
        if let Some(path) = overflow.map(|it| it.credentials_file) {
            secrets.push(Secret::from_file(["overflow", "credentials_file"], Overflow, path)?);
        }
        let files = ldap
            .into_iter()
            .flat_map(|it| [("password_file", it.password_file), ("ca_file", it.ca_file)]);
        for (key, path) in files.filter_map(|(key, path)| Some((key, path?))) {
            secrets.push(Secret::from_file(["ldap", key], Directory, path)?);
        }
        Ok(Self { daemons: wanted.into_iter().flatten().collect(), secrets })
    }

    /// An environment variable wins over the configuration, as for the client.
    pub fn for_worker(Config { exec, worker, .. }: Config) -> Result<Self> {
        ensure!(exec.local, "exec.local is false, so this machine cannot be a worker");
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let file = |name, configured: Option<PathBuf>| {
            variable(name).and_then(|it| path::absolute(it).ok()).or(configured)
        };
        let setting = ["worker", "token_file"];
        let token = match variable("SHIPPY_TOKEN") {
            Some(token) => Secret::from_bytes(setting, Worker, token.into_vec()),
            None => {
                let file = file("SHIPPY_TOKEN_FILE", worker.token_file);
                let file =
                    file.context("set SHIPPY_TOKEN to the token from `shippyctl worker add`")?;
                Secret::from_file(setting, Worker, file)?
            }
        };
        let roots = file("SHIPPY_CA_FILE", worker.ca_file)
            .map(|it| Secret::from_file(["worker", "ca_file"], Worker, it));
        let secrets = [token].into_iter().chain(roots.transpose()?).collect();
        Ok(Self { daemons: vec![Sandbox, Worker], secrets })
    }
}
