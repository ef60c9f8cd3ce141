//! What must hold for every combination of a frontend's and a packet's flags. The packet tests in
//! `node-agent/tests/packets` run the same code in the kernel.

#![forbid(unsafe_code)]

use ulb_decide::{
    Datapath, PacketContext, PacketFlags, Verdict, association_is_enough, place_new_client, refreshed, steer,
};
use ulb_layout::table::Value;
use ulb_layout::{Address, BackendId, DropReason, Endpoint, Flow, Frontend, FrontendFlags, FrontendId};

const NOW: u32 = 1000;
const FRONTEND: FrontendId = 7;
const OWN: BackendId = 1;
const NAMED: BackendId = 2;
const PICKED: BackendId = 3;

/// Answers yes or no to every optional question, and records what the decision changes.
#[derive(Default)]
struct Node {
    agrees: bool,
    association: Option<Value>,
    written: Vec<Value>,
    arrivals: u32,
    charges: u32,
    learned: u32,
    dropped: Vec<DropReason>,
}

impl Datapath for Node {
    fn now(&self) -> u32 {
        NOW
    }

    fn is_in_source_ranges(&mut self, _: Address) -> bool {
        self.agrees
    }

    fn has_own_flow(&mut self, _: &Flow) -> bool {
        self.agrees
    }

    fn admit_packet(&mut self, _: &mut PacketContext) -> bool {
        self.charges += 1;
        self.agrees
    }

    fn backend_by_connection_id(&mut self, _: &PacketContext) -> Option<BackendId> {
        self.agrees.then_some(NAMED)
    }

    fn association(&mut self, _: &Endpoint) -> Option<Value> {
        self.association
    }

    fn backend_by_learned_id(&mut self, _: &mut PacketContext) -> Option<BackendId> {
        self.agrees.then_some(NAMED)
    }

    fn learn_id(&mut self, _: &mut PacketContext) {
        self.learned += 1;
    }

    fn has_other_home(&mut self, _: &Endpoint, _: &mut Address) -> bool {
        !self.agrees
    }

    fn admit_new_client(&mut self) -> bool {
        self.agrees
    }

    fn pick_for_client(&mut self, _: &Endpoint) -> Option<BackendId> {
        Some(PICKED)
    }

    fn pick_for_packet(&mut self) -> Option<BackendId> {
        self.agrees.then_some(PICKED)
    }

    fn associate(&mut self, _: &Endpoint, value: Value) -> Option<BackendId> {
        self.written.push(value);
        Some(value.backend())
    }

    fn note_arrival(&mut self) {
        self.arrivals += 1;
    }

    fn count_drop(&mut self, _: &mut PacketContext, reason: DropReason) {
        self.dropped.push(reason);
    }
}

struct Case {
    frontend: Frontend,
    packet: PacketContext,
    node: Node,
    verdict: Verdict,
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (frontend, packet, node) = (self.frontend.flags, self.packet.flags, &self.node);
        write!(f, "{frontend:?}, {packet:?}, agrees: {}, {:?}", node.agrees, node.association)
    }
}

fn decide(frontend: FrontendFlags, flags: PacketFlags, agrees: bool, association: Option<Value>) -> Case {
    let frontend = Frontend { flags: frontend, ..Frontend::default() };
    let mut packet = PacketContext { flags, frontend: FRONTEND, ..PacketContext::default() };
    let mut node = Node { agrees, association, ..Node::default() };
    let verdict = match steer(&mut node, &frontend, &mut packet) {
        Verdict::Undecided => place_new_client(&mut node, &frontend, &mut packet),
        verdict => verdict,
    };
    Case { frontend, packet, node, verdict }
}

/// Each flag doubles the cases, so one that the decision does not read comes with at most one other.
fn is_worth_trying(flags: u32, unread: u32) -> bool {
    flags & unread == 0 || flags.count_ones() <= 2
}

