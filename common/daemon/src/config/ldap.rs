//! The `[ldap]` table.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Seconds, is_loopback, scheme_and_host};

/// The directory that holds people's names and SSH keys.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ldap {
    /// `ldaps://HOST`, or `ldap://HOST`, which uses StartTLS unless the host is this one.
    pub url: String,
    /// People are searched for below this entry.
    pub base: String,
    /// Who the box binds as. Without it, the box is anonymous.
    pub bind_dn: Option<String>,
    pub password_file: Option<PathBuf>,
    /// CA certificates to trust in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// Only the entries that match are people.
    pub filter: String,
    pub user_attribute: String,
    pub name_attribute: String,
    pub keys_attribute: String,
    /// The object class that an entry needs before it can have keys. Empty if it needs none.
    pub keys_class: String,
    /// How often the box looks for people who have left, and for keys that were removed.
    pub check_seconds: Seconds,
    /// Whether a person's `delete` also removes their entry.
    pub delete_entries: bool,
}

impl Default for Ldap {
    fn default() -> Self {
        Self {
            url: String::new(),
            base: String::new(),
            bind_dn: None,
            password_file: None,
            ca_file: None,
            filter: "(objectClass=*)".into(),
            user_attribute: "uid".into(),
            name_attribute: "displayName".into(),
            keys_attribute: "sshPublicKey".into(),
            keys_class: "ldapPublicKey".into(),
            check_seconds: Seconds(5 * 60),
            delete_entries: false,
        }
    }
}

impl Ldap {
    pub fn uses_start_tls(&self) -> bool {
        scheme_and_host(&self.url).is_some_and(|(scheme, host)| {
            scheme == "ldap" && (!is_loopback(&host) || self.ca_file.is_some())
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        let address = scheme_and_host(&self.url).filter(|it| matches!(it.0, "ldap" | "ldaps"));
        address.context("ldap.url is not of the form ldaps://HOST or ldap://HOST:PORT")?;
        ensure!(!self.base.is_empty(), "ldap.base must name the entry below which people are");
        ensure!(
            self.bind_dn.is_some() == self.password_file.is_some(),
            "ldap.bind_dn and ldap.password_file go together"
        );
        ensure!(
            self.filter.starts_with('(') && self.filter.ends_with(')'),
            "ldap.filter must be in parentheses, as (objectClass=posixAccount) is"
        );
        for name in [&self.user_attribute, &self.name_attribute, &self.keys_attribute] {
            let is_name = name.chars().all(|it| it.is_ascii_alphanumeric() || it == '-');
            ensure!(
                is_name && !name.is_empty(),
                "{name:?} in [ldap] is not the name of an attribute"
            );
        }
        Ok(())
    }
}
