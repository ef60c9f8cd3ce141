//! The bytes of every message between agents.

#![forbid(unsafe_code)]

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use ulb_core::election::{Candidacy, Fitness, Heartbeat, PeerStatus};
use ulb_core::peer::codec::{Malformed, Wire};
use ulb_core::peer::{BalancerHash, Channel, Hello, MAX_MESSAGE_LENGTH, Protocol};
use ulb_core::portable::{Association, SnatMapping};
use ulb_core::replication::{Digest, Entry, MAX_BATCH, ReplicatedGroups, Request, Response};
use ulb_core::snat::RestingPort;
use ulb_layout::learned_ids::{LearnedId, LearnedIds};

fn encode(message: &impl Wire) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.put(&mut bytes);
    bytes
}

fn entry(client: &str, frontend: &str) -> Entry {
    let (client, frontend) = (client.parse().unwrap(), frontend.parse().ok());
    let association = Association {
        group: 1,
        client,
        backend: 2,
        frontend,
        tick: 3,
        established: true,
        snat: None,
        ids: Default::default(),
    };
    Entry { association, removed: false, by_home: true, renewed: false, yields: false }
}

fn heartbeats() -> [Heartbeat; 2] {
    let candidacy = Candidacy { fitness: Fitness::Reluctant, ready: true, rank: 4, term: 5, home: false };
    let status = PeerStatus {
        candidacies: [(BalancerHash(6), candidacy)].into(),
        in_step: ["né".into()].into(),
        announced: None,
    };
    [Heartbeat::Unchanged, Heartbeat::Status(status)]
}

fn responses() -> [Response; 4] {
    let entries = vec![entry("100.64.0.1:7", "203.0.113.1:8"), entry("[2001:db8::1]:9", "")];
    [Response::KeepAlive, Response::Entries(10, entries), Response::CaughtUp, Response::Overrun]
}

fn hello(channel: Channel) -> Hello {
    Hello { from: "a".into(), to: "b".into(), channel }
}

fn requests() -> [Request; 2] {
    [Request::Follow([BalancerHash(1)].into()), Request::CatchUp([BalancerHash(1)].into(), Digest::new(9, 2))]
}

fn assert_is_read<T: Wire + PartialEq + std::fmt::Debug>(message: T, hex: &str) {
    let bytes = encode(&message);
    assert_eq!(bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), hex.replace(' ', ""));
    assert_eq!(T::decode(&bytes), Ok(message));
    assert!((0..bytes.len()).all(|length| T::decode(&bytes[..length]) == Err(Malformed)));
    assert_eq!(T::decode(&[&bytes[..], &[0]].concat()), Err(Malformed));
}

/// Agents of two releases talk during an upgrade, so other bytes need another version.
#[test]
fn version_1_is_these_bytes_and_no_fewer_or_more() {
    assert_is_read(hello(Channel::Heartbeats), "01 00000001 61 00000001 62 00");
    assert_is_read(hello(Channel::Replication), "01 00000001 61 00000001 62 01");
    let of_heartbeats =
        ["01", "02 00000001 0000000000000006 01 01 00000004 00000005 00000001 00000003 6ec3a9"];
    heartbeats().into_iter().zip(of_heartbeats).for_each(|(message, hex)| assert_is_read(message, hex));
    let of_responses = [
        "01",
        "03 000000000000000a 00000002 \
         1a 0000000000000001 0000000000000002 00000003 04 64400001 0007 04 cb007101 0008 \
         0a 0000000000000001 0000000000000002 00000003 06 20010db8000000000000000000000001 0009",
        "04",
        "05",
    ];
    responses().into_iter().zip(of_responses).for_each(|(message, hex)| assert_is_read(message, hex));
    let of_requests = [
        "02 00000001 0000000000000001",
        "03 00000001 0000000000000001 0000000000000002 00000002 00000000 00000000",
    ];
    requests().into_iter().zip(of_requests).for_each(|(message, hex)| assert_is_read(message, hex));
}

#[test]
fn version_2_adds_these() {
    let yielding = Entry { by_home: false, yields: true, ..entry("100.64.0.1:7", "") };
    assert_is_read(
        Request::Revoke(vec![yielding]),
        "04 00000001 28 0000000000000001 0000000000000002 00000003 04 64400001 0007",
    );
    assert_is_read(Response::Revoking, "06");
    let (mut digest, used) = (Digest::new(1, 2), entry("100.64.0.1:7", "203.0.113.1:8").association);
    digest.add(&used, &ReplicatedGroups::default(), Protocol::V2);
    assert_is_read(Request::CatchUp([].into(), digest), "03 00000000 0000000000000002 00000001 b35c6ce8");
}

/// An agent of the first release reads them as the names of peers that it does not know.
#[test]
fn announced_addresses_are_among_the_names_of_the_peers_in_step() {
    let announcing = |addresses: &[[u8; 4]]| {
        let announced = Some(addresses.iter().map(|address| (*address).into()).collect());
        Heartbeat::Status(PeerStatus { announced, ..PeerStatus::default() })
    };
    assert_is_read(announcing(&[]), "02 00000000 00000001 00000004 7669702f");
    assert_is_read(
        announcing(&[[1, 2, 3, 4]]),
        "02 00000000 00000002 00000004 7669702f 0000000b 7669702f 312e322e332e34",
    );
}

