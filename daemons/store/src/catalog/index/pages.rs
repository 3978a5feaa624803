//! The index's file, as redb sees it: every page is checked as it is read, and has a copy in a mirror.
//!
//! redb checks its own checksums only as it opens a file, and trusts every page after that. So this
//! keeps a checksum of each page in memory. A page that fails it is rewritten from the mirror.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use redb::{BackendError, StorageBackend};
use shippy_ipc::records::IndexHealth;

pub const PAGE: usize = 4096;

type Checksum = [u8; 8];

fn checksum(page: &[u8]) -> Checksum {
    let hash = blake3::hash(page);
    std::array::from_fn(|at| hash.as_bytes()[at])
}

fn offset_of(page: usize) -> u64 {
    page as u64 * PAGE as u64
}

/// redb's storage backend. Its clones share the files.
#[derive(Debug, Clone)]
pub struct Pages(Arc<Files>);

#[derive(Debug)]
struct Files {
    main: File,
    /// No commit waits for the mirror to reach the disk, so a power cut may damage it.
    mirror: File,
    /// One for each page. Whoever changes what a page should hold has the write lock.
    checksums: RwLock<Vec<Checksum>>,
    bytes: AtomicU64,
    /// Whether writes go to the mirror too.
    is_mirrored: AtomicBool,
    was_mended: AtomicBool,
}

impl Pages {
    /// Takes `main` as it is, for redb to verify. The mirror is left alone until the first scrub.
    pub fn new(main: &File, mirror: &File) -> io::Result<Self> {
        let (mut reader, mut page) = (BufReader::with_capacity(1 << 20, main), [0; PAGE]);
        reader.rewind()?;
        let checksums = (0..main.metadata()?.len() / PAGE as u64)
            .map(|_| reader.read_exact(&mut page).map(|()| checksum(&page)));
        Ok(Self(Arc::new(Files {
            checksums: RwLock::new(checksums.collect::<io::Result<_>>()?),
            bytes: main.metadata()?.len().into(),
            main: main.try_clone()?,
            mirror: mirror.try_clone()?,
            is_mirrored: false.into(),
            was_mended: false.into(),
        })))
    }

    /// Reads every page of both files, and rewrites each bad one from the other file.
    pub fn scrub(&self) -> IndexHealth {
        let files = &*self.0;
        let was_mirrored = {
            let checksums = files.lock_for_writing();
            let was_mirrored = files.is_mirrored.swap(true, Ordering::Relaxed);
            files.to_mirror(|mirror| mirror.set_len(offset_of(checksums.len())));
            was_mirrored
        };
        let (mut page, mut copy, mut is_lost) = ([0; PAGE], [0; PAGE], false);
        for number in 0.. {
            // Locked anew for each page, so that commits go in between.
            let checksums = files.lock_for_reading();
            let Some(expected) = checksums.get(number) else { break };
            if files.read_page(number, expected, &mut page).is_err() {
                is_lost = true;
                continue;
            }
            files.to_mirror(|mirror| {
                if mirror.read_exact_at(&mut copy, offset_of(number)).is_ok() && copy == page {
                    return Ok(());
                }
                if was_mirrored {
                    self.note_mended("a page of the index's mirror");
                }
                mirror.write_all_at(&page, offset_of(number))
            });
        }
        match () {
            () if is_lost => IndexHealth::Damaged,
            () if files.was_mended.load(Ordering::Relaxed) => IndexHealth::Mended,
            () => IndexHealth::Sound,
        }
    }

    /// The file's length. Unlike `len`, it waits for no write.
    pub fn bytes(&self) -> u64 {
        self.0.bytes.load(Ordering::Relaxed)
    }

    pub fn note_mended(&self, what: &str) {
        self.0.note_mended(what);
    }

    /// Until the next damage, a scrub finds the index sound.
    pub fn clear_mended(&self) {
        self.0.was_mended.store(false, Ordering::Relaxed);
    }
}

impl Files {
    fn lock_for_reading(&self) -> RwLockReadGuard<'_, Vec<Checksum>> {
        self.checksums.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_for_writing(&self) -> RwLockWriteGuard<'_, Vec<Checksum>> {
        self.checksums.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn note_mended(&self, what: &str) {
        if !self.was_mended.swap(true, Ordering::Relaxed) {
            log::warn!(
                "{what} was damaged, and has been mended from the other copy; \
                 look at the disk, and run `shippyctl check --repair`"
            );
        }
    }

