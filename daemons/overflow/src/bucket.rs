//! The objects, each named by its blob's digest.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use serde::Deserialize;
use shippy_daemon::config::{Config, Overflow};
use shippy_http::Address;
use shippy_ipc::overflow::Reply;
use shippy_unit::BlobId;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;

/// How long the storage may be silent, and how long it may take over one part of a blob.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// An object that is known to be there. See [`Bucket::check_readable`].
const MARKER: &str = "shippy-marker";
const CHUNK_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Credentials {
    access_key_id: String,
    secret_access_key: String,
}

pub struct Bucket {
    objects: Arc<dyn ObjectStore>,
    prefix: String,
    pub port: u16,
}

impl Bucket {
    pub fn open(settings: &Overflow) -> Result<Self> {
        let address: Address =
            settings.endpoint.parse().map_err(|form| anyhow!("overflow.endpoint {form}"))?;
        ensure!(
            address.is_private() || settings.allow_plain_http,
            "blobs would go unencrypted to {}; use https, or set overflow.allow_plain_http",
            address.url
        );
        // The TOML parser's own error would quote the secret.
        let file = &settings.credentials_file;
        let credentials: Credentials = toml::from_str(&Config::read(file)?).map_err(|_| {
            anyhow!(
                r#"{} must hold access_key_id = "…" and secret_access_key = "…", and nothing else"#,
                file.display()
            )
        })?;
        let _ = shippy_http::crypto_provider().install_default();
        let options = ClientOptions::new()
            .with_allow_http(true)
            .with_no_system_certificates(!address.is_encrypted)
            .with_timeout_disabled()
            .with_read_timeout(READ_TIMEOUT);
        let builder = AmazonS3Builder::new()
            .with_endpoint(address.url)
            .with_bucket_name(&settings.bucket)
            .with_region(settings.region.as_deref().unwrap_or("us-east-1"))
            .with_access_key_id(credentials.access_key_id)
            .with_secret_access_key(credentials.secret_access_key)
            // Some stores lack the bulk call.
            .with_config(AmazonS3ConfigKey::DisableBulkDelete, "true")
            .with_client_options(options)
            .with_retry(RetryConfig { max_retries: 2, ..RetryConfig::default() });
        Ok(Self {
            objects: Arc::new(builder.build()?),
            prefix: settings.prefix.clone(),
            port: address.port,
        })
    }

    fn name(&self, blob: BlobId) -> Path {
        Path::from(format!("{}{blob}", self.prefix))
    }

    pub async fn put(&self, blob: BlobId, file: OwnedFd) -> Result<Reply> {
        let mut file =
            BufReader::with_capacity(CHUNK_BYTES, tokio::fs::File::from_std(file.into()));
        let mut object =
            BufWriter::new(self.objects.clone(), self.name(blob)).with_max_concurrency(2);
        tokio::io::copy_buf(&mut file, &mut object).await?;
        object.shutdown().await?;
        Ok(Reply::Done {})
    }

    pub async fn get(&self, blob: BlobId, pipe: OwnedFd) -> Result<Reply> {
        let mut pipe = pipe::Sender::from_owned_fd(pipe)?;
        let mut chunks = match self.objects.get(&self.name(blob)).await {
            Err(
                object_store::Error::NotFound { .. } | object_store::Error::PermissionDenied { .. },
            ) => {
                return self.check_readable().await.map(|()| Reply::Missing {});
            }
            found => found?.into_stream(),
        };
        while let Some(chunk) = chunks.try_next().await? {
            pipe.write_all(&chunk).await?;
        }
        Ok(Reply::Done {})
    }

    /// S3 answers 404 for a missing bucket too, and 403 for a missing object unless the caller may list the
    /// bucket. So either answer means "missing" only if another object can be read.
    async fn check_readable(&self) -> Result<()> {
        let marker = Path::from(format!("{}{MARKER}", self.prefix));
        if self.objects.get(&marker).await.is_err() {
            self.objects
                .put(&marker, "".into())
                .await
                .context("the bucket is missing, or is not open to the box")?;
            self.objects.get(&marker).await.context("the box may not read from the bucket")?;
        }
        Ok(())
    }

    pub async fn delete(&self, blob: BlobId) -> Result<Reply> {
        match self.objects.delete(&self.name(blob)).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(Reply::Done {}),
            Err(error) => Err(error.into()),
        }
    }
}
