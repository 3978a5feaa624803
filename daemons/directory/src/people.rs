//! People's entries. A name reaches the directory only as an escaped value in a filter, and each DN that is
//! changed is one that the directory itself gave.

use std::collections::HashSet;
use std::fmt;

use anyhow::{Context, Result, ensure};
use ldap3::{LdapResult, Mod, Scope, SearchEntry, SearchOptions, ldap_escape};
use shippy_daemon::config::Ldap;
use shippy_ipc::directory::Entry;
use shippy_wire::text::is_unprintable;

/// The attributes that identify an entry for life: in OpenLDAP and 389 Directory Server, and in Active Directory.
const IDS: [&str; 3] = ["entryUUID", "nsUniqueId", "objectGUID"];
const UID: &str = "uidNumber";
const CLASS: &str = "objectClass";
/// With these limits an entry fits a datagram.
const MAX_TEXT_BYTES: usize = 256;
const MAX_KEYS_BYTES: usize = 28 << 10;
/// `busy` and `unavailable`.
const TRANSIENT_CODES: [u32; 2] = [51, 52];

/// The directory has answered, and will not make a change.
#[derive(Debug)]
pub struct Rejected(String);

impl fmt::Display for Rejected {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str(&self.0)
    }
}

impl std::error::Error for Rejected {}

fn accepted(result: LdapResult) -> Result<()> {
    match result.rc {
        0 => Ok(()),
        code if TRANSIENT_CODES.contains(&code) => Err(anyhow::anyhow!("{result}")),
        _ => Err(Rejected(result.to_string()).into()),
    }
}

/// A server spells an attribute's name its own way.
fn values<'e>(entry: &'e SearchEntry, attribute: &'e str) -> impl Iterator<Item = &'e [u8]> {
    let is_it = move |name: &String| name.eq_ignore_ascii_case(attribute);
    let text = entry.attrs.iter().filter(move |it| is_it(it.0)).flat_map(|it| it.1);
    let binary = entry.bin_attrs.iter().filter(move |it| is_it(it.0)).flat_map(|it| it.1);
    text.map(String::as_bytes).chain(binary.map(Vec::as_slice))
}

fn texts<'e>(entry: &'e SearchEntry, attribute: &'e str) -> impl Iterator<Item = &'e str> {
    values(entry, attribute).filter_map(|it| str::from_utf8(it).ok())
}

fn printable(text: &str) -> String {
    let text = text.replace(is_unprintable, "\u{fffd}");
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].into()
}

/// Without an id, a new entry of a leaver's name could not be told from the old one.
fn id_of(entry: &SearchEntry) -> Result<String> {
    let id = IDS.iter().find_map(|it| values(entry, it).next());
    let id = id.with_context(|| format!("cannot read the {} of {}", IDS.join(" or "), entry.dn))?;
    Ok(printable(&id.escape_ascii().to_string()))
}

/// Such a line restricts its key, as `from=` does. The box neither uses nor shows it.
fn has_options(line: &str) -> bool {
    !["ssh-", "ecdsa-", "sk-"].iter().any(|it| line.trim_start().starts_with(it))
}

pub struct People<'a> {
    pub ldap: ldap3::Ldap,
    pub settings: &'a Ldap,
}

