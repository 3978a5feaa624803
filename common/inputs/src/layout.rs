//! Where the roots are on this machine, and the translation of paths and text to and from them.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use shippy_unit::{Place, Root, Rooted};

use crate::Uncacheable;

/// The folder of the registry root in which cargo unpacks the public registry's packages, unless a mirror
/// stands in for it.
pub const PUBLIC_INDEX: &str = "index.crates.io-1949cf8c6b5b557f";

struct RootPaths {
    root: Root,
    /// As cargo spells it.
    given: String,
    /// With every symlink resolved.
    real: String,
}

pub struct Layout {
    /// Innermost first.
    roots: Vec<RootPaths>,
    /// The name of the mirror's folder. In places and rooted text, it and [`PUBLIC_INDEX`] trade names.
    mirror: Option<String>,
}

impl Layout {
    /// Omitted roots never match a path. A root's directory need not exist yet. A second entry for
    /// the registry is the folder in it that holds the packages of the public registry's mirror.
    pub fn new(roots: impl IntoIterator<Item = (Root, PathBuf)>) -> Result<Self, Uncacheable> {
        let (mut known, mut mirror) = (Vec::<RootPaths>::new(), None);
        for (root, path) in roots {
            if root == Root::Registry && known.iter().any(|it| it.root == root) {
                mirror = path.file_name().and_then(|name| name.to_str()).map(String::from);
                continue;
            }
            let real = path.canonicalize().unwrap_or_else(|_| path.clone());
            match (plain_text(&path), plain_text(&real)) {
                (Some(given), Some(real)) => known.push(RootPaths { root, given, real }),
                // An unusable home is omitted, so its files fall under `Root::Machine`.
                _ if root == Root::Home => {}
                _ => {
                    return Err(Uncacheable(format!(
                        "{path:?} cannot be a root: it is /, or has characters that need quoting"
                    )));
                }
            }
        }
        known.sort_by_key(|it| (it.root == Root::Home, Reverse(it.real.len())));
        Ok(Self { roots: known, mirror })
    }

    /// The real path of the mirror's folder.
    pub fn mirror(&self) -> Option<PathBuf> {
        Some(self.real(Root::Registry)?.join(self.mirror.as_ref()?))
    }

    /// Each folder of the registry root that has another name in places, with that name.
    pub fn renamed_folders(&self) -> impl Iterator<Item = (&str, &str)> {
        self.mirror.iter().flat_map(|mirror| [(&**mirror, PUBLIC_INDEX), (PUBLIC_INDEX, &**mirror)])
    }

    /// Trades the names at the start of a path from the registry root. Doing it twice changes nothing.
    fn renamed<'a>(&self, path: &'a str) -> Cow<'a, str> {
        let renamed = self.renamed_folders().find_map(|(from, to)| {
            let rest = path.strip_prefix(from).filter(|rest| !rest.starts_with(is_in_name))?;
            Some(format!("{to}{rest}"))
        });
        renamed.map_or(path.into(), Cow::from)
    }

    /// Trades the mirror's name and the public registry's after each mark of the registry root.
    pub fn with_traded_names(&self, text: &Rooted) -> Rooted {
        if self.mirror.is_none() {
            return text.clone();
        }
        let mark = Rooted::mark(Root::Registry) + "/";
        let mut pieces = text.0.split(&mark);
        let first = pieces.next().map(Cow::from);
        Rooted(
            Vec::from_iter(first.into_iter().chain(pieces.map(|it| self.renamed(it)))).join(&mark),
        )
    }

    fn known(&self, root: Root) -> Option<&RootPaths> {
        self.roots.iter().find(|it| it.root == root)
    }

    fn build_roots(&self) -> impl Iterator<Item = &RootPaths> {
        self.roots.iter().filter(|it| it.root != Root::Home)
    }

    /// The root as cargo spells it.
    pub fn given(&self, root: Root) -> Option<&str> {
        self.known(root).map(|it| it.given.as_str())
    }

    /// The root with its symlinks resolved.
    pub fn real(&self, root: Root) -> Option<&Path> {
        if root == Root::Machine {
            Some(Path::new("/"))
        } else {
            self.known(root).map(|it| it.real.as_ref())
        }
    }

    /// Every way in which a root of the build may be written, innermost first.
    pub fn spellings(&self) -> Vec<(&str, Root)> {
        let mut all: Vec<_> = self
            .build_roots()
            .flat_map(|it| [(&*it.given, it.root), (&*it.real, it.root)])
            .collect();
        all.sort_by_key(|(text, _)| Reverse(text.len()));
        all.dedup();
        all
    }

    /// The real path of a place. `None` if this layout lacks its root.
    pub fn path(&self, place: &Place) -> Option<PathBuf> {
        let root = self.real(place.root)?;
        Some(match place.root {
            _ if place.path.is_empty() => root.into(),
            Root::Registry => root.join(&*self.renamed(place.path.as_str())),
            _ => root.join(&place.path),
        })
    }

    /// The place of a canonical path. `None` if it is not UTF-8.
    pub fn place(&self, real: &Path) -> Option<Place> {
        let text = real.to_str()?;
        let within = |it: &RootPaths| {
            let path = strip_dir(text, &it.real)?;
            let path = if it.root == Root::Registry { self.renamed(path) } else { path.into() };
            Some(Place { root: it.root, path: path.parse().ok()? })
        };
        let anywhere =
            || Some(Place { root: Root::Machine, path: strip_dir(text, "")?.parse().ok()? });
        self.build_roots()
            .find_map(within)
            .or_else(|| anywhere().filter(Place::is_system))
            .or_else(|| within(self.known(Root::Home)?))
            .or_else(anywhere)
    }

    /// Splits a path into its root's canonical directory and the remainder. Symlinks that lead to a root are
    /// specific to the machine, so they must not become inputs of a unit.
    pub fn split_at_root<'a>(&self, path: &'a Path) -> (PathBuf, &'a Path) {
        let rests =
            self.roots.iter().filter_map(|it| Some((it, path.strip_prefix(&it.given).ok()?)));
        match rests.min_by_key(|(_, rest)| rest.as_os_str().len()) {
            Some((it, rest)) => (it.real.clone().into(), rest),
            None => ("/".into(), path),
        }
    }

    /// `text` with the roots' paths replaced by marks. `None` if it already contains a mark.
    pub fn rooted(&self, text: &str) -> Option<Rooted> {
        let mut rooted = Rooted(text.into());
        if rooted.contains_root() {
            return None;
        }
        for (spelling, root) in self.spellings() {
            replace_path(&mut rooted.0, spelling, &Rooted::mark(root));
        }
        Some(if self.mirror.is_some() { self.with_traded_names(&rooted) } else { rooted })
    }

    pub fn expand(&self, text: &Rooted) -> String {
        self.with_traded_names(text).expand(|root| self.given(root).unwrap_or_default())
    }
}

