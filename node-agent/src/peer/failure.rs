//! Failures to authenticate a peer or to agree on a protocol, and their count.

use std::io;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use rustls::{AlertDescription, Error as Tls};
use strum::{IntoStaticStr, VariantArray};
use ulb_core::peer::codec::Malformed;

/// Why two agents can't talk, although they reach each other. The names are values of a metric's label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, IntoStaticStr, VariantArray)]
pub enum HandshakeFailure {
    #[error(
        "the two have different hand-off keys; see that both reach the API server, or give both the same --key-file"
    )]
    #[strum(serialize = "wrong_key")]
    WrongKey,
    #[error("the two have no version of the protocol in common; finish the upgrade")]
    #[strum(serialize = "wrong_version")]
    WrongVersion,
    #[error("the connection is not from the node that it should be")]
    #[strum(serialize = "not_a_node")]
    NotANode,
    #[error("what it sends is not ulb's protocol; see what else uses the hand-off port's number")]
    #[strum(serialize = "malformed")]
    Malformed,
}

impl HandshakeFailure {
    /// `None` if the connection merely broke.
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        let tls = error.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
        match tls {
            Some(Tls::InvalidCertificate(_) | Tls::AlertReceived(AlertDescription::AccessDenied)) => {
                Some(Self::WrongKey)
            }
            Some(
                Tls::NoApplicationProtocol | Tls::AlertReceived(AlertDescription::NoApplicationProtocol),
            ) => Some(Self::WrongVersion),
            Some(_) => Some(Self::Malformed),
            None if error.is::<Malformed>() => Some(Self::Malformed),
            None => error.downcast_ref().copied(),
        }
    }
}

/// Clones share their series.
#[derive(Clone)]
pub struct PeerMetrics {
    failures: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Default for PeerMetrics {
    fn default() -> Self {
        let metrics = Self { failures: Family::default() };
        HandshakeFailure::VARIANTS.iter().for_each(|failure| metrics.add(*failure, 0));
        metrics
    }
}

impl PeerMetrics {
    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "peer_refusals",
            "Connections between agents that were refused",
            self.failures.clone(),
        );
    }

    /// Ignores an error that is no [`HandshakeFailure`].
    pub(super) fn count(&self, error: &anyhow::Error) {
        HandshakeFailure::of(error).into_iter().for_each(|failure| self.add(failure, 1));
    }

    fn add(&self, failure: HandshakeFailure, count: u64) {
        self.failures.get_or_create(&[("reason", failure.into())]).inc_by(count);
    }
}
