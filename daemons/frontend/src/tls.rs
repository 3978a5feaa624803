//! The certificate, and replacing it while connections go on.

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use shippy_daemon::config::Tls;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_rustls::TlsAcceptor;

/// How often the certificate's files are checked for a change. SIGHUP has them checked at once.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Certificate {
    files: Tls,
    current: RwLock<Arc<CertifiedKey>>,
}

#[allow(deprecated, reason = "it has no post-quantum key exchange, as SECURITY.md says")]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn read(Tls { certificate, key }: &Tls) -> anyhow::Result<Arc<CertifiedKey>> {
    let chain =
        CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.with_context(|| format!("cannot read {}", certificate.display()))?;
    ensure!(!chain.is_empty(), "{} holds no certificate in PEM", certificate.display());
    let secret = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read a private key in PEM from {}", key.display()))?;
    let pair = CertifiedKey::from_der(chain, secret, &provider()).with_context(|| {
        format!("{} is not the key of {}", key.display(), certificate.display())
    })?;
    Ok(Arc::new(pair))
}

impl Certificate {
    pub fn load(files: Tls) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self { current: RwLock::new(read(&files)?), files }))
    }

    /// Starts watching the files, so it needs a running tokio runtime.
    pub fn serve(self: Arc<Self>) -> anyhow::Result<TlsAcceptor> {
        tokio::spawn(self.clone().watch_files(signal(SignalKind::hangup())?));
        let mut config = ServerConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(self);
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Arc::new(config).into())
    }

    /// Reloads the certificate and key when they change. A pair that does not load, as when only one
    /// file has been replaced so far, leaves the old pair in use.
    async fn watch_files(self: Arc<Self>, mut hang_up: Signal) {
        let mut seen = None;
        loop {
            let _ = tokio::time::timeout(POLL_INTERVAL, hang_up.recv()).await;
            let versions = [&self.files.certificate, &self.files.key].map(|path| {
                path.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
            });
            if seen.replace(versions) == Some(versions) {
                continue;
            }
            let mut current = self.current.write().unwrap_or_else(PoisonError::into_inner);
            match read(&self.files) {
                Ok(new) if new.cert == current.cert => {}
                Ok(new) => {
                    *current = new;
                    log::info!("took up a new certificate");
                }
                Err(error) => log::warn!("keeping the old certificate: {error:#}"),
            }
        }
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.read().unwrap_or_else(PoisonError::into_inner).clone())
    }
}