/// A root's path goes into JSON, dep-info and arguments as it is, so it must need no escaping there.
fn plain_text(path: &Path) -> Option<String> {
    let text = path.to_str()?.trim_end_matches('/');
    let is_plain =
        text.starts_with('/') && !text.contains(|c: char| c.is_control() || c == '"' || c == '\\');
    is_plain.then(|| text.into())
}

fn strip_dir<'a>(path: &'a str, folder: &str) -> Option<&'a str> {
    let rest = path.strip_prefix(folder)?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
}

/// Replaces `path` wherever it is a whole path or the start of one, and not a piece of a longer name.
pub fn replace_path(text: &mut String, path: &str, with: &str) {
    if !text.contains(path) {
        return;
    }
    let (mut changed, mut copied) = (String::new(), 0);
    for (at, _) in text.match_indices(path) {
        if path_can_follow(&text[..at]) && !text[at + path.len()..].starts_with(is_in_name) {
            changed.extend([&text[copied..at], with]);
            copied = at + path.len();
        }
    }
    *text = changed + &text[copied..];
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || "-_.+~".contains(character)
}

fn path_can_follow(before: &str) -> bool {
    let start = before.trim_end_matches(is_in_name);
    let word = &before[start.len()..];
    let is_flag = word.starts_with('-') && !start.ends_with('/');
    let is_json_escape = start.ends_with('\\') && word.len() == 1;
    let is_colour = start.ends_with(['[', ';']) && word.ends_with('m');
    (word.is_empty() && !start.ends_with("~>")) || is_flag || is_json_escape || is_colour
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout() -> Layout {
        Layout::new([(Root::Source, "/no-app".into()), (Root::Target, "/no-app/target".into())])
            .unwrap()
    }

    #[test]
    fn whole_paths_are_marked_and_pieces_of_names_are_not() {
        let (source, target) = (Rooted::mark(Root::Source), Rooted::mark(Root::Target));
        for (text, expected) in [
            ("a=/no-app/target/x,/no-app", format!("a={target}/x,{source}")),
            ("-I/no-app/targets", format!("-I{source}/targets")),
            (r"\n/no-app \u001b[0m/no-app", format!(r"\n{source} \u001b[0m{source}")),
            ("/no-app/target/no-app", format!("{target}/no-app")),
            ("src/no-app/a /no-apple", "src/no-app/a /no-apple".into()),
        ] {
            let rooted = layout().rooted(text).unwrap();
            assert_eq!(
                (rooted.0.as_str(), layout().expand(&rooted).as_str()),
                (expected.as_str(), text)
            );
        }
    }

    #[test]
    fn text_that_already_has_a_mark_is_not_rooted() {
        assert_eq!(layout().rooted(&Rooted::mark(Root::Git)), None);
    }
}
