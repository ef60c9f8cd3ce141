//! Every write to the API server. Each is counted, bounded in time, and logged if it fails.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ObjectReference, Secret};
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use k8s_openapi::{ByteString, NamespaceResourceScope};
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::core::Status;
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tracing::{debug, warn};
use ulb_crds::{UdpBalancer, UdpBalancerStatus, config};

use crate::decide::keys::{Keys, Rotation};
use crate::metrics::Metrics;
use crate::settings::{NAME_LABEL, OPERATOR, ROTATION_ANNOTATION};
use crate::world::{Key, KeySecret, RawBalancer};

/// How many writes may be under way at once.
pub const PARALLEL: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(15);
/// The API server's limit, in bytes.
const NOTE_LENGTH: usize = 1024;

/// A write that did not happen. The cause is already in the log.
#[derive(Debug, PartialEq)]
pub enum Unwritten {
    /// The object is not what we last saw. The watch will bring the news.
    Overtaken,
    Failed,
}

pub trait Namespaced:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned
{
}

impl<K> Namespaced for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned
{
}

pub struct Writer {
    pub client: Client,
    /// ulb's own.
    pub namespace: String,
    pub pod_name: String,
    pub metrics: Arc<Metrics>,
}

impl Writer {
    pub fn new(client: Client, namespace: &str, pod_name: &str, metrics: Arc<Metrics>) -> Self {
        Self { client, namespace: namespace.into(), pod_name: pod_name.into(), metrics }
    }

    /// Takes back every field of `object` that someone else has changed.
    pub async fn apply<K: Namespaced + Serialize>(&self, object: &K) -> Result<K, Unwritten> {
        let (name, params) = (object.name_any(), PatchParams::apply(OPERATOR).force());
        let (api, patch) = (self.api::<K>(&self.namespace), Patch::Apply(object));
        self.send::<K, _>(&name, api.patch(&name, &params, &patch)).await
    }

    pub async fn replace_spec<K: Namespaced>(
        &self,
        name: &str,
        spec: &impl Serialize,
    ) -> Result<K, Unwritten> {
        let steps = json!([{"op": "replace", "path": "/spec", "value": spec}]);
        let patch = Patch::<()>::Json(serde_json::from_value(steps).expect("the steps are a JSON patch"));
        self.send::<K, _>(name, self.api::<K>(&self.namespace).patch(name, &patch_params(), &patch)).await
    }

    pub async fn create<K: Namespaced + Serialize>(&self, object: &K) -> Result<K, Unwritten> {
        let api = self.api::<K>(object.meta().namespace.as_ref().unwrap_or(&self.namespace));
        let params = PostParams { field_manager: Some(OPERATOR.into()), ..PostParams::default() };
        self.send::<K, _>(&object.name_any(), api.create(&params, object)).await
    }

    pub async fn delete<K: Namespaced>(&self, name: &str, params: &DeleteParams) -> Result<(), Unwritten> {
        let request = async {
            match self.api::<K>(&self.namespace).delete(name, params).await {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
                result => result.map(drop),
            }
        };
        self.send::<K, _>(name, request).await
    }

