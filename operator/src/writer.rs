//! Every write to the API server. Each is counted, bounded in time, and logged if it fails.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{ObjectReference, Secret};
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::api::{ApiResource, DeleteParams, DynamicObject, ObjectMeta, Patch, PatchParams, PostParams};
use kube::core::Status;
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tracing::{debug, warn};
use ulb_crds::BgpPeer;

use crate::decide;
use crate::metrics::Metrics;
use crate::settings::OPERATOR;
use crate::world::{BalancerId, Key, Update};

/// How many writes may be under way at once.
const PARALLEL: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(15);
/// The API server's limit on an Event's note, in bytes.
const NOTE_LENGTH: usize = 1024;

/// A write that did not happen. The cause is already in the log.
#[derive(Debug, PartialEq)]
pub enum WriteError {
    /// The object changed or went since we last saw it. The watch will report that, so no retry is needed.
    Conflict,
    Failed,
}

/// What a write changed, in the form that the world takes in.
pub type WriteResult = Result<Update, WriteError>;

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
    /// ulb's own namespace.
    pub namespace: String,
    pub pod_name: String,
    pub metrics: Arc<Metrics>,
}

impl Writer {
    pub fn new(client: Client, namespace: &str, pod_name: &str, metrics: Arc<Metrics>) -> Self {
        Self { client, namespace: namespace.into(), pod_name: pod_name.into(), metrics }
    }

    /// A forced server-side apply, which restores every field of `object` that someone else has changed.
    pub async fn apply<K: Namespaced + Serialize>(&self, object: &K) -> Result<K, WriteError> {
        let (name, params) = (object.name_any(), PatchParams::apply(OPERATOR).force());
        let (api, patch) = (self.api::<K>(&self.namespace), Patch::Apply(object));
        self.send::<K, _>(&name, api.patch(&name, &params, &patch)).await
    }

    pub async fn replace_spec<K: Namespaced>(
        &self,
        name: &str,
        spec: &impl Serialize,
    ) -> Result<K, WriteError> {
        self.json_patch(name, json!([{"op": "replace", "path": "/spec", "value": spec}])).await
    }

    /// Unlike a merge patch, this removes the keys that `secret` lacks.
    pub async fn replace_data(
        &self,
        secret @ Secret { metadata, data, .. }: &Secret,
    ) -> Result<Secret, WriteError> {
        let steps = json!([
            {"op": "add", "path": "/metadata/resourceVersion", "value": metadata.resource_version},
            {"op": "add", "path": "/metadata/ownerReferences", "value": metadata.owner_references},
            {"op": "add", "path": "/data", "value": data},
        ]);
        self.json_patch(&secret.name_any(), steps).await
    }

    async fn json_patch<K: Namespaced>(&self, name: &str, steps: Value) -> Result<K, WriteError> {
        let patch = Patch::<()>::Json(serde_json::from_value(steps).expect("the steps are a JSON patch"));
        self.send::<K, _>(name, self.api::<K>(&self.namespace).patch(name, &patch_params(), &patch)).await
    }

    pub async fn create<K: Namespaced + Serialize>(&self, object: &K) -> Result<K, WriteError> {
        let api = self.api::<K>(object.meta().namespace.as_ref().unwrap_or(&self.namespace));
        let params = PostParams { field_manager: Some(OPERATOR.into()), ..PostParams::default() };
        self.send::<K, _>(&object.name_any(), api.create(&params, object)).await
    }

    pub async fn delete<K: Namespaced>(&self, name: &str, params: &DeleteParams) -> Result<(), WriteError> {
        let request = async {
            match self.api::<K>(&self.namespace).delete(name, params).await {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
                result => result.map(drop),
            }
        };
        self.send::<K, _>(name, request).await
    }

    pub async fn merge_patch<K: Namespaced>(&self, name: &str, patch: Value) -> Result<K, WriteError> {
        let (api, patch) = (self.api::<K>(&self.namespace), Patch::Merge(patch));
        self.send::<K, _>(name, api.patch(name, &patch_params(), &patch)).await
    }

