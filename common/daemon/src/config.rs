//! The box's configuration: one TOML file that every daemon reads. Every key has a default.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::Context;
use bytesize::ByteSize;
use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub access: Access,
    pub exec: Exec,
    pub limits: Limits,
    pub tls: Option<Tls>,
}

/// What the frontend proves itself with. Without it, the frontend speaks plain HTTP.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The certificate and then its chain, in PEM.
    pub certificate: PathBuf,
    /// The private key, in PEM.
    pub key: PathBuf,
}

/// Who may use the box.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    /// The group whose members administer the box, besides root.
    pub admin_group: String,
    /// If set, only this group's members and administrators may use the control socket.
    pub user_group: Option<String>,
    /// Whether a request without a token may read public results.
    pub anonymous_reads: bool,
    /// Whether a caller without a token may obtain a short-lived guest principal.
    pub guests: bool,
    /// How long a guest lasts.
    pub guest_seconds: NonZero<u32>,
    /// How many guests there can be at once.
    pub max_guests: usize,
    /// Each URL by which clients reach this box. A sign-in made out to any other is refused.
    pub urls: Vec<String>,
    /// How long the token from an SSH sign-in lasts.
    pub sign_in_seconds: NonZero<u32>,
}

impl Default for Access {
    fn default() -> Self {
        Self {
            admin_group: "shippy-admin".to_owned(),
            user_group: None,
            anonymous_reads: false,
            guests: false,
            guest_seconds: const { NonZero::new(2 * 60 * 60).unwrap() },
            max_guests: 1000,
            urls: Vec::new(),
            sign_in_seconds: const { NonZero::new(30 * 24 * 60 * 60).unwrap() },
        }
    }
}

/// Where and how many recipes run.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Exec {
    /// Whether this machine runs client code at all.
    pub local: bool,
    /// How many runs this machine has under way at once. The default is one for each core.
    pub slots: NonZero<usize>,
}

impl Default for Exec {
    fn default() -> Self {
        Self {
            local: true,
            slots: std::thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN),
        }
    }
}

/// Ceilings. A size is a number of bytes, or text such as `"8 GiB"`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The size of one uploaded blob.
    pub blob_bytes: ByteSize,
    /// The size of the store. Past it, what was used least recently goes.
    pub store_bytes: ByteSize,
    /// An untrusted principal's share of the store, unless an administrator set another.
    pub share_bytes: ByteSize,
    /// The `/v1/exec` requests of one principal that are running or waiting.
    pub exec_requests: NonZero<usize>,
    /// The memory of one run.
    pub run_memory_bytes: ByteSize,
    /// What one run may write.
    pub run_write_bytes: ByteSize,
    /// The elapsed time of one run.
    pub run_seconds: u64,
    /// The processor time of one run.
    pub run_cpu_seconds: u64,
    /// The processes and threads of one run.
    pub run_processes: u64,
    /// The open descriptors of each process of a run.
    pub run_descriptors: u64,
    /// How long a caller on the control socket may stay silent, or leave an answer unread.
    pub control_idle_seconds: NonZero<u64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            blob_bytes: ByteSize::gib(4),
            store_bytes: ByteSize::gib(100),
            share_bytes: ByteSize::gib(10),
            exec_requests: const { NonZero::new(32).unwrap() },
            run_memory_bytes: ByteSize::gib(8),
            run_write_bytes: ByteSize::gib(4),
            run_seconds: 30 * 60,
            run_cpu_seconds: 60 * 60,
            run_processes: 512,
            run_descriptors: 4096,
            control_idle_seconds: const { NonZero::new(5 * 60).unwrap() },
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Self::parse(&Self::read(path)?, path)
    }

    /// The text of the file at `path`.
    pub fn read(path: &Path) -> anyhow::Result<String> {
        std::fs::read_to_string(path)
            .with_context(|| format!("cannot read the configuration {}", path.display()))
    }

    /// `origin` names the file in errors.
    pub fn parse(text: &str, origin: &Path) -> anyhow::Result<Self> {
        toml::from_str(text).with_context(|| format!("bad configuration in {}", origin.display()))
    }
}
