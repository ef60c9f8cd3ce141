//! A TURN client (RFC 8656) that sends nothing twice. coturn's own needs a peer that echoes, and hides its relay.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};

use super::message::Message;
use crate::{Client, DEADLINE, Host};

/// As in `deploy/examples/turn.yaml`.
pub const USER: &str = "demo";
pub const PASSWORD: &str = "change-this-password";
const REALM_NAME: &str = "example.org";

const ALLOCATE: u16 = 0x0003;
const CREATE_PERMISSION: u16 = 0x0008;
const SEND_INDICATION: u16 = 0x0016;
const SUCCESS: u16 = 0x0100;

const USERNAME: u16 = 0x0006;
const XOR_PEER_ADDRESS: u16 = 0x0012;
const DATA: u16 = 0x0013;
const REALM: u16 = 0x0014;
const NONCE: u16 = 0x0015;
const XOR_RELAYED_ADDRESS: u16 = 0x0016;
const REQUESTED_ADDRESS_FAMILY: u16 = 0x0017;
const REQUESTED_TRANSPORT: u16 = 0x0019;

pub struct Allocation {
    /// The address that the server advertised.
    pub relay: SocketAddr,
    client: Client,
    nonce: Vec<u8>,
    key: Vec<u8>,
}

impl Allocation {
    pub fn new(host: &Host, source: IpAddr, server: SocketAddr) -> Result<Self> {
        let client = Client::connect_from(host, (source, 0).into(), server)?;
        let family = [if server.is_ipv4() { 1 } else { 2 }, 0, 0, 0];
        let allocate = || {
            Message::new(ALLOCATE)
                .with(REQUESTED_TRANSPORT, &[17, 0, 0, 0])
                .with(REQUESTED_ADDRESS_FAMILY, &family)
        };
        client.socket().send(allocate().bytes())?;
        let nonce = next_message(&client)?.get(NONCE)?.to_vec();
        let digest = host.sh(&format!("printf %s {USER}:{REALM_NAME}:{PASSWORD} | md5sum"))?;
        let key = u128::from_str_radix(digest.get(..32).context("no digest")?, 16)?.to_be_bytes().to_vec();
        let unallocated = Self { relay: server, client, nonce, key };
        let relay = unallocated.request(allocate())?.address(XOR_RELAYED_ADDRESS)?;
        Ok(Self { relay, ..unallocated })
    }

    pub fn permit(&self, peer: SocketAddr) -> Result<()> {
        self.request(Message::new(CREATE_PERMISSION).with_address(XOR_PEER_ADDRESS, peer)).map(drop)
    }

    pub fn send_to(&self, data: &[u8], peer: SocketAddr) -> Result<()> {
        let indication = Message::new(SEND_INDICATION).with_address(XOR_PEER_ADDRESS, peer).with(DATA, data);
        Ok(self.client.socket().send(indication.bytes()).map(drop)?)
    }

    /// Fails unless the next datagram that is relayed is this one.
    pub fn expect(&self, data: &[u8], peer: SocketAddr) -> Result<()> {
        let indication =
            next_message(&self.client).with_context(|| format!("from {peer} to {}", self.relay))?;
        let got = (indication.get(DATA)?, indication.address(XOR_PEER_ADDRESS)?);
        ensure!(got == (data, peer), "{} got {got:?}, and not {data:?} from {peer}", self.relay);
        Ok(())
    }

    fn request(&self, message: Message) -> Result<Message> {
        let message = message.with(USERNAME, USER.as_bytes()).with(REALM, REALM_NAME.as_bytes());
        let request = message.with(NONCE, &self.nonce).signed(&self.key);
        self.client.socket().send(request.bytes())?;
        let answer = next_message(&self.client)?;
        let text = String::from_utf8_lossy(answer.bytes());
        ensure!(answer.kind() == request.kind() | SUCCESS, "the server refused: {text:?}");
        Ok(answer)
    }
}

fn next_message(client: &Client) -> Result<Message> {
    Message::parse(client.receive(DEADLINE)?.context("nothing came from the TURN server")?)
}

/// Sends until the server answers, as it does to any binding request.
pub fn wait_until_answering(host: &Host, server: SocketAddr) -> Result<()> {
    const BINDING: u16 = 0x0001;
    let client = Client::connect(host, server)?;
    crate::wait_for(&format!("{server} to answer"), || {
        client.socket().send(Message::new(BINDING).bytes())?;
        client.receive(std::time::Duration::from_millis(200))?.context("it is silent").map(drop)
    })
}
