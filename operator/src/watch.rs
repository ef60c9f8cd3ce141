//! Watches the API server, and turns what it reports into updates of the world.

mod gateway_api;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;

use futures::{Stream, StreamExt};
use kube::api::Api;
use kube::core::DeserializeGuard;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Config, Event};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::warn;
use ulb_crds::{config, endpoints, report, startup};

use crate::metrics::Metrics;
use crate::settings::{AGENT, COMPONENT_LABEL, NAME_LABEL};
use crate::world::{Cached, Delta, Key, Ledger, Namespace, PodMetadata, Update, version};
use crate::writer::Writer;

/// Whole objects are held while their page is read, and a slice may hold a thousand endpoints. The other kinds
/// keep the usual 500.
const SLICES_PER_PAGE: u32 = 250;
/// A connection that died in silence is noticed only when its watch should have ended.
const WATCH_SECONDS: u32 = 60;
const QUEUE: usize = 1024;
/// Kubernetes serves ServiceCIDRs only from 1.33 on. Whoever installs ulb's definitions apart from the chart may
/// not have added those of pools and peers.
const OPTIONAL: [&str; 3] = ["servicecidrs", "addresspools", "bgppeers"];

/// Dropping this ends the watches.
pub struct Watches {
    client: Client,
    metrics: Arc<Metrics>,
    tasks: JoinSet<()>,
    sender: mpsc::Sender<Update>,
    pub updates: mpsc::Receiver<Update>,
}

impl Watches {
    /// Watches the nodes, and ulb's pods and reports. An uninstall needs no more.
    pub fn of_agents(writer: &Writer) -> Self {
        let (sender, updates) = mpsc::channel(QUEUE);
        let (client, metrics) = (writer.client.clone(), Arc::clone(&writer.metrics));
        let mut watches = Self { client, metrics, tasks: JoinSet::new(), sender, updates };
        let own = writer.namespace.as_str();
        watches.cluster(Update::Nodes, Config::default());
        watches.namespace(Update::Pods, own, labelled(&format!("{NAME_LABEL}=ulb")));
        watches.namespace(Update::Reports, own, labelled(report::LABEL));
        watches
    }

    pub fn of_everything(writer: &Writer) -> Self {
        let mut watches = Self::of_agents(writer);
        let own = writer.namespace.as_str();
        watches.cluster(Update::UdpBalancers, Config::default());
        watches.cluster(Update::Services, Config::default());
        watches.cluster(Update::Pools, Config::default());
        watches.cluster(Update::BgpPeers, Config::default());
        watches.gateway_api(Update::GatewayClasses);
        watches.gateway_api(Update::Gateways);
        watches.gateway_api(Update::UdpRoutes);
        watches.gateway_api(Update::ReferenceGrants);
        watches.cluster(Update::ServiceRanges, Config::default());
        watches.cluster(Update::Slices, labelled(endpoints::SERVICE_LABEL).page_size(SLICES_PER_PAGE));
        // kube asks for metadata alone only without a `DeserializeGuard`, and metadata always decodes.
        let unfinished = Config::default().fields("status.phase!=Succeeded,status.phase!=Failed");
        watches.start(Update::PodMetadata, Api::all(watches.client.clone()), unfinished, PodMetadata::new);
        watches.start(
            Update::Namespaces,
            Api::all(watches.client.clone()),
            Config::default(),
            Namespace::new,
        );
        watches.namespace(Update::Ledger, own, named(Ledger::NAME));
        watches.namespace(Update::Owner, own, named(AGENT));
        watches.namespace(Update::DaemonSet, own, named(AGENT));
        watches.namespace(
            Update::AgentStartups,
            own,
            labelled(&format!("{NAME_LABEL}=ulb,{COMPONENT_LABEL}=agent")),
        );
        watches.namespace(Update::Warnings, own, Config::default().fields(startup::WARNINGS));
        watches.namespace(Update::KeySecret, own, named(config::KEY_SECRET));
        // Helm's records of its releases are large, and hold no password.
        watches.namespace(Update::PasswordSecrets, own, Config::default().fields("type!=helm.sh/release.v1"));
        watches.namespace(Update::AgentPasswords, own, named(config::PASSWORD_SECRET));
        watches.namespace(Update::ConfigMaps, own, labelled(config::KIND_LABEL));
        watches
    }