impl People<'_> {
    async fn search(&mut self, user: &str) -> Result<Option<SearchEntry>> {
        let Ldap { base, filter, user_attribute, name_attribute, keys_attribute, .. } =
            self.settings;
        let filter = format!("(&({user_attribute}={}){filter})", ldap_escape(user));
        let wanted =
            [&[&**user_attribute, name_attribute, keys_attribute, UID, CLASS][..], &IDS].concat();
        let searched = self.ldap.search(base, Scope::Subtree, &filter, wanted).await?.success();
        let (found, _) = searched.with_context(|| format!("cannot search below {base}"))?;
        // The directory ignores case and some spaces in a name, and the box does not.
        let found = found.into_iter().map(SearchEntry::construct);
        let mut found = found.filter(|it| texts(it, user_attribute).any(|name| name == user));
        let first = found.next();
        ensure!(found.next().is_none(), "several entries have the {user_attribute} {user:?}");
        Ok(first)
    }

    /// A mistake in the settings, or a lost right to read, must not look as if everybody had left.
    async fn check_has_people(&mut self) -> Result<()> {
        let Ldap { base, filter, user_attribute, .. } = self.settings;
        let filter = format!("(&({user_attribute}=*){filter})");
        let ldap = self.ldap.with_search_options(SearchOptions::new().sizelimit(1));
        let found = ldap.search(base, Scope::Subtree, &filter, [user_attribute]).await?.0;
        let mut found = found.into_iter().map(SearchEntry::construct);
        ensure!(
            found.any(|it| texts(&it, user_attribute).next().is_some()),
            "nobody at all is found below {base} by {filter}"
        );
        Ok(())
    }

    pub async fn find(&mut self, user: &str) -> Result<Option<Entry>> {
        let Some(entry) = &self.search(user).await? else {
            return self.check_has_people().await.map(|()| None);
        };
        let lines = texts(entry, &self.settings.keys_attribute).flat_map(str::lines);
        let (lines, mut room) = (lines.map(|it| it.trim().replace('\t', " ")), MAX_KEYS_BYTES);
        let fits =
            |line: &String| room.checked_sub(line.len() + 2).map(|left| room = left).is_some();
        Ok(Some(Entry {
            id: id_of(entry)?,
            uid: texts(entry, UID).next().and_then(|it| it.parse().ok()),
            name: texts(entry, &self.settings.name_attribute)
                .next()
                .map(printable)
                .unwrap_or_default(),
            keys: lines.filter(|it| !it.contains(is_unprintable)).filter(fits).collect(),
        }))
    }

    async fn same_entry(&mut self, user: &str, id: &str) -> Result<SearchEntry> {
        let entry = self.search(user).await?.filter(|it| id_of(it).is_ok_and(|it| it == id));
        Ok(entry.ok_or_else(|| Rejected(format!("{user} is no longer in it")))?)
    }

    /// Makes one change, which the server applies whole or not at all.
    pub async fn change(
        &mut self,
        user: &str,
        id: &str,
        name: Option<String>,
        keys: Option<Vec<String>>,
    ) -> Result<Option<Entry>> {
        let (entry, settings) = (self.same_entry(user, id).await?, self.settings);
        let mut changes = Vec::new();
        if let Some(name) = &name {
            let name = Some(&**name).filter(|it| !it.is_empty());
            changes.push(Mod::Replace(&*settings.name_attribute, HashSet::from_iter(name)));
        }
        let class = &*settings.keys_class;
        let has_class =
            class.is_empty() || texts(&entry, CLASS).any(|it| it.eq_ignore_ascii_case(class));
        if let Some(keys) = keys.as_ref().filter(|it| has_class || !it.is_empty()) {
            changes.extend((!has_class).then(|| Mod::Add(CLASS, [class].into())));
            let lines = texts(&entry, &settings.keys_attribute).flat_map(str::lines);
            let kept = lines.filter(|it| !it.trim().is_empty() && has_options(it));
            changes.push(Mod::Replace(
                &settings.keys_attribute,
                keys.iter().map(|it| &**it).chain(kept).collect(),
            ));
        }
        if !changes.is_empty() {
            accepted(self.ldap.modify(&entry.dn, changes).await?)?;
        }
        self.find(user).await
    }

    pub async fn delete(&mut self, user: &str, id: &str) -> Result<()> {
        // The broker decides too, but this daemon holds the password.
        ensure!(self.settings.delete_entries, Rejected("ldap.delete_entries is off".into()));
        let entry = self.same_entry(user, id).await?;
        accepted(self.ldap.delete(&entry.dn).await?)
    }
}
