//! Health checks, for the kubelet and for whatever steers clients to this node.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;
use ulb_core::desired::Desired;
use ulb_core::homes::Outcome;
use ulb_core::programmed::Programmed;

#[derive(Clone)]
pub struct Health {
    /// What the source lacks for its first desired state.
    pub awaited: watch::Receiver<Vec<&'static str>>,
    pub outcome: watch::Receiver<Arc<Outcome>>,
    pub desired: watch::Receiver<Option<Arc<Desired>>>,
    pub programmed: watch::Receiver<Option<Arc<Programmed>>>,
}

type Answer = (StatusCode, String);

pub async fn listen(port: u16) -> Result<TcpListener> {
    let listener = listen_everywhere(port).await;
    listener.with_context(|| format!("can't listen on TCP port {port}: free it, or give another --http-port"))
}

/// Listens on every address of both families, or of IPv4 where the kernel has no IPv6.
pub async fn listen_everywhere(port: u16) -> io::Result<TcpListener> {
    match TcpSocket::new_v6() {
        Ok(socket) => listen_dual_stack(socket, port),
        Err(_) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await,
    }
}

fn listen_dual_stack(socket: TcpSocket, port: u16) -> io::Result<TcpListener> {
    setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv6Addr::UNSPECIFIED, port).into())?;
    socket.listen(128)
}

pub async fn serve(listener: TcpListener, health: Health, metrics: Router) -> Result<()> {
    let router = Router::new()
        .route("/healthz", get(async || ok()))
        .route("/readyz", get(async |State(health): State<Health>| health.readiness()))
        .route(
            "/balancers/{namespace}/{name}/healthz",
            get(async |State(health): State<Health>, Path((namespace, name)): Path<(String, String)>| {
                health.of_balancer(&namespace, &name)
            }),
        );
    axum::serve(listener, router.with_state(health).merge(metrics)).await.context("serving HTTP")
}

impl Health {
    fn readiness(&self) -> Answer {
        let mut awaited = self.awaited.borrow().clone();
        match self.programmed.borrow().as_deref() {
            Some(Programmed { problem: Some(problem), .. }) => return unavailable(problem),
            Some(_) => {}
            None => awaited.push("the first programming of the data plane"),
        }
        if !self.outcome.borrow().catching_up.is_empty() {
            awaited.push("the other nodes' associations");
        }
        let lines: Vec<_> = awaited.iter().map(|thing| format!("waiting for {thing}")).collect();
        if lines.is_empty() { ok() } else { unavailable(&lines.join("\n")) }
    }

    fn of_balancer(&self, namespace: &str, name: &str) -> Answer {
        let (Some(desired), Some(programmed)) =
            (self.desired.borrow().clone(), self.programmed.borrow().clone())
        else {
            return self.readiness();
        };
        let mut balancers = desired.balancers.values();
        let Some(balancer) =
            balancers.find(|balancer| balancer.namespace == namespace && balancer.name == name)
        else {
            return (StatusCode::NOT_FOUND, "this node has no such balancer\n".to_owned());
        };
        // An older revision will do: an edit must not withdraw every node at once.
        match (&programmed.problem, programmed.balancers.get(&balancer.uid).map(|outcome| &outcome.result)) {
            (Some(why), _) | (None, Some(Err(why))) => unavailable(why),
            (None, None) => unavailable("not programmed yet"),
            _ if !balancer.vips.iter().any(|vip| vip.ingress) => {
                unavailable("not an ingress node of this balancer")
            }
            _ => ok(),
        }
    }
}

fn ok() -> Answer {
    (StatusCode::OK, "ok\n".to_owned())
}

fn unavailable(why: &str) -> Answer {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n"))
}

#[cfg(test)]
mod tests;
