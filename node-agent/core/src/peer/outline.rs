//! What hosts without an operator tell each other of their files, so that both can report a difference.

use std::collections::{BTreeMap, BTreeSet};

use super::BalancerHash;
use super::codec::{Malformed, Wire, put_all, put_list, take_list};
use crate::desired::Config;

/// How many balancers a difference names.
const MOST_NAMED: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outline {
    hosts: BTreeSet<String>,
    revisions: BTreeMap<BalancerHash, String>,
}

impl Outline {
    pub fn of(config: &Config) -> Self {
        let revisions = config.balancers.iter().map(|(uid, it)| (BalancerHash::of(uid), it.revision.clone()));
        let hosts = config.cluster.iter().flat_map(|cluster| cluster.nodes.keys().cloned());
        Self { hosts: hosts.collect(), revisions: revisions.collect() }
    }

    /// How the host with this outline differs from the one with `config`, if it does.
    pub fn difference_from(&self, config: &Config) -> Option<String> {
        let own = Self::of(config);
        let named = |is_listed: bool| {
            let differing = config.balancers.iter().filter(|(uid, balancer)| {
                let theirs = self.revisions.get(&BalancerHash::of(uid));
                theirs.is_some() == is_listed && theirs != Some(&balancer.revision)
            });
            let names = Vec::from_iter(differing.map(|(uid, _)| uid.as_str()));
            let more = if names.len() > MOST_NAMED { " and more" } else { "" };
            (!names.is_empty()).then(|| names[..names.len().min(MOST_NAMED)].join(", ") + more)
        };
        let extra = self.revisions.keys().filter(|id| !own.revisions.contains_key(id)).count();
        let differences = [
            named(true).map(|names| format!("has another spec for {names}")),
            named(false).map(|names| format!("lacks {names}")),
            (extra > 0).then(|| format!("has balancers that this host lacks ({extra})")),
            (self.hosts != own.hosts).then(|| "was given other peers".to_owned()),
        ];
        differences.into_iter().flatten().reduce(|first, next| format!("{first}, and {next}"))
    }
}

impl Wire for Outline {
    fn put(&self, out: &mut Vec<u8>) {
        put_list(&self.hosts, out);
        put_list(self.revisions.keys(), out);
        put_all(self.revisions.values(), out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let (hosts, ids): (_, Vec<BalancerHash>) = (take_list(input)?, take_list(input)?);
        let revisions = ids.into_iter().map(|id| Ok((id, String::take(input)?)));
        Ok(Self { hosts, revisions: revisions.collect::<Result<_, Malformed>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::desired::Balancer;

    fn config(revisions: &[(&str, &str)]) -> Config {
        let balancer = |revision: &str| Balancer { revision: revision.into(), ..Balancer::default() }.into();
        Config {
            balancers: revisions.iter().map(|it| (it.0.into(), balancer(it.1))).collect(),
            ..Config::default()
        }
    }

    #[test]
    fn each_kind_of_difference_is_named() {
        let own = config(&[("a", "1"), ("b", "1"), ("c", "1")]);
        assert_eq!(Outline::of(&own).difference_from(&own), None);
        let theirs = Outline {
            hosts: ["x".into()].into(),
            ..Outline::of(&config(&[("a", "1"), ("b", "2"), ("d", "1")]))
        };
        let mut bytes = Vec::new();
        theirs.put(&mut bytes);
        assert_eq!(
            Outline::decode(&bytes).unwrap().difference_from(&own).unwrap(),
            "has another spec for b, and lacks c, and has balancers that this host lacks (1), and was given other peers"
        );
    }
}