    fn cluster<T: Cached>(&mut self, to_update: fn(Delta<T>) -> Update, config: Config) {
        self.start(to_update, Api::all(self.client.clone()), config, decoded);
    }

    fn namespace<T>(&mut self, to_update: fn(Delta<T>) -> Update, namespace: &str, config: Config)
    where
        T: Cached<Object: Resource<Scope = k8s_openapi::NamespaceResourceScope>>,
    {
        self.start(to_update, Api::namespaced(self.client.clone(), namespace), config, decoded);
    }

    fn start<K, T>(
        &mut self,
        to_update: fn(Delta<T>) -> Update,
        api: Api<K>,
        config: Config,
        keep: fn(K) -> Option<T>,
    ) where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
        T: Cached,
    {
        let deltas = deltas(api, config, keep, K::plural(&()).into(), Arc::clone(&self.metrics));
        let sender = self.sender.clone();
        self.tasks.spawn(async move {
            let mut deltas = pin!(deltas);
            while let Some(delta) = deltas.next().await
                && sender.send(to_update(delta)).await.is_ok()
            {}
        });
    }
}

/// It never ends: a watch that fails is counted under `resource`, and tried again.
fn deltas<K, T>(
    api: Api<K>,
    config: Config,
    keep: fn(K) -> Option<T>,
    resource: String,
    metrics: Arc<Metrics>,
) -> impl Stream<Item = Delta<T>> + Send
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    T: Send,
{
    let mut listed = BTreeMap::new();
    watcher::watcher(api, config.timeout(WATCH_SECONDS)).default_backoff().filter_map(move |event| {
        std::future::ready(match event {
            Ok(event) => delta(event, &mut listed, keep),
            Err(error) if OPTIONAL.contains(&&*resource) && is_unserved(&error) => {
                Some(Delta::Listed(BTreeMap::new()))
            }
            Err(error) => {
                warn!(%resource, %error, "a watch failed; retrying");
                metrics.watch_failed(&resource);
                None
            }
        })
    })
}

/// One object that does not decode must not end the watch of all.
type Guarded<T> = DeserializeGuard<<T as Cached>::Object>;

fn delta<K: Resource, T>(
    event: Event<K>,
    listed: &mut BTreeMap<Key, T>,
    keep: fn(K) -> Option<T>,
) -> Option<Delta<T>> {
    match event {
        Event::Init => listed.clear(),
        Event::InitApply(object) => {
            let key = Key::of(&object);
            listed.extend(keep(object).map(|value| (key, value)));
        }
        Event::InitDone => return Some(Delta::Listed(std::mem::take(listed))),
        Event::Apply(object) => {
            return Some(Delta::Seen {
                key: Key::of(&object),
                version: version(&object),
                value: keep(object),
            });
        }
        Event::Delete(object) => {
            return Some(Delta::Seen { key: Key::of(&object), version: version(&object), value: None });
        }
    }
    None
}

fn decoded<T: Cached>(object: Guarded<T>) -> Option<T> {
    let key = Key::of(&object);
    let kind = T::Object::kind(&());
    T::new(object.0.inspect_err(|error| warn!(%kind, %key, %error, "ignoring what does not decode")).ok()?)
}

fn is_unserved(error: &watcher::Error) -> bool {
    matches!(error, watcher::Error::InitialListFailed(kube::Error::Api(status)) if status.code == 404)
}

fn labelled(selector: &str) -> Config {
    Config::default().labels(selector)
}

fn named(name: &str) -> Config {
    Config::default().fields(&format!("metadata.name={name}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::world::Service;

    #[test]
    fn an_object_that_does_not_decode_leaves_the_others_listed() {
        let service = |name, ports| {
            let object = json!({"metadata": {"namespace": "a", "name": name}, "spec": {"ports": ports}});
            Event::InitApply(serde_json::from_value(object).unwrap())
        };
        let mut listed = BTreeMap::new();
        let events =
            [Event::Init, service("bad", json!("none")), service("good", json!([])), Event::InitDone];
        let deltas: Vec<_> =
            events.into_iter().filter_map(|event| delta(event, &mut listed, decoded::<Service>)).collect();
        let [Delta::Listed(services)] = deltas.as_slice() else { panic!("expected one list") };
        assert_eq!(Vec::from_iter(services.keys()), [&Key::new("a", "good")]);
    }
}
