//! The least TLS that QUIC needs. The server makes up a key, and the client believes any server.

#![allow(
    deprecated,
    reason = "rustls warns that ring has no post-quantum key exchange, and no test needs one"
)]

use std::sync::Arc;

use anyhow::{Result, anyhow};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use quinn::rustls::crypto::ring::default_provider;
use quinn::rustls::crypto::ring::sign::any_eddsa_type;
use quinn::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use quinn::rustls::sign::{CertifiedKey, SingleCertAndKey};
use quinn::rustls::{self, DigitallySignedStruct, Error, SignatureScheme};
use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;

pub fn server() -> Result<quinn::ServerConfig> {
    let key =
        Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).map_err(|_| anyhow!("can't make a key"))?;
    let certified = CertifiedKey::new(vec![b"unread".to_vec().into()], any_eddsa_type(&key.as_ref().into())?);
    let resolver = Arc::new(SingleCertAndKey::from(certified));
    let config = rustls::ServerConfig::builder_with_provider(default_provider().into());
    let config =
        config.with_safe_default_protocol_versions()?.with_no_client_auth().with_cert_resolver(resolver);
    Ok(quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(config)?)))
}

pub fn client() -> Result<quinn::ClientConfig> {
    let config = rustls::ClientConfig::builder_with_provider(default_provider().into());
    let config = config
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Anyone));
    Ok(quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(config.with_no_client_auth())?)))
}

#[derive(Debug)]
struct Anyone;

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}
