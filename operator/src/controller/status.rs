//! Sends a status patch to the API of its kind of resource.

use kube::Resource;
use kube::api::{Api, ListParams};
use serde_json::Value;
use tracing::warn;

use super::{bgp_peers, gateway_api};
use crate::decide::{service_status_at_uninstall, udp_balancer_status_at_uninstall};
use crate::world::{BalancerId, Cached, Delta, Key, Kind, Update};
use crate::writer::{Namespaced, WriteResult, Writer, concurrently};

pub async fn patch(writer: &Writer, id: &BalancerId, body: Value) -> WriteResult {
    Ok(match id.kind {
        Kind::UdpBalancer => Update::UdpBalancers(Delta::written(writer.patch_status(&id.key, body).await?)),
        Kind::Service => Update::Services(Delta::written(writer.patch_status(&id.key, body).await?)),
        Kind::Gateway => Update::Gateways(gateway_api::patch(writer, &id.key, body).await?),
        Kind::UdpRoute => Update::UdpRoutes(gateway_api::patch(writer, &id.key, body).await?),
    })
}

/// The resources stay after an uninstall, and must not go on saying that they are Ready. Those that hold a pool's
/// address keep it in their status.
pub async fn clear_all(writer: &Writer) {
    for kind in Kind::ALL {
        match kind {
            Kind::UdpBalancer => clear(writer, |it| Some(udp_balancer_status_at_uninstall(it))).await,
            Kind::Service => clear(writer, service_status_at_uninstall).await,
            Kind::Gateway => gateway_api::clear_gateways(writer).await,
            Kind::UdpRoute => gateway_api::clear_routes(writer).await,
        }
    }
    bgp_peers::clear_statuses(writer).await;
}

async fn clear<T: Cached<Object: Namespaced>>(writer: &Writer, patch_of: fn(&T) -> Option<Value>) {
    let write = async |(key, body)| writer.patch_status::<T::Object>(&key, body).await;
    let patch = |object: T::Object| Some((Key::of(&object), patch_of(&T::new(object)?)?));
    match Api::<T::Object>::all(writer.client.clone()).list(&ListParams::default()).await {
        Ok(list) => drop(concurrently(list.into_iter().filter_map(patch).map(write)).await),
        Err(error) => {
            warn!(resource = %T::Object::plural(&()), %error, "can't list them to clear their status")
        }
    }
}
