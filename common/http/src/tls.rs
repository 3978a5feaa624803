//! Which certificates are trusted.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore};

#[allow(deprecated, reason = "it has no post-quantum key exchange, as SECURITY.md says")]
pub fn crypto_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Trusts the certificates in `ca_file` alone, or else the system's. It reads neither unless `is_used`.
pub fn configuration(is_used: bool, ca_file: Option<&Path>) -> Result<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(crypto_provider().into())
        .with_safe_default_protocol_versions()?;
    let builder = match is_used {
        true => builder.dangerous().with_custom_certificate_verifier(Verifier::new(ca_file)?),
        false => builder.with_root_certificates(RootCertStore::empty()),
    };
    let mut tls = builder.with_no_client_auth();
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(tls)
}

/// Whether a server's own certificate was refused for being marked as a CA's.
pub fn is_marked_as_ca(error: &Error) -> bool {
    let Error::InvalidCertificate(CertificateError::Other(other)) = error else { return false };
    matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
}

/// rustls's verifier, except that a server may present a trusted certificate itself even if it is marked
/// as a CA's. `openssl req -x509` marks every self-signed certificate so.
#[derive(Debug)]
struct Verifier {
    standard: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl Verifier {
    fn new(ca_file: Option<&Path>) -> Result<Arc<Self>> {
        let trusted: Vec<_> = match ca_file {
            Some(path) => CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect)
                .map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let source = ca_file.map_or("this system".into(), |path| path.display().to_string());
        ensure!(!roots.is_empty(), "{source} has no CA certificate in PEM");
        let standard =
            WebPkiServerVerifier::builder_with_provider(roots.into(), crypto_provider().into());
        Ok(Arc::new(Self { standard: standard.build()?, trusted }))
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.standard.verify_server_cert(presented, intermediates, name, ocsp, now) {
            // webpki checks the dates before the mark, and the name after it.
            Err(error) if is_marked_as_ca(&error) && self.trusted.contains(presented) => {
                verify_server_name(&presented.try_into()?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.standard.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
        self.standard.supported_verify_schemes()
    }
}
