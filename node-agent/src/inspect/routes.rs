//! `bgp`: this node's sessions and routes.

use ulb_core::announce::bgp::SessionStatus;
use ulb_core::announce::routes::RouteStatus;
use ulb_verbs::answers::{BgpSession, NodeRoutes};

pub fn of(status: &RouteStatus) -> NodeRoutes {
    NodeRoutes {
        sessions: status.sessions.iter().map(session).collect(),
        kernel_table: status.table,
        kernel_routes: status.out.in_kernel.iter().copied().collect(),
        kernel_problem: status.table_problem.clone(),
    }
}

fn session(status: &SessionStatus) -> BgpSession {
    let since = status.since.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    BgpSession {
        peer: status.peer.clone(),
        address: status.address,
        interface: status.interface.clone(),
        state: status.state.to_string(),
        since_unix_millis: since.as_millis() as u64,
        age_seconds: status.since.elapsed().unwrap_or_default().as_secs() as u32,
        times_established: status.times_established,
        bfd: status.bfd.map(|state| state.to_string()),
        problem: status.problem.clone(),
        routes: status.announced.iter().copied().collect(),
    }
}