#[test]
fn each_flag_and_level_has_its_bit() {
    for (fitness, ready, home, bytes) in
        [(Fitness::Unfit, false, true, "00 02"), (Fitness::Willing, true, false, "02 01")]
    {
        let candidacy = Candidacy { fitness, ready, home, rank: 4, term: 5 };
        assert_is_read(candidacy, &format!("{bytes} 00000004 00000005"));
    }
    let plain = Entry { by_home: false, ..entry("100.64.0.1:7", "") };
    let plain = Entry { association: Association { established: false, ..plain.association }, ..plain };
    for (entry, flags) in
        [(plain, "00"), (Entry { removed: true, ..plain }, "01"), (Entry { renewed: true, ..plain }, "04")]
    {
        assert_is_read(
            entry,
            &format!("{flags} 0000000000000001 0000000000000002 00000003 04 64400001 0007"),
        );
    }
}

/// Both ends compute these, so they belong to the format too.
#[test]
fn the_protocols_name_and_its_hashes_stay_the_same() {
    assert_eq!(Protocol::ALL.map(Protocol::name), [b"ulb-homes/3", b"ulb-homes/2", b"ulb-homes/1"]);
    let mut digest = Digest::new(9, 2);
    for client in ["100.64.0.1:7", "100.64.0.2:7", "[2001:db8::1]:9"] {
        digest.add(&entry(client, "203.0.113.1:8").association, &ReplicatedGroups::default(), Protocol::V1);
    }
    assert_is_read(
        Request::CatchUp([BalancerHash::of("uid")].into(), digest),
        "03 00000001 e2a22331486dcca0 0000000000000002 00000002 2b37f641 6095d0fb",
    );
}

#[test]
fn the_largest_messages_fit() {
    let ids = || (0..10_000).map(BalancerHash);
    let status = PeerStatus {
        candidacies: ids().map(|id| (id, Candidacy::default())).collect(),
        announced: Some(
            (0..65_536).map(|number| std::net::Ipv6Addr::from_bits(!0 - number).into()).collect(),
        ),
        ..PeerStatus::default()
    };
    let entries = vec![entry("[2001:db8::1]:9", "[2001:db8::2]:9"); MAX_BATCH];
    let catch_up = encode(&Request::CatchUp(ids().collect(), Digest::new(u64::MAX, 0)));
    for message in [encode(&Heartbeat::Status(status)), encode(&Response::Entries(0, entries)), catch_up] {
        assert!(message.len() <= MAX_MESSAGE_LENGTH);
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::with_cases(2000) })]

    #[test]
    fn a_damaged_message_is_refused_or_read_as_some_other(which in 0..9_usize, damage: Vec<(usize, u8)>) {
        let mut all = vec![encode(&hello(Channel::Replication))];
        all.extend(heartbeats().iter().map(encode));
        all.extend(responses().iter().map(encode));
        all.extend(requests().iter().map(encode));
        let (mut bytes, length) = (all[which].clone(), all[which].len());
        damage.iter().take(3).for_each(|(at, byte)| bytes[at % length] = *byte);
        assert_reads_back::<Hello>(&bytes);
        assert_reads_back::<Heartbeat>(&bytes);
        assert_reads_back::<Request>(&bytes);
        assert_reads_back::<Response>(&bytes);
    }
}

fn assert_reads_back<T: Wire + PartialEq + std::fmt::Debug>(bytes: &[u8]) {
    if let Ok(message) = T::decode(bytes) {
        assert_eq!(T::decode(&encode(&message)), Ok(message));
    }
}

#[test]
fn version_3_adds_the_snat_mapping_and_earlier_peers_get_none() {
    let (plain, groups) = (entry("100.64.0.1:7", ""), ReplicatedGroups::default());
    let snat = Some(SnatMapping { mapped: "10.0.0.200:1024".parse().unwrap(), made_at: 2 });
    let mapped = Entry { association: Association { snat, ..plain.association }, ..plain };
    let bytes = "4a 0000000000000001 0000000000000002 00000003 04 64400001 0007 04 0a0000c8 0400 00000002";
    assert_is_read(mapped.sent_in(Protocol::V3, &groups), bytes);
    assert_eq!(mapped.sent_in(Protocol::V2, &groups), plain);
    let resting =
        RestingPort { server: [10, 0, 0, 11].into(), mapped: ([10, 0, 0, 200], 1024).into(), since: 2 };
    assert_is_read(
        Response::Resting(vec![resting]),
        "07 00000001 04 0a00000b 0000 04 0a0000c8 0400 00000002",
    );
    let digests = |protocol| {
        [plain, mapped].map(|entry| {
            let mut digest = Digest::new(9, 2);
            digest.add(&entry.association, &groups, protocol);
            digest
        })
    };
    assert_eq!([Protocol::V2, Protocol::V3].map(digests).map(|[one, other]| one == other), [true, false]);
}

#[test]
fn version_3_adds_learned_ids_and_earlier_peers_get_none() {
    let (plain, groups) = (entry("100.64.0.1:7", ""), ReplicatedGroups::default());
    let ids = LearnedIds::of(
        [(0x0201, true), (0, false)].map(|(id, it)| (LearnedId::new(id).unwrap(), it)).into_iter(),
    );
    let with_ids = Entry { association: Association { ids, ..plain.association }, ..plain };
    let bytes = "8a 0000000000000001 0000000000000002 00000003 04 64400001 0007 02 01 0102000000000000 00 0000000000000000";
    assert_is_read(with_ids.sent_in(Protocol::V3, &groups), bytes);
    assert_eq!(with_ids.sent_in(Protocol::V2, &groups), plain);
    let digest = |entry: Entry, protocol| {
        let mut digest = Digest::new(9, 2);
        digest.add(&entry.association, &groups, protocol);
        digest
    };
    assert_eq!(
        [Protocol::V2, Protocol::V3].map(|it| digest(plain, it) == digest(with_ids, it)),
        [true, false]
    );
}
