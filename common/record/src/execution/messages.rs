//! Forwards a run's output line by line, and captures it for the result.

use shippy_inputs::{Layout, Uncacheable};
use shippy_observe::Stream;
use shippy_unit::{Rooted, UnitResult};

use crate::Remap;

/// Receives each line as the user should see it.
pub type Echo<'a> = &'a mut dyn FnMut(Stream, &[u8]);

#[derive(Default)]
struct Capture {
    /// Complete lines. Capture stops once they exceed the size limit.
    text: Vec<u8>,
    partial: Vec<u8>,
}

pub struct Messages<'a, 'e> {
    /// Present for a compiler, whose messages have remapped paths.
    remap: Option<&'a Remap<'a>>,
    echo: Echo<'e>,
    stdout: Capture,
    stderr: Capture,
}

impl<'a, 'e> Messages<'a, 'e> {
    pub fn new(remap: Option<&'a Remap<'a>>, echo: Echo<'e>) -> Self {
        Self { remap, echo, stdout: Capture::default(), stderr: Capture::default() }
    }

    /// Empty `bytes` end the stream.
    pub fn take(&mut self, stream: Stream, bytes: &[u8]) {
        let capture = if stream == Stream::Stdout { &mut self.stdout } else { &mut self.stderr };
        capture.partial.extend(bytes);
        let complete = match memchr::memrchr(b'\n', bytes) {
            Some(last) => capture.partial.len() - bytes.len() + last + 1,
            None if bytes.is_empty() || capture.partial.len() > UnitResult::MAX_TEXT_BYTES => {
                capture.partial.len()
            }
            None => return,
        };
        let mut lines: Vec<u8> = capture.partial.drain(..complete).collect();
        if let (Some(remap), Ok(text)) = (self.remap, str::from_utf8(&lines)) {
            let mut text = text.to_owned();
            remap.undo(&mut text);
            lines = text.into();
        }
        (self.echo)(stream, &lines);
        if capture.text.len() <= UnitResult::MAX_TEXT_BYTES {
            capture.text.extend(lines);
        }
    }

    pub fn text(&self, stream: Stream) -> &[u8] {
        if stream == Stream::Stdout { &self.stdout.text } else { &self.stderr.text }
    }

    pub fn rooted(&self, stream: Stream, layout: &Layout) -> Result<Rooted, Uncacheable> {
        if self.text(stream).len() > UnitResult::MAX_TEXT_BYTES {
            return Err(Uncacheable(format!(
                "it printed more than {} bytes",
                UnitResult::MAX_TEXT_BYTES
            )));
        }
        let text = str::from_utf8(self.text(stream))
            .map_err(|_| "it printed something that is not UTF-8")?;
        Ok(layout.rooted(text).ok_or("it printed one of shippy's marks for a path")?)
    }
}
