//! Decides whether a crate keeps a path that it got from `env!`, or only includes files through it.
//!
//! The crate is expanded once more, with a detour written into each such path. `include!` and its
//! relatives use the path up. If the detour is anywhere in the expanded source, the crate can keep the
//! path or compute from it.

use std::process::Command;

use memchr::memmem;
use shippy_observe::{Event, Observation, Stream, Witness};
use shippy_unit::{Rooted, rustc::Arguments};

use crate::Layout;

/// Leads back to `/`, and is in no real text. Kept in pieces so that it is not in this crate either.
fn detour() -> String {
    ["/./", "/.//", "/.///", "/."].concat()
}

struct Search {
    detour: String,
    tail: Vec<u8>,
    found: bool,
}

impl Witness for Search {
    fn event(&mut self, _: Event) {}

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        if stream == Stream::Stdout && !self.found {
            self.tail.drain(..self.tail.len().saturating_sub(self.detour.len()));
            self.tail.extend(bytes);
            self.found = memmem::find(&self.tail, self.detour.as_bytes()).is_some();
        }
    }
}

/// `compiler` is the compilation's command without its arguments. Any doubt counts as keeping.
pub fn keeps_a_path(
    mut compiler: Command,
    arguments: &Arguments<Rooted>,
    paths: &[(String, Rooted)],
    layout: &Layout,
    observation: Observation,
) -> bool {
    let writes = ["--emit", "--out-dir", "--json", "--cap-lints"];
    compiler
        .args(arguments.without(|item| writes.contains(&item.option)).map(|it| layout.expand(it)));
    compiler.args(["-Zunpretty=expanded", "--cap-lints=allow"]).env("RUSTC_BOOTSTRAP", "1");
    let detour = detour();
    for (name, value) in paths {
        compiler.env(
            name,
            value.expand(|root| format!("{detour}{}", layout.given(root).unwrap_or_default())),
        );
    }
    let mut search = Search { detour, tail: Vec::new(), found: false };
    let ended = observation.run(compiler, &[], &mut search);
    !ended.is_ok_and(|ended| ended.status.success()) || search.found
}