fn frontends() -> impl Iterator<Item = FrontendFlags> {
    let unread = FrontendFlags::SERVER_INITIATED
        | FrontendFlags::TAKEN_OVER
        | FrontendFlags::PROXY_PROTOCOL
        | FrontendFlags::SNAT
        | FrontendFlags::SNAT_ADDRESS;
    let never_with_learning =
        FrontendFlags::CONNECTION_ID | FrontendFlags::PER_PACKET | FrontendFlags::OWN_PORTS;
    (0..=FrontendFlags::all().bits())
        .filter(move |flags| is_worth_trying((*flags).into(), unread.bits().into()))
        .filter_map(FrontendFlags::from_bits)
        .filter(move |it| !(it.contains(FrontendFlags::LEARNS_IDS) && it.intersects(never_with_learning)))
}

fn packets() -> impl Iterator<Item = PacketFlags> {
    let unread = (PacketFlags::HAS_REPLY_RECORD | PacketFlags::REVOKED).bits();
    (0..=PacketFlags::all().bits())
        .filter(move |flags| is_worth_trying(*flags, unread))
        .filter_map(PacketFlags::from_bits)
}

/// They are too many to keep.
fn every_case() -> impl Iterator<Item = Case> {
    let associations = [None, Some(Value::new(OWN, 1, 5, true)), Some(Value::new(OWN, FRONTEND, NOW, false))];
    let flags = frontends().flat_map(|frontend| packets().map(move |packet| (frontend, packet)));
    flags.flat_map(move |(frontend, packet)| {
        [false, true]
            .into_iter()
            .flat_map(move |agrees| associations.map(|it| decide(frontend, packet, agrees, it)))
    })
}

fn cases_where(wanted: impl Fn(&Case) -> bool) -> impl Iterator<Item = Case> {
    let mut cases = every_case().filter(wanted).peekable();
    assert!(cases.peek().is_some());
    cases
}

#[test]
fn the_fast_path_is_taken_only_where_the_full_decision_does_the_same() {
    let is_fast = |case: &Case| {
        case.node.association.is_some() && association_is_enough(&case.frontend, case.packet.flags)
    };
    for case in cases_where(is_fast) {
        assert_eq!((case.verdict, case.packet.backend), (Verdict::Forward, OWN), "{case}");
        assert_eq!(case.node.written, [refreshed(OWN, FRONTEND, NOW)], "{case}");
        assert_eq!((case.node.arrivals, case.node.charges, case.node.learned), (0, 0, 0), "{case}");
    }
}

#[test]
fn a_malformed_packet_reaches_no_backend_and_changes_no_association() {
    for case in cases_where(|case| case.packet.is(PacketFlags::MALFORMED)) {
        assert!(matches!(case.verdict, Verdict::Pass | Verdict::Drop), "{case}");
        assert_eq!((case.node.written.len(), case.node.learned), (0, 0), "{case}");
    }
}

#[test]
fn a_packet_that_another_node_or_xdp_has_seen_is_not_charged_again() {
    for case in cases_where(|case| case.packet.is(PacketFlags::FROM_TUNNEL | PacketFlags::SEEN_BY_XDP)) {
        assert_eq!(case.node.charges, 0, "{case}");
    }
}

#[test]
fn an_icmp_error_changes_no_association() {
    for case in cases_where(|case| case.packet.is(PacketFlags::ICMP_ERROR)) {
        assert_eq!((case.node.written.len(), case.node.learned), (0, 0), "{case}");
    }
}

#[test]
fn a_connection_id_never_moves_an_association() {
    for case in cases_where(|case| case.node.association.is_some() && case.packet.backend == NAMED) {
        assert_eq!(case.node.written, [], "{case}");
    }
}

#[test]
fn each_drop_is_counted_once_and_each_forwarded_packet_has_a_backend() {
    for case in every_case() {
        assert_ne!(case.verdict, Verdict::Undecided, "{case}");
        assert_eq!(case.node.dropped.len(), usize::from(case.verdict == Verdict::Drop), "{case}");
        assert!(case.verdict != Verdict::Forward || case.packet.backend != 0, "{case}");
    }
}
