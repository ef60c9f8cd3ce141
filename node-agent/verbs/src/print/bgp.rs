//! The answers to `bgp`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Serialize;

use super::from_node::FromNode;
use crate::answers::{BgpSession, NodeRoutes};
use crate::text;

/// How many of a list of routes a row shows. JSON has them all.
const SHOWN: usize = 4;

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct BgpReport {
    pub nodes: Vec<FromNode<NodeRoutes>>,
}

impl BgpReport {
    fn sessions(&self) -> impl Iterator<Item = (&String, &BgpSession)> {
        self.nodes
            .iter()
            .flat_map(|FromNode { node, answer }| answer.sessions.iter().map(move |it| (node, it)))
    }
}

pub fn text(report: &BgpReport) -> String {
    let with_routes = report.nodes.iter().filter(|it| !it.answer.kernel_routes.is_empty());
    let sections = [
        text::table(
            ["NODE", "PEER", "ADDRESS", "STATE", "FOR", "BFD", "ROUTES"],
            report.sessions().map(session_row),
        ),
        problems(report),
        text::table(
            ["NODE", "TABLE", "KERNEL ROUTES"],
            with_routes.map(|it| {
                [it.node.clone(), it.answer.kernel_table.to_string(), routes(&it.answer.kernel_routes)]
            }),
        ) + &report.nodes.iter().filter_map(kernel_problem).collect::<String>(),
    ];
    match sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>()[..] {
        [] => "No node that answered has a BgpPeer, or a route of announce mode Route.\n".into(),
        ref sections => sections.join("\n"),
    }
}

fn session_row((node, session): (&String, &BgpSession)) -> [String; 7] {
    [
        node.clone(),
        session.peer.clone(),
        router(session).unwrap_or_else(|| "-".into()),
        session.state.clone(),
        text::age(session.age_seconds),
        session.bfd.clone().unwrap_or_else(|| "-".into()),
        routes(&session.routes),
    ]
}

fn router(session: &BgpSession) -> Option<String> {
    let zone = session.interface.as_ref().map(|name| format!("%{name}"));
    Some(format!("{}{}", session.address?, zone.unwrap_or_default()))
}

fn kernel_problem(FromNode { node, answer }: &FromNode<NodeRoutes>) -> Option<String> {
    Some(format!("{node}: {}\n", text::plain(answer.kernel_problem.as_ref()?)))
}

fn routes(addresses: &[IpAddr]) -> String {
    let more = if addresses.len() > SHOWN { ", ..." } else { "" };
    match addresses.len() {
        0 => "0".into(),
        count => format!("{count}: {}{more}", text::list(addresses.iter().take(SHOWN))),
    }
}

/// Nodes mostly have the same trouble with a peer, so each problem is given once.
fn problems(report: &BgpReport) -> String {
    let mut nodes_by_problem = BTreeMap::<_, Vec<_>>::new();
    for (node, session) in report.sessions() {
        if let Some(problem) = &session.problem {
            nodes_by_problem.entry((&session.peer, router(session), problem)).or_default().push(node);
        }
    }
    let line = |((peer, address, problem), nodes): ((_, Option<String>, _), Vec<_>)| {
        let at = address.map(|address| format!(" at {address}")).unwrap_or_default();
        text::plain(&format!("{}: {peer}{at}: {problem}", text::list(nodes))) + "\n"
    };
    nodes_by_problem.into_iter().map(line).collect()
}
