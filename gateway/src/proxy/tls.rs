//! Loads certificates into rustls configurations.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::verify_server_name,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier},
    sign::{CertifiedKey, SingleCertAndKey},
};

use crate::config::{ClientAuth, ClientTls, File, Identity, ServerTls};

pub fn server_config(tls: &ServerTls, alpn: &[&[u8]]) -> Result<Arc<ServerConfig>> {
    let verifier = match &tls.client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(file) => {
            let verifier =
                WebPkiClientVerifier::builder_with_provider(authorities(file)?.into(), provider());
            match tls.client_auth {
                ClientAuth::Required => verifier.build()?,
                ClientAuth::Optional => verifier.allow_unauthenticated().build()?,
            }
        }
    };
    let keys = tls
        .certificates
        .iter()
        .map(|identity| load(identity).map(Arc::new))
        .collect::<Result<_>>()?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(ByName(keys)));
    // Tickets need no cache, which the workers would have to share.
    config.ticketer = aws_lc_rs::Ticketer::new()?;
    config.alpn_protocols = alpn.iter().map(|protocol| protocol.to_vec()).collect();
    Ok(Arc::new(config))
}

pub fn client_config(tls: &ClientTls) -> Result<Arc<ClientConfig>> {
    let roots = match &tls.ca {
        Some(file) => authorities(file)?,
        None => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            ensure!(
                !roots.is_empty(),
                "this system has no certificate authorities; set tls.ca"
            );
            roots
        }
    };
    if let Some(name) = &tls.server_name {
        ServerName::try_from(&**name).with_context(|| format!("server_name {name:?}"))?;
    }
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    Ok(Arc::new(match &tls.identity {
        Some(identity) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(load(identity)?)))
        }
        None => builder.with_no_client_auth(),
    }))
}

/// Offers the first certificate that is valid for the name asked for, or else the first of all.
#[derive(Debug)]
struct ByName(Vec<Arc<CertifiedKey>>);

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = hello
            .server_name()
            .filter(|_| self.0.len() > 1)
            .and_then(|name| ServerName::try_from(name).ok());
        let covers = |key: &CertifiedKey, name: &ServerName<'_>| {
            verify_server_name(&ParsedCertificate::try_from(key.end_entity_cert()?)?, name)
        };
        let named = name.and_then(|name| self.0.iter().find(|key| covers(key, &name).is_ok()));
        named.or(self.0.first()).cloned()
    }
}

fn provider() -> Arc<CryptoProvider> {
    aws_lc_rs::default_provider().into()
}

fn load(identity: &Identity) -> Result<CertifiedKey> {
    let (chain, key) = (identity.certificate.display(), identity.key.display());
    let private = PrivateKeyDer::from_pem_file(&*identity.key)
        .with_context(|| format!("cannot read a private key from {key}"))?;
    CertifiedKey::from_der(certificates(&identity.certificate)?, private, &provider())
        .with_context(|| format!("cannot use the key {key} with the certificate {chain}"))
}

fn authorities(file: &File) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(file)? {
        roots
            .add(certificate)
            .with_context(|| format!("cannot trust a certificate in {}", file.display()))?;
    }
    Ok(roots)
}

fn certificates(file: &File) -> Result<Vec<CertificateDer<'static>>> {
    let read =
        CertificateDer::pem_file_iter(&**file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates =
        read.with_context(|| format!("cannot read certificates from {}", file.display()))?;
    ensure!(
        !certificates.is_empty(),
        "{} holds no PEM certificate",
        file.display()
    );
    Ok(certificates)
}
