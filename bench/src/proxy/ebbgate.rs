//! ebbgate, with its defaults except that a resumed backend needs no warm-up.

use std::net::SocketAddr;

use super::Site;

pub(super) fn config(site: &Site<'_>, listen: SocketAddr) -> String {
    let routes = site.prefixes();
    let routes = routes.map(|prefix| format!("{{ path = '{prefix}', pool = 'back' }},"));
    let mut settings = format!(
        "workers = {}
         drain.quiet = '500ms'
         listener.front.routes = [{}]\n",
        site.workers,
        routes.collect::<String>()
    );
    if let Some(tls) = site.tls {
        settings += &format!(
            "listener.front.tls.certificates = [{{ certificate = {:?}, key = {:?} }}]",
            tls.cert_path(),
            tls.key_path()
        );
    }
    ebbgate_tests::config(site.protocol, listen, &site.backends, &settings)
}
