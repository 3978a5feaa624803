//! The user's own `--remap-path-prefix` options, in a form that is the same in any checkout.
//!
//! Such an option names a folder of this machine, often one above several roots, and a dependency is
//! given the checkout's too. The recipe has what each option does to the unit's roots.

use std::path::Path;

use shippy_inputs::{Layout, Uncacheable};
use shippy_record::REMAP_OPTION;
use shippy_unit::Root;

/// Stands for a folder that is in no root.
const OUTSIDE: &str = "/outside-the-build";
/// These hold files that any unit may use: the system's, and the standard library's as rustc names them.
const ALWAYS_NAMED: [&str; 2] = ["/usr", "/rustc"];

pub fn portable(arguments: &[&str], layout: &Layout) -> Result<Vec<String>, Uncacheable> {
    let (mut portable, mut rest) = (Vec::new(), arguments.iter().copied());
    while let Some(argument) = rest.next() {
        let pair = match argument.strip_prefix(REMAP_OPTION) {
            Some("") => rest.next(),
            attached => attached.and_then(|it| it.strip_prefix('=')),
        };
        match pair {
            Some(pair) => portable
                .extend(by_root(pair, layout)?.iter().map(|it| format!("{REMAP_OPTION}={it}"))),
            None => portable.push(argument.into()),
        }
    }
    Ok(portable)
}

/// Splits one `FROM=TO` into a pair for each root that it covers. The last match wins, so inner roots
/// come last.
fn by_root(pair: &str, layout: &Layout) -> Result<Vec<String>, Uncacheable> {
    let Some((from, to)) = pair.rsplit_once('=').filter(|(from, _)| from.starts_with('/')) else {
        return Ok(vec![pair.into()]);
    };
    let from = Path::new(from);
    let roots = layout.spellings().into_iter().rev().map(|(path, root)| (Path::new(path), root));
    // rustc names its own files by their real paths.
    let roots =
        roots.filter(|(path, root)| *root != Root::Toolchain || layout.real(*root) == Some(path));
    let mut related = roots.clone().filter(|(it, _)| it.starts_with(from) || from.starts_with(it));
    // rustc compares text, so the option would apply to one spelling and not to the other.
    if related.any(|(_, root)| {
        root != Root::Toolchain && layout.given(root).map(Path::new) != layout.real(root)
    }) {
        return Err("it remaps a folder that is reached through a link".into());
    }
    let mut places = roots.clone().map(|(root, _)| root).chain(ALWAYS_NAMED.map(Path::new));
    let is_named = from.parent().is_none() || places.any(|it| from.starts_with(it));
    // Without a closing slash, as the roots are written.
    let own = if is_named { from.components().collect() } else { Path::new(OUTSIDE).to_owned() };
    let inner = roots.filter_map(|(root, _)| {
        let rest = root.strip_prefix(from).ok().filter(|it| !it.as_os_str().is_empty())?;
        Some(format!("{}={}", root.display(), Path::new(to).join(rest).display()))
    });
    Ok([format!("{}={to}", own.display())].into_iter().chain(inner).collect())
}
