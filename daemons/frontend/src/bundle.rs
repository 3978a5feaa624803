//! Many blobs in one response. The store is asked for each in turn, as for a single download.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use shippy_api::http::Bundle;
use shippy_ipc::store::{Action, Cause, Refusal};
use shippy_unit::BlobId;
use shippy_wire::ijson;

use crate::store::StoreClient;

pub fn stream(
    client: StoreClient,
    body: &[u8],
) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>, Refusal> {
    let bundle: Bundle = ijson::from_slice(body)
        .map_err(|error| Cause::Malformed.because(format!("the body is refused: {error}")))?;
    if bundle.blobs.len() > Bundle::MAX_BLOBS {
        let why = format!("a bundle has at most {} blobs", Bundle::MAX_BLOBS);
        return Err(Cause::TooLarge.because(why));
    }
    let (blobs, shared) = (bundle.blobs.clone(), Arc::new((client, bundle)));
    Ok(stream::iter(blobs).then(move |digest| entry(shared.clone(), digest)).try_flatten())
}

/// One blob's length and bytes. An error aborts the response, whose status has been sent already.
async fn entry(
    shared: Arc<(StoreClient, Bundle)>,
    digest: BlobId,
) -> io::Result<impl Stream<Item = io::Result<Bytes>>> {
    let (client, Bundle { packed, held, bases, .. }) = &*shared;
    let download = match client.open(Action::Download(digest), digest).await {
        Ok((blob, share)) if *packed => {
            // The store is asked for the base too, so the caller must have a right to it.
            let delta = async {
                let base = *bases.get(&digest)?;
                blob.delta(client.open(Action::Download(base), base).await.ok()?.0, share).await
            };
            delta.await.or_else(|| Some(blob.into_stored(|part| held.contains(part))))
        }
        Ok((blob, share)) => Some(blob.raw(share)),
        Err(refusal) if refusal.cause == Cause::Missing => None,
        Err(refusal) => return Err(io::Error::other(refusal.msg)),
    };
    let length = download.as_ref().map_or(Bundle::MISSING, |it| it.length);
    let head = stream::iter([Ok(Bytes::copy_from_slice(&length.to_be_bytes()))]);
    Ok(head.chain(stream::iter(download).flat_map(|it| it.chunks)))
}
