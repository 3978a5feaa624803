//! Dropping the local copies of results that the box's administrator has withdrawn.

use anyhow::{Result, bail};
use shippy_messages::http::{Reach, Since, WITHDRAWALS, Withdrawals};
use shippy_unit::Digest;

use super::{Local, PATIENCE, Remote, local};
use crate::protocol::Fault;
use crate::store::Bookmark;

/// A million results. The next build goes on from there.
const MOST_PAGES: usize = 100;

impl Remote {
    /// Returns, once no withdrawn result is left here, what stands for the box in marks. It differs
    /// for a box that has been emptied, which therefore is sent everything again.
    pub async fn catch_up(&self) -> Digest {
        let bookmark = self.bookmark.get_or_init(async || {
            let mut bookmark = self.store.bookmark(self.connection.url());
            match self.while_up(self.follow(&mut bookmark)).await {
                Err(error) if error.is::<Local>() => self.report.warn(Fault::LocalStore, error),
                Err(error) => self.give_up(&error),
                Ok(()) => {}
            }
            bookmark
        });
        Digest::of_value("box", &(self.connection.url(), bookmark.await.store))
    }

    async fn follow(&self, bookmark: &mut Bookmark) -> Result<()> {
        for _ in 0..MOST_PAGES {
            let since = Since { after: bookmark.after };
            let answer = self.connection.post(WITHDRAWALS, &since, PATIENCE).await?;
            let Withdrawals { store, sessions, withdrawn, reach, next, more } =
                answer.json().await?;
            let is_another = bookmark.store != Some(store) && bookmark.after > 0;
            let is_remembered = bookmark.session.is_some_and(|last| sessions.contains(&last));
            let has_gap = bookmark.has_gap || bookmark.store.is_some() && !is_remembered;
            let drops_all = reach.is_some_and(|reach| has_gap || reach == Reach::Everything);
            let drop_copies = || match drops_all {
                true => self.store.withdraw_all(),
                false => self.store.withdraw(&withdrawn),
            };
            let reached = Bookmark {
                store: Some(store),
                after: if is_another { 0 } else { next },
                session: sessions.last().copied(),
                has_gap: has_gap && !drops_all,
            };
            if reached != *bookmark {
                drop_copies().map_err(local)?;
                self.store.set_bookmark(self.connection.url(), &reached).map_err(local)?;
                // For a build that stored one just now, and did not yet see the bookmark move.
                drop_copies().map_err(local)?;
                *bookmark = reached;
            }
            if !more && !is_another {
                return Ok(());
            }
        }
        bail!("its list of withdrawn results has over {MOST_PAGES} pages")
    }

    /// A result from the box has just been stored. If another build has moved the bookmark since this
    /// one began, it may have passed that result's withdrawal, so the next must read those again.
    pub fn keep_bookmark(&self) {
        let url = self.connection.url();
        if let Some(own) = self.bookmark.get().filter(|own| **own != self.store.bookmark(url))
            && let Err(error) = self.store.set_bookmark(url, own)
        {
            self.report.warn(Fault::LocalStore, format_args!("{error:#}"));
        }
    }
}
