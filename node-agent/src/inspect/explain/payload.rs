//! The payload or the connection id that a request gives, and the server id in it.

use anyhow::{Result, ensure};
use ulb_layout::connection_id::{IdFormat, IdProtocol, PEEK};
use ulb_verbs::Explain;

/// The first byte of DTLS 1.3's unified header with a connection id, and of QUIC's short header. The
/// id follows it in both.
const DTLS_HEADER: u8 = 0x30;
const QUIC_HEADER: u8 = 0x40;
/// Of a WireGuard message with data.
const WIREGUARD_HEADER: &[u8] = &[4, 0, 0, 0];

pub const NOT_GIVEN: &str = "This is for a packet with no connection id: see --connection-id.";
pub const NOT_FOUND: &str = "The payload has no connection id of the balancer's format.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerId {
    /// The request gave no bytes, or the balancer reads no connection id.
    NotGiven,
    NotFound,
    Found(u64),
}

impl ServerId {
    pub fn id(self) -> Option<u64> {
        if let Self::Found(id) = self { Some(id) } else { None }
    }
}

pub fn server_id(verb: &Explain, format: Option<IdFormat>) -> Result<ServerId> {
    let Some(format) = format else {
        ensure!(verb.connection_id.is_none(), "the balancer has no connectionId: leave out --connection-id");
        return Ok(ServerId::NotGiven);
    };
    let Some((start, length)) = start(verb, format)? else { return Ok(ServerId::NotGiven) };
    Ok(format.server_id(&start, length).map_or(ServerId::NotFound, ServerId::Found))
}

/// The start of the payload, and its length. `None` if the request gives no bytes.
pub fn start(verb: &Explain, format: IdFormat) -> Result<Option<([u8; PEEK], u32)>> {
    let payload = match (&verb.payload, &verb.connection_id) {
        (Some(payload), _) => payload.0.clone(),
        (None, Some(id)) => {
            let (given, length) = (id.0.len(), usize::from(format.length));
            ensure!(
                given >= length,
                "the balancer's connection ids have {length} bytes, and this one {given}"
            );
            let header = match format.protocol {
                IdProtocol::DTLS | IdProtocol::STOCK_DTLS => &[DTLS_HEADER],
                IdProtocol::WIREGUARD => WIREGUARD_HEADER,
                _ => &[QUIC_HEADER],
            };
            [header, &id.0].concat()
        }
        (None, None) => return Ok(None),
    };
    let start: [u8; PEEK] = std::array::from_fn(|index| payload.get(index).copied().unwrap_or(0));
    Ok(Some((start, payload.len() as u32)))
}
