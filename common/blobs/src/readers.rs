//! Readers of a part of a file, and of one stream within another.

use std::borrow::Borrow;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Reads a range of a file, and leaves the file's offset alone.
pub(crate) struct Section<F> {
    file: F,
    range: Range<u64>,
}

impl<F: Borrow<File>> Section<F> {
    pub fn new(file: F, range: Range<u64>) -> Self {
        Self { file, range }
    }
}

impl<F: Borrow<File>> Read for Section<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let room = (buffer.len() as u64).min(self.range.end.saturating_sub(self.range.start));
        let length = self.file.borrow().read_at(&mut buffer[..room as usize], self.range.start)?;
        self.range.start += length as u64;
        Ok(length)
    }
}

/// Reads `outer`, with all of `inner` inserted at an offset.
pub struct Spliced<O, I> {
    outer: O,
    /// How much of `outer` is still to come before `inner`.
    before: u64,
    inner: Option<I>,
}

impl<O, I> Spliced<O, I> {
    pub fn new(outer: O, at: u64, inner: I) -> Self {
        Self { outer, before: at, inner: Some(inner) }
    }
}

impl<O: Read, I: Read> Read for Spliced<O, I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.before > 0 {
            let length = self.outer.by_ref().take(self.before).read(buffer)?;
            self.before -= length as u64;
            return Ok(length);
        }
        if let Some(inner) = &mut self.inner {
            match inner.read(buffer)? {
                0 if !buffer.is_empty() => self.inner = None,
                length => return Ok(length),
            }
        }
        self.outer.read(buffer)
    }
}
