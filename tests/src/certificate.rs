//! A self-signed certificate for `localhost`, and the TLS settings that go with it.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use ebbgate::demo::Protocol;
use rcgen::{CertifiedKey, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{cipher_suite, default_provider, kx_group};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::directory::Directory;

pub struct Certificate {
    pair: CertifiedKey<KeyPair>,
    directory: Directory,
}

impl Certificate {
    pub fn generate() -> Self {
        let names = ["localhost".to_owned(), "127.0.0.1".to_owned()];
        let this = Self {
            pair: rcgen::generate_simple_self_signed(names).expect("generate a certificate"),
            directory: Directory::create(),
        };
        fs::write(this.cert_path(), this.pair.cert.pem()).expect("write the certificate");
        fs::write(this.key_path(), this.pair.signing_key.serialize_pem()).expect("write the key");
        this
    }

    pub fn cert_path(&self) -> PathBuf {
        self.directory.path("cert.pem")
    }

    pub fn key_path(&self) -> PathBuf {
        self.directory.path("key.pem")
    }

    /// Settings for a client that trusts only this certificate, and never resumes a session.
    pub fn client(&self, protocol: Protocol) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        let trusted = roots.add(self.pair.cert.der().clone());
        trusted.expect("trust the certificate");
        // One suite and one group that every proxy has, so that a benchmark compares like with like.
        let provider = CryptoProvider {
            cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
            kx_groups: vec![kx_group::X25519],
            ..default_provider()
        };
        let mut config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .expect("the provider supports TLS")
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = alpn(protocol);
        config.resumption = rustls::client::Resumption::disabled();
        Arc::new(config)
    }

    pub fn server(&self, protocol: Protocol) -> Arc<ServerConfig> {
        let key = PrivatePkcs8KeyDer::from(self.pair.signing_key.serialize_der());
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .expect("the provider supports TLS")
            .with_no_client_auth()
            .with_single_cert(vec![self.pair.cert.der().clone()], key.into())
            .expect("the key matches the certificate");
        config.alpn_protocols = alpn(protocol);
        Arc::new(config)
    }
}

fn alpn(protocol: Protocol) -> Vec<Vec<u8>> {
    match protocol {
        Protocol::Http1 => vec![b"http/1.1".into()],
        Protocol::Http2 | Protocol::Grpc => vec![b"h2".into()],
        Protocol::Tcp | Protocol::Dubbo => Vec::new(),
    }
}
