//! `associations` and `forget`, which take the same filter.

use std::collections::btree_map::{BTreeMap, Entry};
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use tracing::info;
use ulb_core::desired::Backend;
use ulb_layout::{Endpoint, FrontendId, GroupId};
use ulb_verbs::answers::{self, Forgotten};
use ulb_verbs::wire::Record;
use ulb_verbs::{Filter, HeldId};

use super::agent::Agent;
use super::reply::Reply;
use super::subject::Subject;
use crate::engine::Inspector;
use crate::engine::{Forgetter, TableEntry};

pub fn list(agent: &Agent, subject: &Subject, filter: &Filter, reply: &mut Reply) -> Result<()> {
    walk(agent, subject, filter, |row, _| reply.send(&Record::Association(row)))
}

pub fn walk(
    agent: &Agent,
    subject: &Subject,
    filter: &Filter,
    mut visit: impl FnMut(answers::Association, &Backend) -> Result<()>,
) -> Result<()> {
    let (inspector, is_chosen) = (&agent.inspector, chooser(subject, filter)?);
    let (mut vips, has_snat) = (BTreeMap::new(), !subject.placed.balancer.snat.is_empty());
    let learned = subject.placed.balancer.connection_id.filter(|format| format.is_learned());
    agent.inspector.associations(|association| {
        let TableEntry { group, client, value } = association;
        let Some(backend) = subject.backend(value.backend()).filter(|_| is_chosen(&association)) else {
            return Ok(());
        };
        let vip = match vips.entry((group, value.frontend())) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(vip(inspector, group, value.frontend())?),
        };
        let row = answers::Association {
            client: client.into(),
            backend: backend.name.clone(),
            vip,
            idle_seconds: inspector.tick().saturating_sub(value.tick()),
            established: value.established(),
            snat: if has_snat { inspector.mapped(&association)? } else { None },
            learned_ids: match learned {
                Some(format) => {
                    HeldId::list(inspector.learned_ids(&association.key(), value)?, format.length)
                }
                None => Vec::new(),
            },
        };
        visit(row, backend)
    })
}

pub fn forget(forgetter: &Forgetter, subject: &Subject, filter: &Filter, reply: &mut Reply) -> Result<()> {
    ensure!(*filter != Filter::default(), "say which associations to forget, with --client or --backend");
    let forgotten = forgetter.forget(chooser(subject, filter)?)?;
    let balancer = &subject.placed.balancer;
    info!(namespace = balancer.namespace, name = balancer.name, forgotten, "forgot associations on request");
    reply.send(&Record::Forgotten(Forgotten { forgotten }))
}

/// An association whose backend is gone counts as none, as it does for the programs.
fn chooser(subject: &Subject, filter: &Filter) -> Result<impl Fn(&TableEntry) -> bool> {
    let (groups, backends) = (subject.groups(), subject.chosen_backends(filter)?);
    Ok(move |association: &TableEntry| {
        groups.contains(&association.group)
            && backends.contains(&association.value.backend())
            && filter.admits_client(association.client.into())
    })
}

/// `None` if the group no longer has the frontend.
pub fn vip(inspector: &Inspector, group: GroupId, frontend: FrontendId) -> Result<Option<SocketAddr>> {
    let frontend = inspector.frontend(group, frontend)?;
    Ok(frontend.map(|frontend| Endpoint::new(frontend.address, frontend.port).into()))
}
