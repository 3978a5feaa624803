//! Many blobs in one response. The store is asked for each in turn, as for a single download.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use shippy_api::http::Bundle;
use shippy_ipc::store::{Action, Cause, Refusal};
use shippy_unit::BlobId;
use shippy_wire::ijson;

use crate::files::FileChunks;
use crate::store::StoreClient;

pub fn stream(
    client: StoreClient,
    body: &[u8],
) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>, Refusal> {
    let Bundle { blobs } = ijson::from_slice(body)
        .map_err(|error| Cause::Malformed.because(format!("the body is refused: {error}")))?;
    if blobs.len() > Bundle::MAX_BLOBS {
        let why = format!("a bundle has at most {} blobs", Bundle::MAX_BLOBS);
        return Err(Cause::TooLarge.because(why));
    }
    let client = Arc::new(client);
    Ok(stream::iter(blobs).then(move |digest| entry(client.clone(), digest)).try_flatten())
}

/// One blob's length and content. An error aborts the response, whose status has been sent already.
async fn entry(
    client: Arc<StoreClient>,
    digest: BlobId,
) -> io::Result<impl Stream<Item = io::Result<Bytes>>> {
    let chunks = match client.ask(Action::Download(digest)).await {
        Ok((_, mut attached)) => attached.pop().map(FileChunks::of).transpose()?,
        Err(refusal) if refusal.cause == Cause::Missing => None,
        Err(refusal) => return Err(io::Error::other(refusal.msg)),
    };
    let length = chunks.as_ref().map_or(Bundle::MISSING, FileChunks::length);
    let head = stream::iter([Ok(Bytes::copy_from_slice(&length.to_be_bytes()))]);
    Ok(head.chain(stream::iter(chunks).flat_map(FileChunks::stream)))
}
