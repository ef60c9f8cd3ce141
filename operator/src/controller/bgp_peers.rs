//! Writes the agents' copies of the passwords, and the statuses of the `BgpPeer`s.

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::{Api, ListParams};
use serde_json::json;
use tracing::{info, warn};

use crate::decide::StatusPatch;
use crate::world::{Delta, RawBgpPeer, Update};
use crate::writer::{WriteResult, Writer, concurrently};

/// Either request fails if someone else has written since we read.
pub async fn write_passwords(writer: &Writer, secret: &Secret) -> WriteResult {
    let written = match secret.metadata.resource_version {
        Some(_) => writer.replace_data(secret).await?,
        None => writer.create(secret).await?,
    };
    Ok(Update::AgentPasswords(Delta::written(written)))
}

pub async fn write_status(writer: &Writer, (name, patch): &(String, StatusPatch<String>)) -> WriteResult {
    let written = writer.patch_cluster_status(name, patch.body.clone()).await?;
    for event in &patch.events {
        info!(bgp_peer = name, reason = event.reason, detail = event.message, "status changed");
        // The status says the same, so a lost Event is not worth a retry.
        let _ = writer.publish_of_peer(event).await;
    }
    Ok(Update::BgpPeers(Delta::written(written)))
}

/// The peers stay after an uninstall, and must not go on listing sessions.
pub async fn clear_statuses(writer: &Writer) {
    let clear = async |peer: RawBgpPeer| {
        writer.patch_cluster_status::<RawBgpPeer>(&peer.name_any(), json!({"status": null})).await
    };
    match Api::<RawBgpPeer>::all(writer.client.clone()).list(&ListParams::default()).await {
        Ok(list) => drop(concurrently(list.into_iter().map(clear)).await),
        Err(kube::Error::Api(status)) if status.code == 404 => {}
        Err(error) => warn!(resource = "bgppeers", %error, "can't list them to clear their status"),
    }
}
