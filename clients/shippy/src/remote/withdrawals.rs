//! Dropping the local copies of results that the box's administrator has withdrawn.

use anyhow::{Result, bail};
use shippy_api::http::{WITHDRAWALS, WithdrawalScope, Withdrawals, WithdrawalsRequest};
use shippy_unit::Digest;

use super::{LocalError, Remote, local};
use crate::local::WithdrawalCursor;
use crate::report::Fault;

/// Enough for a million withdrawn results. The next build goes on from there.
const MAX_PAGES: usize = 100;

impl Remote {
    /// Drops withdrawn results, and returns the box's id, which is part of every mark of sharing. A box
    /// that has been emptied has a new id, and so is sent everything again.
    pub async fn catch_up(&self) -> Digest {
        let cursor = self.cursor.get_or_init(async || {
            let mut cursor = self.store.withdrawal_cursor(self.connection.url());
            match self.while_up(self.follow(&mut cursor)).await {
                Err(error) if error.is::<LocalError>() => {
                    self.report.warn(Fault::LocalStore, error)
                }
                Err(error) => self.disable(&error),
                Ok(()) => {}
            }
            cursor
        });
        Digest::of_value("box", &(self.connection.url(), cursor.await.store))
    }

    async fn follow(&self, cursor: &mut WithdrawalCursor) -> Result<()> {
        for _ in 0..MAX_PAGES {
            let since = WithdrawalsRequest { after: cursor.after };
            let Withdrawals { store, sessions, withdrawn, reach, next, more, read_only } =
                self.ask(WITHDRAWALS, &since).await?;
            self.refuses_writes.set(self.refuses_writes.get() || read_only);
            let is_another = cursor.store != Some(store) && cursor.after > 0;
            let is_remembered = cursor.session.is_some_and(|last| sessions.contains(&last));
            let has_gap = cursor.has_gap || cursor.store.is_some() && !is_remembered;
            let drops_all =
                reach.is_some_and(|reach| has_gap || reach == WithdrawalScope::Everything);
            let drop_copies = || match drops_all {
                true => self.store.withdraw_all(),
                false => self.store.withdraw(&withdrawn),
            };
            let reached = WithdrawalCursor {
                store: Some(store),
                after: if is_another { 0 } else { next },
                session: sessions.last().copied(),
                has_gap: has_gap && !drops_all,
            };
            if reached != *cursor {
                drop_copies().map_err(local)?;
                self.store.set_withdrawal_cursor(self.connection.url(), &reached).map_err(local)?;
                // Again, for a build that stored such a result just now and has not seen the cursor move.
                drop_copies().map_err(local)?;
                *cursor = reached;
            }
            if !more && !is_another {
                return Ok(());
            }
        }
        bail!("its list of withdrawn results has over {MAX_PAGES} pages")
    }

    /// A result from the box has just been stored. If another build has moved the cursor since this
    /// one began, it may have passed that result's withdrawal, so the next must read those again.
    pub fn restore_cursor(&self) {
        let url = self.connection.url();
        if let Some(own) =
            self.cursor.get().filter(|own| **own != self.store.withdrawal_cursor(url))
            && let Err(error) = self.store.set_withdrawal_cursor(url, own)
        {
            self.report.warn(Fault::LocalStore, format_args!("{error:#}"));
        }
    }
}
