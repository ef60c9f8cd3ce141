//! A file of manifests.

use std::sync::Arc;

use ulb_core::desired::Config;

use super::accepted::Accepted;
use super::bgp::Peers;
use super::document::{self, Document, locate};
use super::mistake::{MAX_MISTAKES, Mistake};
use super::yaml::{self, Budget, Field, Value, field};

pub fn parse(text: &str) -> Result<Config, Vec<Mistake>> {
    let mut file = File {
        budget: Budget::of_file(),
        accepted: Accepted::default(),
        peers: Peers::default(),
        mistakes: Vec::new(),
    };
    let last = yaml::each_document(text, |root| file.read_document(root)).err();
    file.mistakes.extend(last);
    if !file.mistakes.is_empty() {
        return Err(file.mistakes);
    }
    let bgp_peers = Arc::new(file.peers.resolve().map_err(|mistake| vec![mistake])?);
    let config = Some(Config { bgp_peers, ..file.accepted.into_config() })
        .filter(|config| !config.balancers.is_empty());
    config.ok_or_else(|| vec![Mistake::new(1, "the file holds no UdpBalancer: add one")])
}

/// What has been read so far. A method fails with a mistake after which reading is pointless.
struct File {
    budget: Budget<'static>,
    accepted: Accepted,
    peers: Peers,
    mistakes: Vec<Mistake>,
}

impl File {
    /// A document is a manifest, an array of them, or a `List`.
    fn read_document(&mut self, root: Value<'_>) -> Result<(), Mistake> {
        let fields = root.fields(&Budget::of_manifest(&self.budget))?.unwrap_or_default();
        let is_list = matches!(
            field(&fields, "kind").and_then(Value::text),
            Some("List" | "UdpBalancerList" | "BgpPeerList")
        );
        let items = if is_list { self.items_of_list(&fields)? } else { Some(root) };
        match items.map(Value::items) {
            Some(Some(mut items)) => items.try_for_each(|item| self.read_manifest(item)),
            Some(None) if is_list => self.note(locate(root, ("items".into(), "must be a list".into()))),
            Some(None) => self.read_manifest(root),
            None => Ok(()),
        }
    }

    fn items_of_list<'a>(&mut self, fields: &[Field<'a>]) -> Result<Option<Value<'a>>, Mistake> {
        const KNOWN: [&str; 5] = ["apiVersion", "kind", "metadata", "items", "status"];
        for (name, value) in fields.iter().filter(|(name, _)| !KNOWN.contains(name)) {
            let problem = format!("unknown field `{name}`: a List has its manifests under `items`");
            self.note(Mistake::new(value.line, problem))?;
        }
        Ok(field(fields, "items").filter(|items| !items.is_null()))
    }

    fn read_manifest(&mut self, root: Value<'_>) -> Result<(), Mistake> {
        let read = document::read(root, &Budget::of_manifest(&self.budget));
        let problems = match read {
            Err(mistake) if self.budget.is_exceeded() => return Err(mistake),
            Err(mistake) => return self.note(mistake),
            Ok(Err(problems)) => problems,
            Ok(Ok(Document::Balancer(balancer))) => {
                self.accepted.check_room(&balancer).map_err(|problem| locate(root, problem))?;
                self.peers.note_balancer(&balancer, root.nearest("spec.announce").line);
                self.peers.note_ports(&balancer, root.nearest("spec.ports").line);
                Vec::from_iter(self.accepted.add(*balancer).err())
            }
            Ok(Ok(Document::Peer(name, spec))) => Vec::from_iter(
                self.peers.add_peer(&name, spec, root.nearest("spec.passwordSecret").line).err(),
            ),
            Ok(Ok(Document::Secret(name, secret))) => {
                Vec::from_iter(self.peers.add_secret(&name, *secret).err())
            }
        };
        problems.into_iter().try_for_each(|problem| self.note(locate(root, problem)))
    }

    fn note(&mut self, mut mistake: Mistake) -> Result<(), Mistake> {
        if self.mistakes.len() + 1 == MAX_MISTAKES {
            mistake.problem += &format!(" (stopping after {MAX_MISTAKES} errors)");
            return Err(mistake);
        }
        self.mistakes.push(mistake);
        Ok(())
    }
}
