//! Finds the simplest rule that gives an output the modes that it had in two runs. There is no I/O here.

use shippy_unit::{Masked, Mode, ModeRule, Place};

/// A mode in the first run and in the second.
pub type Pair = [Mode; 2];

/// The mode to give an input in a second run, if the first run's umask permitted `allowed`. Others get rights
/// that the group lacks. No program chooses that, so an output with such a mode has copied it. The group may
/// read only where the second umask would otherwise explain the missing bit.
pub fn staged(allowed: Mode, executable: bool, writable: bool) -> Mode {
    let group_reads = allowed.bits() & 0o044 == 0o040;
    let parts = [(executable, 0o101), (writable, 0o202), (group_reads, 0o040)];
    Mode::of(parts.iter().filter(|(has, _)| *has).fold(0o404, |all, (_, bits)| all | bits))
}

/// The observed modes of one output, or of a group of outputs that behaved alike.
pub struct Output {
    pub modes: Pair,
    /// What the umask allowed.
    pub allowed: Pair,
    pub executable: bool,
    /// Whether an input has the same content.
    pub is_copy: bool,
}

/// Which of reading, writing and executing these bits touch, as one octal digit.
fn rights_in(bits: u32) -> u32 {
    (bits >> 6 | bits >> 3 | bits) & 0o7
}

fn favours_others(bits: u32) -> bool {
    bits & 0o007 & !(bits >> 3) != 0
}

impl Output {
    pub fn is_usual(&self) -> bool {
        let usual = Mode::usual(self.executable).bits();
        self.modes == self.allowed.map(|allowed| Mode::of(usual & allowed.bits()))
    }

    /// Infers a rule, leaving its `outputs` empty. `inputs` are the candidates that the mode was copied from.
    pub fn rule(&self, inputs: &[(&Place, Pair)]) -> Option<ModeRule> {
        // A run that is repeated in place has the same inputs, so an unchanged mode may still be a copy.
        let matches_source = self.is_copy && inputs.iter().any(|(_, it)| *it == self.modes);
        if self.modes[0] == self.modes[1] && !matches_source {
            return Some(ModeRule { set: self.modes[0], ..ModeRule::default() });
        }
        let from_umask = self.fit(None, Masked::Yes).map(|rule| {
            let (set, kept) = (rule.set.bits(), rule.kept.bits());
            let is_odd = favours_others(set) || favours_others(set | kept);
            (rule, if is_odd { 3 } else { 0 }, false)
        });
        let from_inputs = inputs.iter().flat_map(|(_, source)| {
            [(Masked::No, 1), (Masked::Yes, 2)]
                .map(|(masked, rank)| Some((self.fit(Some(*source), masked)?, rank, true)))
        });
        let changes = |rule: &ModeRule| {
            rights_in(rule.set.bits() | Mode::usual(self.executable).bits() & !rule.kept.bits())
                .count_ones()
        };
        let rules = from_umask.into_iter().chain(from_inputs.flatten());
        let (mut rule, _, is_copied) =
            rules.min_by_key(|(rule, rank, _)| (changes(rule), *rank))?;
        let sources =
            inputs.iter().filter(|(_, it)| is_copied && self.is_explained_by(&rule, Some(*it)));
        let sources = Vec::from_iter(sources);
        let masked = ModeRule { masked: Masked::Yes, ..rule.clone() };
        if rule.masked == Masked::No
            && sources.iter().any(|(_, it)| self.is_explained_by(&masked, Some(*it)))
        {
            rule.masked = Masked::Unknown;
        }
        rule.sources = sources.iter().map(|(place, _)| (*place).clone()).collect();
        Some(rule)
    }

    fn fit(&self, source: Option<Pair>, masked: Masked) -> Option<ModeRule> {
        let (mut set, mut dropped, mut tried) = (0, 0, 0);
        for (run, mode) in self.modes.map(Mode::bits).into_iter().enumerate() {
            let offered = source.map_or(0o777, |source| source[run].bits())
                & if masked == Masked::Yes { self.allowed[run].bits() } else { 0o777 };
            set |= mode & !offered;
            dropped |= offered & !mode;
            tried |= offered;
        }
        // A bit that neither run could have set is dropped if the same right was dropped for another class.
        dropped |= !tried & (rights_in(dropped) * 0o111);
        let (set, kept) = (Mode::of(set), Mode::of(!dropped & !set));
        let rule = ModeRule { set, kept, masked, ..ModeRule::default() };
        self.is_explained_by(&rule, source).then_some(rule)
    }

    fn is_explained_by(&self, rule: &ModeRule, source: Option<Pair>) -> bool {
        (0..2).all(|run| {
            let mode = rule.mode(source.map(|it| it[run]), self.allowed[run].complement());
            mode.map(|it| it.within(self.allowed[run])) == Some(self.modes[run])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ways in which programs choose a mode, given a source's mode and the bits that the umask allows.
    const POLICIES: &[fn(u32, u32) -> u32] = &[
        |_, allowed| 0o666 & allowed,
        |_, allowed| 0o644 & allowed,
        |_, allowed| 0o444 & allowed,
        |_, allowed| 0o640 & allowed,
        |_, allowed| 0o666 & allowed | 0o111,
        |_, allowed| 0o666 & allowed | 0o100,
        |_, allowed| 0o666 & allowed | 0o222,
        |_, _| 0o600,
        |_, _| 0o644,
        |_, _| 0o755,
        |source, _| source,
        |source, _| source | 0o200,
        |source, _| source | 0o111,
        |source, _| source & 0o555,
        |source, allowed| source & allowed,
    ];
    const USERS: &[(u32, u32)] = &[
        (0o644, 0o755),
        (0o664, 0o775),
        (0o640, 0o750),
        (0o600, 0o700),
        (0o644, 0o700),
        (0o444, 0o755),
        (0o666, 0o777),
    ];

    #[test]
    fn a_rule_from_one_users_runs_gives_every_other_users_mode() {
        let place = "source/data".parse().unwrap();
        for ((number, policy), &(source, allowed)) in POLICIES
            .iter()
            .enumerate()
            .flat_map(|policy| USERS.iter().map(move |user| (policy, user)))
        {
            let sources = [Mode::of(source), staged(Mode::of(allowed), false, source & 0o200 == 0)];
            let allowed = [allowed, allowed ^ 0o077].map(Mode::of);
            let modes =
                [0, 1].map(|run| Mode::of(policy(sources[run].bits(), allowed[run].bits())));
            let output =
                Output { modes, allowed, executable: modes[0].bits() & 0o100 != 0, is_copy: true };
            let rule = output.rule(&[(&place, sources)]).unwrap();
            for &(source, allowed) in USERS {
                let given = (!rule.sources.is_empty()).then_some(Mode::of(source));
                let Some(mode) = rule.mode(given, Mode::of(allowed).complement()) else {
                    assert!(source & !allowed != 0 && output.allowed[0].bits() == 0o700);
                    continue;
                };
                assert_eq!(
                    mode.within(Mode::of(allowed)).to_string(),
                    Mode::of(policy(source, allowed)).to_string(),
                    "way {number}, from {} and {} to {source:o} and {allowed:o}",
                    sources[0],
                    output.allowed[0],
                );
            }
        }
    }
}
