//! Endless watches that keep only the compact form of each object.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::future::ready;
use std::time::Duration;

use backon::ExponentialBuilder;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event, ExponentialBackoff};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use tracing::{debug, warn};
use ulb_crds::config::{KEY_SECRET, KIND_LABEL, PASSWORD_SECRET};
use ulb_crds::endpoints::Slice;

use super::change::{Change, ObjectKey, Update};
use super::objects;
use super::scope::Scope;

/// Short, because endpoints go stale for as long as a watch rests after the API server is back.
pub const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_max_delay(Duration::from_secs(4))
    .with_jitter()
    .without_max_times();
/// Also how long a connection that died silently goes unnoticed.
const WATCH_SECONDS: u32 = 60;
/// Whole objects are in memory a page at a time, and a slice may hold a thousand endpoints. The other kinds
/// keep the usual 500, so that a node's pods take one page: before Kubernetes 1.34, the API server fills any
/// further page by reading the cluster's pods from etcd.
const SLICES_PER_PAGE: u32 = 250;
/// The API server answers or gives up within a minute, so a longer silence means a dead connection.
const PAGE_PATIENCE: Duration = Duration::from_secs(65);

pub fn configs(client: &Client, namespace: &str) -> BoxStream<'static, Change> {
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    let labelled = watcher::Config::default().labels(KIND_LABEL);
    stream::select_all([
        updates(config_maps, labelled, objects::config).map(Change::Configs).boxed(),
        updates(secrets.clone(), named(KEY_SECRET), objects::keys).map(Change::Keys).boxed(),
        updates(secrets, named(PASSWORD_SECRET), objects::passwords).map(Change::Passwords).boxed(),
    ])
    .boxed()
}

pub fn slices(client: &Client, scope: &Scope) -> BoxStream<'static, Change> {
    let Some(selector) = scope.label_selector() else {
        return stream::iter([Change::Slices(Update::All(BTreeMap::new()))]).chain(stream::pending()).boxed();
    };
    let api: Api<EndpointSlice> = match &scope.namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    debug!(namespace = scope.namespace, selector, "listing EndpointSlices");
    let selection = watcher::Config::default().labels(&selector).page_size(SLICES_PER_PAGE);
    updates(api, selection, Slice::new).map(Change::Slices).boxed()
}

pub fn named(name: &str) -> watcher::Config {
    watcher::Config::default().fields(&format!("metadata.name={name}"))
}

/// A list comes as one update, once it is complete. An object that `compact` declines counts as absent.
pub fn updates<K, T>(
    api: Api<K>,
    selection: watcher::Config,
    compact: fn(&K) -> Option<T>,
) -> impl Stream<Item = Update<T>> + Send
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Send,
{
    let key =
        |object: &K| ObjectKey { namespace: object.namespace().unwrap_or_default(), name: object.name_any() };
    let mut listed = BTreeMap::new();
    let start = move || watcher::watcher(api.clone(), selection.clone().timeout(WATCH_SECONDS)).boxed();
    let updates = stream::repeat_with(start)
        .flat_map(|events| until_list_stalls(events, PAGE_PATIENCE))
        .try_filter_map(move |event| {
            let mut update = None;
            match event {
                Event::Init => listed.clear(),
                Event::InitApply(object) => {
                    listed.extend(compact(&object).map(|value| (key(&object), value)))
                }
                Event::InitDone => update = Some(Update::All(std::mem::take(&mut listed))),
                Event::Apply(object) => update = Some(Update::One(key(&object), compact(&object))),
                Event::Delete(object) => update = Some(Update::One(key(&object), None)),
            }
            ready(Ok(update))
        });
    updates.backoff(ExponentialBackoff::from(BACKOFF)).filter_map(|result| {
        let complain = |error: &_| warn!("can't watch {}, and will try again: {error}", K::plural(&()));
        ready(result.inspect_err(complain).ok())
    })
}

/// kube gives up on a silent watch, but waits for a page of a list without end.
fn until_list_stalls<K: Send + 'static>(
    events: BoxStream<'static, watcher::Result<Event<K>>>,
    patience: Duration,
) -> BoxStream<'static, watcher::Result<Event<K>>> {
    let events = stream::unfold((events, false), move |(mut events, is_listing)| async move {
        let event = if is_listing {
            let complain = |_: &_| warn!("the API server has not answered a list, so it is asked again");
            timeout(patience, events.next()).await.inspect_err(complain).ok()??
        } else {
            events.next().await?
        };
        let is_listing = matches!(event, Ok(Event::Init | Event::InitApply(_)));
        Some((event, (events, is_listing)))
    });
    events.boxed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn silence_ends_a_list_but_not_the_watch_after_it() {
        const PATIENCE: Duration = Duration::from_millis(1);
        for (last, expected) in [(Event::InitApply(1), 2), (Event::InitDone, 3)] {
            let late = stream::once(async {
                tokio::time::sleep(PATIENCE * 20).await;
                Event::Apply(2)
            });
            // Only a list's silence is endless here, so that a slow machine can't change the outcome.
            let rest = if matches!(last, Event::InitDone) { late.boxed() } else { stream::pending().boxed() };
            let events = stream::iter([Event::Init, last]).chain(rest).map(Ok).boxed();
            let count = timeout(Duration::from_secs(60), until_list_stalls(events, PATIENCE).count());
            assert_eq!(count.await, Ok(expected));
        }
    }
}
