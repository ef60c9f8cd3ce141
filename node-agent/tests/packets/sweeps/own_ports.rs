//! The records of those who wrote to a backend's own port.

use ulb_core::desired::{PortBlocks, PortRange};

use super::*;

const BLOCKS: PortBlocks = PortBlocks { range: PortRange { first: 20000, last: 20019 }, size: 10 };

fn records() -> Vec<Value> {
    let mut values = Vec::new();
    let note = |_: &Key<3>, value| {
        values.push(value);
        Ok(())
    };
    pinned_maps().reply_records.walk(note).unwrap();
    values
}

#[tokio::test]
async fn a_peers_record_outlasts_a_change_of_affinity_and_ends_with_the_idle_timeout() {
    let _namespace = Namespace::make();
    with_agent(async |agent| {
        let family = Family::V4;
        let backends = [(0, family.local_pod(0)), (1, family.server(0))]
            .map(|(id, backend)| Backend { server_id: Some(id), ..backend });
        let before = Balancer {
            vni: 0,
            ports: vec![scene::PORT.into(), BLOCKS.range],
            own_ports: vec![BLOCKS],
            ..family.balancer(&backends)
        };
        agent.program(before.clone()).await;
        let old_ids = agent.backend_ids();
        for port in [20000, 20010] {
            let frame = Datagram::new(family.client(1), (family.vip(0).ip(), port).into()).frame();
            test_run::xdp(&agent.xdp, UPLINK, &frame);
        }
        let ages = || BTreeSet::from_iter(records().iter().map(|record| record.tick()));
        let (owners, ages_before) = (|| BTreeSet::from_iter(records().iter().map(|it| it.backend())), ages());
        assert_eq!(owners(), old_ids);

        let by_address = Balancer { affinity: Affinity::Address, ..before };
        agent.program(by_address.clone()).await;
        assert!(agent.backend_ids().is_disjoint(&old_ids));
        assert_eq!((owners(), ages()), (agent.backend_ids(), ages_before));

        agent.program(Balancer { idle_timeout: Some(Duration::from_secs(1)), ..by_address }).await;
        until("the records are gone", || records().is_empty()).await;
    })
    .await;
}
