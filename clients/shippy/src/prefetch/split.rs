//! Which of a plan's units to download, and which are quicker to run here.
//!
//! The link and the processors work at the same time. So the units that save least time for their bytes
//! are run, until both are about equally busy.

/// How many sizes of the set to run are tried.
const TRIALS: usize = 32;
/// Run times are another machine's, so another split must promise this much less than the present one.
const MIN_SAVING_FRACTION: f64 = 0.2;
const MIN_SAVING_SECONDS: f64 = 1.5;

/// A unit of the plan. One that is downloaded, or that cargo has started, costs nothing more.
#[derive(Default)]
pub struct Cost<'a> {
    pub download_seconds: f64,
    pub run_seconds: f64,
    /// The earlier units that it is built from.
    pub after: &'a [usize],
}

/// About how long the build takes if it runs these units.
fn build_seconds(units: &[Cost], runs: &[bool], cores: f64) -> f64 {
    let (mut link, mut work, mut finished) = (0.0, 0.0, Vec::<f64>::with_capacity(units.len()));
    for (unit, &runs) in units.iter().zip(runs) {
        let own = if runs { unit.run_seconds } else { 0.0 };
        link += if runs { 0.0 } else { unit.download_seconds };
        work += own;
        finished.push(own + unit.after.iter().map(|&at| finished[at]).fold(0.0, f64::max));
    }
    let processors = finished.into_iter().fold(work / cores, f64::max);
    // The two overlap only in part, since a unit that waits for a download holds one of cargo's jobs.
    f64::max(link, processors) + f64::min(link, processors) / 2.0
}

/// For each unit, whether to run it. `None` if the `present` answer is good enough.
pub fn improve(units: &[Cost], present: &[bool], cores: u32) -> Option<Vec<bool>> {
    let mut order = Vec::from_iter((0..units.len()).filter(|&at| units[at].download_seconds > 0.0));
    let worth = |at: usize| units[at].run_seconds / units[at].download_seconds;
    order.sort_by(|&one, &other| worth(one).total_cmp(&worth(other)));
    let splits = (0..=TRIALS).map(|trial| {
        let mut runs = vec![false; units.len()];
        order[..order.len() * trial / TRIALS].iter().for_each(|&at| runs[at] = true);
        (build_seconds(units, &runs, cores.into()), runs)
    });
    let (seconds, runs) = splits.min_by(|one, other| one.0.total_cmp(&other.0))?;
    let before = build_seconds(units, present, cores.into());
    (before - seconds > f64::max(MIN_SAVING_SECONDS, before * MIN_SAVING_FRACTION)).then_some(runs)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each unit is its seconds to download and to run, and what it is built from.
    fn split(units: &[(f64, f64, &[usize])], present: bool, cores: u32) -> Option<Vec<bool>> {
        let cost =
            |&(download_seconds, run_seconds, after)| Cost { download_seconds, run_seconds, after };
        improve(&Vec::from_iter(units.iter().map(cost)), &vec![present; units.len()], cores)
    }

    #[test]
    fn only_what_is_quicker_to_run_is_run() {
        assert_eq!(split(&[(0.5, 0.1, &[]), (1.0, 30.0, &[])], false, 2), None);
        assert_eq!(split(&[(50.0, 1.0, &[]), (1.0, 30.0, &[])], false, 2), Some(vec![true, false]));
        assert_eq!(split(&[(1.0, 9.0, &[]), (1.0, 9.0, &[])], true, 2), Some(vec![false, false]));
    }

    #[test]
    fn more_cores_do_not_shorten_a_chain() {
        let apart: [(_, _, &[_]); 3] = [(3.0, 4.0, &[]), (3.0, 4.0, &[]), (3.0, 4.0, &[])];
        let chain: [(_, _, &[_]); 3] = [(3.0, 4.0, &[]), (3.0, 4.0, &[0]), (3.0, 4.0, &[1])];
        assert_eq!(split(&apart, false, 64), Some(vec![true; 3]));
        assert_eq!(split(&chain, false, 64), None);
    }
}
