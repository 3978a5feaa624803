//! Where two library archives differ, found a member at a time.
//!
//! One of them is a stranger's. `object`'s own reader wants the whole file or its whole table of
//! names in memory, so only its header type is used here.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::FileExt;

use object::archive::{Header, MAGIC, TERMINATOR};

const MAX_MEMBERS_NAMED: usize = 3;
const MAX_NAME_BYTES: usize = 100;
const BUFFER_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Differences {
    members: u64,
    differing: u64,
    first: Vec<String>,
}

impl fmt::Display for Differences {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "{} of {} members", self.differing, self.members)?;
        if self.first.is_empty() { Ok(()) } else { write!(to, ": {}", self.first.join(" ")) }
    }
}

/// Compares members in their order. Fails unless both files are archives.
pub fn differences(claimed: &File, public: &File) -> io::Result<Differences> {
    let (mut claimed, mut public) = (Archive::open(claimed)?, Archive::open(public)?);
    let mut found = Differences::default();
    loop {
        let (ours, theirs) = (public.next()?, claimed.next()?);
        let (archive, header) = match (&ours, &theirs) {
            (Some(header), _) => (&public, header),
            (None, Some(header)) => (&claimed, header),
            (None, None) => return Ok(found),
        };
        let name = (found.first.len() < MAX_MEMBERS_NAMED).then(|| archive.name(header));
        let same_head = ours.zip(theirs).is_some_and(|(a, b)| (a.name, a.size) == (b.name, b.size));
        found.members += 1;
        if !(same_head && public.has_same_content(&mut claimed)?) {
            found.differing += 1;
            found.first.extend(name);
        }
    }
}

struct Archive<'a> {
    reader: BufReader<&'a File>,
    /// Where the current member's content ends, and how much of it is unread.
    end: u64,
    unread: u64,
    /// Where the table of long names begins.
    names: u64,
}

fn number(field: &[u8]) -> Option<u64> {
    str::from_utf8(field).ok()?.trim_end().parse().ok()
}

impl<'a> Archive<'a> {
    fn open(file: &'a File) -> io::Result<Self> {
        let (mut reader, mut magic) = (BufReader::with_capacity(BUFFER_BYTES, file), [0; 8]);
        reader.read_exact(&mut magic)?;
        match magic == MAGIC {
            true => Ok(Self { reader, end: magic.len() as u64, unread: 0, names: 0 }),
            false => Err(ErrorKind::InvalidData.into()),
        }
    }

    /// Goes on to the next member that is not one of the archive's own tables.
    fn next(&mut self) -> io::Result<Option<Header>> {
        loop {
            let padding = self.end % 2;
            self.reader.seek_relative((self.unread + padding).cast_signed())?;
            (self.end, self.unread) = (self.end + padding, 0);
            if self.reader.fill_buf()?.is_empty() {
                return Ok(None);
            }
            let mut bytes = [0; size_of::<Header>()];
            self.reader.read_exact(&mut bytes)?;
            let header = object::pod::from_bytes::<Header>(&bytes).ok().map(|(header, _)| *header);
            let header = header.filter(|header| header.terminator == TERMINATOR);
            let sized = header.and_then(|header| Some((header, number(&header.size)?)));
            let (header, size) = sized.ok_or(ErrorKind::InvalidData)?;
            let start = self.end + bytes.len() as u64;
            (self.end, self.unread) = (start + size, size);
            match header.name.trim_ascii_end() {
                b"//" => self.names = start,
                b"/" | b"/SYM64/" => {}
                _ => return Ok(Some(header)),
            }
        }
    }

    fn name(&self, header: &Header) -> String {
        let mut long = [0; MAX_NAME_BYTES];
        let name = match header.name.strip_prefix(b"/").and_then(number) {
            Some(at) => {
                let length = self.reader.get_ref().read_at(&mut long, self.names + at);
                &long[..length.unwrap_or(0)]
            }
            None => &header.name,
        };
        let name = name.split(|byte| b"/\n".contains(byte)).next().unwrap_or_default();
        String::from_utf8_lossy(name).trim_end().escape_debug().to_string()
    }

    /// Compares the two archives' current members, which must have the same size.
    fn has_same_content(&mut self, other: &mut Archive) -> io::Result<bool> {
        while self.unread > 0 {
            let (ours, theirs) = (self.reader.fill_buf()?, other.reader.fill_buf()?);
            let length = (ours.len().min(theirs.len()) as u64).min(self.unread) as usize;
            if length == 0 || ours[..length] != theirs[..length] {
                return Ok(false);
            }
            self.reader.consume(length);
            other.reader.consume(length);
            self.unread -= length as u64;
            other.unread -= length as u64;
        }
        Ok(true)
    }
}
