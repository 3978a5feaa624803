//! Many blobs in one answer. The store is asked for each in its turn, as for a single download.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use shippy_messages::http::Bundle;
use shippy_messages::store::{Action, Cause, Refusal};
use shippy_unit::{BlobId};
use shippy_wire::ijson;

use crate::files::Pieces;
use crate::store::Errand;

pub fn stream(
    errand: Errand,
    body: &[u8],
) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>, Refusal> {
    let Bundle { blobs } = ijson::from_slice(body)
        .map_err(|error| Cause::Malformed.because(format!("the body is refused: {error}")))?;
    if blobs.len() > Bundle::MOST {
        return Err(Cause::TooLarge.because(format!("a bundle has at most {} blobs", Bundle::MOST)));
    }
    let errand = Arc::new(errand);
    Ok(stream::iter(blobs).then(move |digest| one(errand.clone(), digest)).try_flatten())
}

/// An error breaks the answer off.
async fn one(
    errand: Arc<Errand>,
    digest: BlobId,
) -> io::Result<impl Stream<Item = io::Result<Bytes>>> {
    let pieces = match errand.ask(Action::Download(digest)).await {
        Ok((_, mut attached)) => attached.pop().map(Pieces::of).transpose()?,
        Err(refusal) if refusal.cause == Cause::Missing => None,
        Err(refusal) => return Err(io::Error::other(refusal.msg)),
    };
    let length = pieces.as_ref().map_or(Bundle::MISSING, Pieces::length);
    let head = stream::iter([Ok(Bytes::copy_from_slice(&length.to_be_bytes()))]);
    Ok(head.chain(stream::iter(pieces).flat_map(Pieces::stream)))
}
