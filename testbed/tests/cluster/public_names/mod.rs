//! The public names that only running programs show: metrics, routes, reasons and the verbs' words.
//! The crate `ulb-public-names` has the lists and explains them.

mod metrics;
mod reasons;
mod scenario;
mod words;

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use ulb_public_names::{Names, check, listed};
use ulb_testbed::cluster::{AGENTS, OPERATORS, Tenant, ULB_NAMESPACE, shared};
use ulb_testbed::wait_for;

#[test]
fn a_running_cluster_shows_the_public_names() -> Result<()> {
    shared(|tenant| {
        scenario::apply_faulty_balancers(tenant)?;
        let (_servers, client) = scenario::apply_working_balancers(tenant)?;
        let (_operator, operator_address) = scenario::start_operator_without_rights(tenant)?;
        let mut targets =
            vec![("agent", servers(tenant, AGENTS, 9478)?), ("operator", servers(tenant, OPERATORS, 8080)?)];
        let routes = routes(tenant, &targets)?;
        targets.push(("operator", vec![operator_address]));

        let mut seen = [("metrics", Names::new()), ("reasons", Names::new()), ("words", Names::new())];
        for page in scenario::scrape_in_each_xdp_mode(tenant)? {
            seen[0].1.extend(metrics::names(&page, &tenant.namespace));
        }
        // Some names take time to appear, so each round adds to those of the rounds before.
        let gathered = wait_for("every listed name to appear", || {
            let [(_, metrics), (_, reasons), (_, words)] = &mut seen;
            for address in targets.iter().flat_map(|(_, addresses)| addresses) {
                let (_, page) = tenant.cluster.control.http_get(*address, "/metrics")?;
                metrics.extend(metrics::names(&page, &tenant.namespace));
            }
            reasons.extend(reasons::names(tenant)?);
            words.extend(words::names(tenant, client)?);
            words.extend(words::shared_with(metrics));
            for (list, names) in &seen {
                ensure!(listed(list)?.is_subset(names), "some of the list {list} have not");
            }
            Ok(())
        });
        let lists = seen.into_iter().chain([("routes", routes)]);
        let results = lists.map(|(list, names)| check(list, &names)).chain([gathered]);
        let failures: Vec<_> = results.filter_map(|result| Some(format!("{:#}", result.err()?))).collect();
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    })
}

/// The HTTP servers of ulb's pods with these labels.
fn servers(tenant: &Tenant, selector: &str, port: u16) -> Result<Vec<SocketAddr>> {
    let pods = tenant.cluster.pods(ULB_NAMESPACE, selector)?;
    pods.iter().map(|pod| Ok(SocketAddr::new(*pod.addresses.first().context("no address")?, port))).collect()
}

/// The listed routes that are served. A server can't be asked for all its routes, so a new one goes
/// unnoticed.
fn routes(tenant: &Tenant, targets: &[(&str, Vec<SocketAddr>)]) -> Result<Names> {
    let mut served = Names::new();
    for route in listed("routes")? {
        let (program, path) = route.split_once(' ').context("a route is a program and a path")?;
        let (_, addresses) = targets.iter().find(|(name, _)| *name == program).context("no such program")?;
        let path = path.replace("{namespace}", &tenant.namespace).replace("{name}", scenario::MAIN);
        let (status, _) = tenant.cluster.control.http_get(*addresses.first().context("no pod")?, &path)?;
        if [200, 503].contains(&status) {
            served.insert(route);
        }
    }
    Ok(served)
}
