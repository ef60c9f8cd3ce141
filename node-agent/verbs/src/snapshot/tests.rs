use super::*;
use crate::archive::Entry;

const VIP: &str = "203.0.113.10:5683";

fn backend(balancer: &str, identity: &str) -> Option<SavedBackend> {
    Some(SavedBackend {
        namespace: "default".into(),
        balancer: balancer.into(),
        balancer_uid: format!("uid-{balancer}"),
        identity: identity.into(),
        digest: u64::MAX,
        name: identity.into(),
        address: [10, 0, 0, 1].into(),
        node: None,
    })
}

fn record(client: &str, backend: u32, tick: u32) -> Record {
    Record {
        client: client.parse().unwrap(),
        backend,
        vip: 1,
        tick,
        established: tick > 100,
        snat: None,
        ids: Default::default(),
    }
}

/// Two saves, and the length of the first.
fn file() -> (Vec<u8>, usize) {
    let mut writer = SnapshotWriter::start(Vec::new()).unwrap();
    for (number, (balancer, identity)) in
        (1..).zip([("coap", "a"), ("coap", "b"), ("coap", "c"), ("dns", "d")])
    {
        writer.name_backend(number, backend(balancer, identity));
    }
    writer.number_vip(VIP.parse().unwrap());
    for (client, backend) in
        [("192.0.2.1:1", 1), ("[2001:db8::2]:2", 1), ("192.0.2.3:3", 3), ("192.0.2.1:1", 4)]
    {
        writer.add(&record(client, backend, 100)).unwrap();
    }
    assert!(writer.end_save(110).unwrap());
    let first = writer.out().len();
    assert!(!writer.end_save(115).unwrap() && writer.out().len() == first);
    writer.add(&record("192.0.2.1:1", 2, 118)).unwrap();
    writer.name_backend(3, None);
    assert!(writer.end_save(120 + LAG).unwrap());
    assert_eq!(writer.length(), writer.out().len() as u64);
    (writer.out().clone(), first)
}

fn backends_of(file: &SnapshotFile, name: &str) -> String {
    file.entries(None, Some(name)).unwrap().map(|entry| entry.backend).collect()
}

#[test]
fn a_later_save_replaces_a_clients_backend_and_ends_a_removed_backends_clients() {
    let file = SnapshotFile::parse(file().0).unwrap();
    let entry = |client: &str, backend: &str, idle_seconds, established| Entry {
        client: client.parse().unwrap(),
        backend: backend.into(),
        vip: VIP.parse().ok(),
        idle_seconds,
        established,
        snat: None,
        learned_ids: Vec::new(),
    };
    let expected = [entry("192.0.2.1:1", "b", 2, true), entry("[2001:db8::2]:2", "a", 20, false)];
    assert_eq!(Vec::from_iter(file.entries(Some("default"), Some("coap")).unwrap()), expected);
    assert_eq!((backends_of(&file, "default/dns"), &file.damage), ("d".into(), &None));
    let refusal = file.entries(None, None).err().unwrap().to_string();
    assert!(refusal.ends_with("[default/coap, default/dns]"), "{refusal}");
}

#[test]
fn a_record_keeps_its_snat_mapping_and_its_ids_in_both_families() {
    let held = [("01", false), ("02", true), ("00", false)];
    let ids = crate::HeldId::collect(&held.map(|(id, contested)| crate::HeldId { id: id.into(), contested }));
    let mut bytes = Vec::new();
    let records = [("192.0.2.1:1", "10.0.0.200:2000"), ("[2001:db8::2]:2", "[fd00::200]:65535")].map(
        |(client, mapped)| Record {
            snat: Some((mapped.parse().unwrap(), 90)),
            ids,
            ..record(client, 1, 100)
        },
    );
    records.iter().for_each(|record| record.put(&mut bytes));
    let mut input = &bytes[..];
    assert_eq!(([(); 2].map(|()| Record::take(&mut input).unwrap()), input.len()), (records, 0));
}

#[test]
fn damage_at_any_byte_costs_that_save_and_no_earlier_one() {
    let (whole, first) = file();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x10;
        for damaged in [flipped, whole[..at].to_vec()].into_iter().filter(|it| it.len() != first) {
            match SnapshotFile::parse(damaged) {
                Ok(file) => {
                    assert!(at >= first && file.damage.is_some() && backends_of(&file, "coap") == "aac")
                }
                Err(error) => assert!(at < first, "at {at}: {error}"),
            }
        }
    }
}

#[test]
fn a_later_version_is_refused_with_the_remedy() {
    let mut later = file().0;
    later[MAGIC.len()] = b'2';
    let refusal = SnapshotFile::parse(later).unwrap_err().to_string();
    assert_eq!(refusal, "it has version 2, and this release reads 1: upgrade ulb");
}

/// Every later release must read these bytes.
#[test]
fn version_1_stays_readable() {
    let stored = include_str!("version-1.hex").replace('\n', "");
    let stored = data_encoding::HEXLOWER.decode(stored.as_bytes()).unwrap();
    assert_eq!(stored, file().0, "{}", data_encoding::HEXLOWER.encode(&file().0));
    assert_eq!(backends_of(&SnapshotFile::parse(stored).unwrap(), "coap"), "ba");
}