    /// A mirror that has missed a write is emptied, since it could pass for an older index.
    fn to_mirror(&self, change: impl FnOnce(&File) -> io::Result<()>) {
        if self.is_mirrored.load(Ordering::Relaxed)
            && let Err(error) = change(&self.mirror)
        {
            self.is_mirrored.store(false, Ordering::Relaxed);
            let _ = self.mirror.set_len(0);
            log::warn!("the index has no mirror until `shippyctl check` or a restart: {error}");
        }
    }

    /// Reads a page, and mends it from the mirror if it is damaged. The caller has locked `checksums`.
    fn read_page(&self, number: usize, expected: &Checksum, page: &mut [u8]) -> io::Result<()> {
        let mut is_sound_in = |file: &File| {
            file.read_exact_at(page, offset_of(number)).is_ok() && checksum(page) == *expected
        };
        if is_sound_in(&self.main) {
            return Ok(());
        }
        if !is_sound_in(&self.mirror) {
            let text = format!(
                "page {number} of the index is damaged, and so is its mirror: {}",
                IndexHealth::RECOVERY
            );
            return Err(io::Error::new(ErrorKind::InvalidData, text));
        }
        self.note_mended("a page of the index");
        // If this fails, the next read goes to the mirror again.
        let _ = self.main.write_all_at(page, offset_of(number));
        Ok(())
    }

    /// Fills `pages`, which is a whole number of them, from page `first` on.
    fn read_pages(&self, checksums: &[Checksum], first: usize, pages: &mut [u8]) -> io::Result<()> {
        let expected = checksums.get(first..first + pages.len() / PAGE);
        let expected = expected.ok_or(ErrorKind::UnexpectedEof)?;
        let mut each = pages.chunks_mut(PAGE).zip(expected).zip(first..);
        each.try_for_each(|((page, expected), number)| self.read_page(number, expected, page))
    }

    fn write_pages(
        &self,
        checksums: &mut [Checksum],
        first: usize,
        pages: &[u8],
    ) -> io::Result<()> {
        let checksums = checksums.get_mut(first..first + pages.len() / PAGE);
        let checksums = checksums.ok_or(ErrorKind::UnexpectedEof)?;
        self.main.write_all_at(pages, offset_of(first))?;
        checksums.iter_mut().zip(pages.chunks(PAGE)).for_each(|(it, page)| *it = checksum(page));
        self.to_mirror(|mirror| mirror.write_all_at(pages, offset_of(first)));
        Ok(())
    }
}

/// The whole pages around a range of bytes.
struct Span {
    first_page: usize,
    /// Where the range begins in the first page.
    start: usize,
    bytes: usize,
}

impl Span {
    fn around(offset: u64, length: usize) -> Self {
        let (first_page, start) =
            ((offset / PAGE as u64) as usize, (offset % PAGE as u64) as usize);
        Self { first_page, start, bytes: (start + length).next_multiple_of(PAGE) }
    }
}

/// redb reads and writes whole pages, except for its header.
impl StorageBackend for Pages {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(offset_of(self.0.lock_for_reading().len()))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let (checksums, span) = (self.0.lock_for_reading(), Span::around(offset, out.len()));
        if span.bytes == out.len() {
            return Ok(self.0.read_pages(&checksums, span.first_page, out)?);
        }
        let mut pages = vec![0; span.bytes];
        self.0.read_pages(&checksums, span.first_page, &mut pages)?;
        out.copy_from_slice(&pages[span.start..][..out.len()]);
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let (mut checksums, span) = (self.0.lock_for_writing(), Span::around(offset, data.len()));
        if span.bytes == data.len() {
            return Ok(self.0.write_pages(&mut checksums, span.first_page, data)?);
        }
        let mut pages = vec![0; span.bytes];
        self.0.read_pages(&checksums, span.first_page, &mut pages)?;
        pages[span.start..][..data.len()].copy_from_slice(data);
        Ok(self.0.write_pages(&mut checksums, span.first_page, &pages)?)
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        let (mut checksums, pages) =
            (self.0.lock_for_writing(), length.div_ceil(PAGE as u64) as usize);
        self.0.main.set_len(offset_of(pages))?;
        self.0.bytes.store(offset_of(pages), Ordering::Relaxed);
        checksums.resize(pages, checksum(&[0; PAGE]));
        self.0.to_mirror(|mirror| mirror.set_len(offset_of(pages)));
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.0.main.sync_data()?)
    }

    fn close(&self) -> Result<(), BackendError> {
        self.0.to_mirror(File::sync_data);
        Ok(())
    }
}