    pub async fn patch_status<K: Namespaced>(&self, key: &Key, patch: Value) -> Result<K, WriteError> {
        let (api, patch) = (self.api::<K>(&key.namespace), Patch::Merge(patch));
        self.send::<K, _>(&key.to_string(), api.patch_status(&key.name, &patch_params(), &patch)).await
    }

    pub async fn patch_cluster_status<K>(&self, name: &str, patch: Value) -> Result<K, WriteError>
    where
        K: Resource<DynamicType = (), Scope = ClusterResourceScope> + DeserializeOwned,
    {
        let (api, patch) = (Api::<K>::all(self.client.clone()), Patch::Merge(patch));
        self.send::<K, _>(name, api.patch_status(name, &patch_params(), &patch)).await
    }

    /// For a kind whose version is known only at run time.
    pub async fn patch_dynamic_status<K: Resource<DynamicType = ()>>(
        &self,
        resource: &ApiResource,
        key: &Key,
        patch: Value,
    ) -> Result<DynamicObject, WriteError> {
        let api = match key.namespace.as_str() {
            "" => Api::all_with(self.client.clone(), resource),
            namespace => Api::namespaced_with(self.client.clone(), namespace, resource),
        };
        self.send::<K, _>(
            &key.to_string(),
            api.patch_status(&key.name, &patch_params(), &Patch::Merge(patch)),
        )
        .await
    }

    pub async fn publish(&self, event: &decide::Event) -> Result<Event, WriteError> {
        let BalancerId { kind, key, .. } = &event.regarding;
        self.publish_on(kind.api_resource(), Some(&key.namespace), &key.name, event).await
    }

    pub async fn publish_of_peer(&self, event: &decide::Event<String>) -> Result<Event, WriteError> {
        self.publish_on(ApiResource::erase::<BgpPeer>(&()), None, &event.regarding, event).await
    }

    /// kube's `Recorder` would merge Events of one reason into a series, and lose all messages but the first.
    async fn publish_on<Id>(
        &self,
        resource: ApiResource,
        namespace: Option<&str>,
        name: &str,
        decide::Event { uid, type_, reason, message, .. }: &decide::Event<Id>,
    ) -> Result<Event, WriteError> {
        let event = Event {
            metadata: ObjectMeta {
                generate_name: Some(format!("{name}-")),
                // The API server wants the Events of a cluster-scoped object there.
                namespace: Some(namespace.unwrap_or("default").into()),
                ..ObjectMeta::default()
            },
            regarding: Some(ObjectReference {
                api_version: Some(resource.api_version),
                kind: Some(resource.kind),
                namespace: namespace.map(str::to_owned),
                name: Some(name.into()),
                uid: Some(uid.into()),
                ..ObjectReference::default()
            }),
            type_: Some(type_.name().into()),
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

    fn api<K: Namespaced>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    async fn send<K: Resource<DynamicType = ()>, T>(
        &self,
        name: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, WriteError> {
        let resource = K::plural(&());
        debug!(%resource, name, "writing");
        self.metrics.wrote(&resource);
        let error = match tokio::time::timeout(TIMEOUT, request).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(kube::Error::Api(status))) if is_conflict(&status) => {
                debug!(%resource, name, cause = status.message, "a write was overtaken");
                return Err(WriteError::Conflict);
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer in {TIMEOUT:?}"),
        };
        warn!(%resource, name, error, "a write failed");
        self.metrics.write_failed(&resource);
        Err(WriteError::Failed)
    }
}

/// Runs writes with a bound on how many are under way. The results come in any order.
pub async fn concurrently<T>(writes: impl IntoIterator<Item: Future<Output = T>>) -> Vec<T> {
    stream::iter(writes).buffer_unordered(PARALLEL).collect().await
}

/// A namespace that is being deleted counts too: it takes no new object, and its balancers are about to go.
fn is_conflict(status: &Status) -> bool {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    matches!(status.code, 404 | 409) || causes.any(|cause| cause.reason == "NamespaceTerminating")
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(OPERATOR.into()), ..PatchParams::default() }
}
