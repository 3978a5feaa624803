//! The folder in which cargo unpacks the public registry's packages, if a mirror stands in for it.
//!
//! Keys name that folder as if there were no mirror. They cover each file's content, so if cargo comes to
//! name its folders otherwise, that costs only hits.

use std::hash::{Hash, Hasher};

use rustc_stable_hash::StableSipHasher128;
use url::Url;

use super::Configuration;

/// Cargo refuses a cycle of replacements, and real chains have one or two.
const MAX_REPLACEMENTS: usize = 16;

/// The positions of these in cargo's `SourceKind`.
#[derive(Clone, Copy)]
enum SourceKind {
    GitIndex = 2,
    SparseIndex = 3,
    Local = 4,
}

pub fn mirror_folder(configuration: &Configuration) -> Option<String> {
    let text = |keys: &[&str]| {
        let (value, origin) = configuration.get(keys)?;
        Some((value.as_str()?.to_owned(), origin))
    };
    let replacement = |name: &String| Some(text(&["source", name, "replace-with"])?.0);
    let chain = std::iter::successors(replacement(&"crates-io".into()), replacement);
    let name = chain.take(MAX_REPLACEMENTS).last()?;
    if let Some((path, origin)) = text(&["source", &name, "local-registry"]) {
        let url = Url::from_file_path(configuration.path(&path, &origin)).ok()?;
        return Some(folder_name(SourceKind::Local, &url));
    }
    let (url, _) =
        text(&["source", &name, "registry"]).or_else(|| text(&["registries", &name, "index"]))?;
    let kind =
        if url.starts_with("sparse+") { SourceKind::SparseIndex } else { SourceKind::GitIndex };
    Some(folder_name(kind, &url.parse().ok()?))
}

fn folder_name(kind: SourceKind, url: &Url) -> String {
    let mut hasher = StableSipHasher128::new();
    (kind as isize, url.as_str()).hash(&mut hasher);
    format!("{}-{:016x}", url.host_str().unwrap_or_default(), Hasher::finish(&hasher).swap_bytes())
}

#[cfg(test)]
mod tests {
    use shippy_inputs::PUBLIC_INDEX;

    use super::*;

    #[test]
    fn a_folder_is_named_as_cargo_names_the_public_registrys() {
        let (host, _) = PUBLIC_INDEX.rsplit_once('-').unwrap();
        let url = format!("sparse+https://{host}/").parse().unwrap();
        assert_eq!(folder_name(SourceKind::SparseIndex, &url), PUBLIC_INDEX);
    }
}