    /// Never overwrites a Secret that we have not seen: it may hold the key in use.
    pub async fn keys(
        &self,
        keys: Keys,
        seen: Option<&KeySecret>,
        owner: &OwnerReference,
    ) -> Result<Secret, Unwritten> {
        let (current, other) =
            (ByteString(keys.current.into()), keys.other.map(|key| ByteString(key.into())));
        let rotation = keys.rotation.map(Rotation::name);
        if let Some(seen) = seen {
            let patch = Patch::Merge(json!({
                "metadata": {
                    "resourceVersion": seen.resource_version,
                    "annotations": {ROTATION_ANNOTATION: rotation},
                },
                "data": {config::KEY_CURRENT: current, config::KEY_OTHER: other},
            }));
            let (api, name) = (self.api::<Secret>(&self.namespace), config::KEY_SECRET);
            return self.send::<Secret, _>(name, api.patch(name, &patch_params(), &patch)).await;
        }
        let data = [(config::KEY_CURRENT, Some(current)), (config::KEY_OTHER, other)];
        let secret = Secret {
            metadata: ObjectMeta {
                name: Some(config::KEY_SECRET.into()),
                labels: Some([(NAME_LABEL.into(), "ulb".into())].into()),
                annotations: rotation.map(|step| [(ROTATION_ANNOTATION.into(), step.into())].into()),
                owner_references: Some(vec![owner.clone()]),
                ..ObjectMeta::default()
            },
            data: Some(data.into_iter().filter_map(|(name, key)| Some((name.into(), key?))).collect()),
            ..Secret::default()
        };
        self.create(&secret).await
    }

    /// Writes only if the balancer is still at `resource_version`, so no status speaks of another spec.
    pub async fn status(
        &self,
        key: &Key,
        resource_version: &str,
        status: &UdpBalancerStatus,
    ) -> Result<RawBalancer, Unwritten> {
        let mut status = json!(status);
        // A merge patch would leave the old value in place of an omitted one.
        for field in ["addresses", "announcingNode"] {
            status[field] = status[field].take();
        }
        self.patch_status(key, json!({"metadata": {"resourceVersion": resource_version}, "status": status}))
            .await
    }

    pub async fn clear_status(&self, key: &Key) -> Result<RawBalancer, Unwritten> {
        self.patch_status(key, json!({"status": null})).await
    }

    pub async fn event(
        &self,
        key: &Key,
        uid: &str,
        kind: &str,
        reason: &str,
        message: &str,
    ) -> Result<Event, Unwritten> {
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", key.name)),
                namespace: Some(key.namespace.clone()),
                ..ObjectMeta::default()
            },
            regarding: Some(ObjectReference {
                api_version: Some(UdpBalancer::api_version(&()).into()),
                kind: Some(UdpBalancer::kind(&()).into()),
                namespace: Some(key.namespace.clone()),
                name: Some(key.name.clone()),
                uid: Some(uid.into()),
                ..ObjectReference::default()
            }),
            type_: Some(kind.into()),
            reason: Some(reason.into()),
            note: Some(message[..message.floor_char_boundary(NOTE_LENGTH)].into()),
            action: Some("Reconcile".into()),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some("ulb.dev/operator".into()),
            reporting_instance: Some(self.pod_name.clone()),
            ..Event::default()
        };
        self.create(&event).await
    }

    async fn patch_status(&self, key: &Key, patch: Value) -> Result<RawBalancer, Unwritten> {
        let (api, patch) = (self.api::<RawBalancer>(&key.namespace), Patch::Merge(patch));
        self.send::<RawBalancer, _>(&key.to_string(), api.patch_status(&key.name, &patch_params(), &patch))
            .await
    }

    fn api<K: Namespaced>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    async fn send<K: Namespaced, T>(
        &self,
        name: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, Unwritten> {
        let resource = K::plural(&());
        debug!(%resource, name, "writing");
        self.metrics.wrote(&resource);
        let error = match tokio::time::timeout(TIMEOUT, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(kube::Error::Api(status))) if is_overtaken(&status) => {
                debug!(%resource, name, cause = status.message, "a write was overtaken");
                return Err(Unwritten::Overtaken);
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer in {TIMEOUT:?}"),
        };
        warn!(%resource, name, error, "a write failed");
        self.metrics.write_failed(&resource);
        Err(Unwritten::Failed)
    }
}

/// A namespace that is being deleted takes no new object, and its balancers are about to go.
fn is_overtaken(status: &Status) -> bool {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    matches!(status.code, 404 | 409) || causes.any(|cause| cause.reason == "NamespaceTerminating")
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(OPERATOR.into()), ..PatchParams::default() }
}
