//! A file's `BgpPeer`s, the `Secret`s with their passwords, and the references between its documents.

use std::collections::BTreeMap;

use data_encoding::BASE64;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde::de::IgnoredAny;
use ulb_core::announce::bfd::{MULTIHOP_PORT, SINGLE_HOP_PORT};
use ulb_core::desired::{Balancer, BgpPeer, Password, Routing};
use ulb_crds::{BgpPeerSpec, SecretRef, limits};

use super::accepted::FieldProblem;
use super::mistake::Mistake;
use crate::source::routing;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Secret {
    #[serde(rename = "apiVersion")]
    _api_version: IgnoredAny,
    #[serde(rename = "kind")]
    _kind: IgnoredAny,
    #[serde(default, rename = "type")]
    _type: IgnoredAny,
    #[serde(default, rename = "immutable")]
    _immutable: IgnoredAny,
    pub metadata: ObjectMeta,
    data: Option<BTreeMap<String, String>>,
    string_data: Option<BTreeMap<String, String>>,
}

impl Secret {
    fn password(self) -> Result<Password, FieldProblem> {
        let value = |map: Option<BTreeMap<_, String>>| map?.remove(SecretRef::KEY);
        let (field, bytes) = match (value(self.string_data), value(self.data)) {
            (Some(text), _) => ("stringData.password", text.into_bytes()),
            (None, Some(encoded)) => {
                let problem =
                    |_| ("data.password".into(), "is not Base64: put plain text under stringData".into());
                ("data.password", BASE64.decode(encoded.trim().as_bytes()).map_err(problem)?)
            }
            (None, None) => {
                return Err((String::new(), "the Secret has no stringData.password: add it".into()));
            }
        };
        SecretRef::password(&bytes).map(|it| Password(it.to_vec())).map_err(|problem| (field.into(), problem))
    }
}

/// Documents may come in any order, so references are checked at the end.
#[derive(Default)]
pub struct Peers {
    /// Each with the line of its `passwordSecret`.
    specs: BTreeMap<String, (BgpPeerSpec, u64)>,
    passwords: BTreeMap<String, Password>,
    /// The peer that a balancer names, or `None` for any, and the first line that does.
    wanted: BTreeMap<Option<String>, u64>,
    /// A port of BFD's that a balancer may have on the host's own address, and the line of its `ports`.
    bfd_port: Option<(u16, u64)>,
}

impl Peers {
    pub fn add_peer(&mut self, name: &str, spec: BgpPeerSpec, secret_line: u64) -> Result<(), FieldProblem> {
        let address = spec.config().address;
        let rival = self.specs.iter().find(|(_, (other, _))| other.config().address == address);
        let (field, problem) = if self.specs.contains_key(name) {
            ("metadata.name", format!("BgpPeer {name} is defined twice: rename or remove one"))
        } else if let Some((rival, _)) = rival {
            ("spec", format!("BgpPeer {rival} is the same router, which takes one session: remove one"))
        } else if self.specs.len() == limits::BGP_PEERS {
            ("", format!("a host may have at most {} BgpPeers: remove some", limits::BGP_PEERS))
        } else {
            self.specs.insert(name.to_owned(), (spec, secret_line));
            return Ok(());
        };
        Err((field.to_owned(), problem))
    }

    pub fn add_secret(&mut self, name: &str, secret: Secret) -> Result<(), FieldProblem> {
        match self.passwords.insert(name.to_owned(), secret.password()?) {
            None => Ok(()),
            Some(_) => {
                Err(("metadata.name".into(), format!("Secret {name} is defined twice: rename or remove one")))
            }
        }
    }

    /// `line` is that of the balancer's `announce`.
    pub fn note_balancer(&mut self, balancer: &Balancer, line: u64) {
        let names = match &balancer.routing {
            Some(Routing::Bgp { peers: Some(names), .. }) => names.iter().cloned().map(Some).collect(),
            Some(Routing::Bgp { peers: None, .. }) => vec![None],
            _ => Vec::new(),
        };
        names.into_iter().for_each(|name| _ = self.wanted.entry(name).or_insert(line));
    }

    /// A file does not say which addresses are the host's own, but a routed one is not.
    pub fn note_ports(&mut self, balancer: &Balancer, line: u64) {
        let has =
            |port: &u16| balancer.routing.is_none() && balancer.ports.iter().any(|it| it.contains(*port));
        let port = [SINGLE_HOP_PORT, MULTIHOP_PORT].into_iter().find(has);
        self.bfd_port = self.bfd_port.or(port.map(|port| (port, line)));
    }

    fn check_bfd_ports(&self) -> Result<(), Mistake> {
        let with_bfd = self.specs.iter().find(|(_, (spec, _))| spec.bfd.is_some());
        let Some(((peer, _), (port, line))) = with_bfd.zip(self.bfd_port) else { return Ok(()) };
        let problem = format!(
            "spec.ports: BFD to the BgpPeer {peer} needs UDP port {port} of this host: leave that port out, or \
             give the balancer an address of its own with announce mode Bgp or Route"
        );
        Err(Mistake::new(line, problem))
    }

    pub fn resolve(self) -> Result<BTreeMap<String, BgpPeer>, Mistake> {
        self.check_bfd_ports()?;
        for (name, line) in self.wanted {
            let problem = match name {
                None if self.specs.is_empty() => {
                    "spec.announce.mode: Bgp needs a BgpPeer in this file: add one".into()
                }
                Some(name) if !self.specs.contains_key(&name) => {
                    format!(
                        "spec.announce.bgp.peers: the file has no BgpPeer {name:?}: add it, or correct the name"
                    )
                }
                _ => continue,
            };
            return Err(Mistake::new(line, problem));
        }
        let peer = |(name, (spec, line)): (String, (BgpPeerSpec, u64))| {
            let password = spec.password_secret.as_ref().map(|SecretRef { name }| {
                let problem = format!(
                    "spec.passwordSecret: the file has no Secret {name:?}: add one with stringData.password"
                );
                self.passwords.get(name).ok_or_else(|| Mistake::new(line, problem))
            });
            Ok((name, routing::peer(&spec.config(), password.transpose()?)))
        };
        self.specs.into_iter().map(peer).collect()
    }
}
