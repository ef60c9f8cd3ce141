//! How large the maps should be: small while no balancer needs them, and larger as they fill.

use ulb_layout::spill::TableId;
use ulb_layout::table::Geometry;

use crate::desired::{Affinity, Balancer, Balancers};
use crate::plan::Capacity;

/// The capacity of a table that no balancer needs.
pub const UNUSED: u32 = 256;
/// The least `--initial-associations`.
pub const LEAST_INITIAL: u32 = 1024;
/// A table grows to at least this, which lasts for seconds even at 50,000 new clients a second.
const LEAST_GROWN: u32 = 1 << 17;
const GROWTH_FACTOR: u32 = 4;
/// Enough for the new clients of a few seconds, at any rate that one node can take.
const LARGEST_SPILL: u32 = 1 << 19;
/// The config maps of a node with few balancers take under 1 MB, and at their full size over 40.
const SMALL_CONFIG: Capacity = Capacity { groups: 512, frontends: 1024, backends: 1024, senders: 3072 };

/// The sizes that can change while an agent runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// Each table's capacity, by [`TableId`].
    pub tables: [u32; 3],
    pub config: Capacity,
}

/// What the balancers ask of the maps. The counts are upper bounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// By [`TableId`]: whether a balancer uses the table.
    pub tables: [bool; 3],
    /// By [`TableId`]: whether a balancer that learns ids does.
    pub learning: [bool; 3],
    /// By [`TableId`]: how many entries are about to be added at once.
    pub expected: [u32; 3],
    /// Groups, frontends, backends and senders.
    counts: [usize; 4],
}

impl Demand {
    /// Asks for every map at its full size.
    pub const BOUNDLESS: Self =
        Self { tables: [true; 3], learning: [false; 3], expected: [u32::MAX; 3], counts: [1 << 20; 4] };

    pub fn of(balancers: &Balancers) -> Self {
        Tally::default().follow(balancers)
    }

    pub fn is_empty(&self) -> bool {
        self.counts == [0; 4]
    }

    /// Whether it takes at most one in `parts` of each config map.
    fn fits(&self, Capacity { groups, frontends, backends, senders }: Capacity, parts: usize) -> bool {
        let limits = [groups, frontends, backends, senders];
        self.counts.into_iter().zip(limits).all(|(count, limit)| count * parts <= limit as usize)
    }
}

/// Keeps the [`Demand`] up to date, at the cost of only the balancers that have changed.
#[derive(Default)]
pub struct Tally {
    balancers: Balancers,
    /// By [`TableId`]: how many balancers use the table, and how many of those learn ids.
    users: [usize; 3],
    learners: [usize; 3],
    counts: [usize; 4],
}

impl Tally {
    pub fn follow(&mut self, balancers: &Balancers) -> Demand {
        let before = std::mem::replace(&mut self.balancers, balancers.clone());
        for change in balancers.changes_since(&before) {
            change.new.into_iter().for_each(|new| self.count(new, |sum, part| *sum += part));
            change.old.into_iter().for_each(|old| self.count(old, |sum, part| *sum -= part));
        }
        let [tables, learning] = [self.users, self.learners].map(|counts| counts.map(|count| count > 0));
        Demand { tables, learning, expected: [0; 3], counts: self.counts }
    }

    fn count(&mut self, balancer: &Balancer, apply: impl Fn(&mut usize, usize)) {
        let (vips, ports, backends) = (balancer.vips.len(), balancer.ports.len(), balancer.backends.len());
        let counts = [vips.clamp(1, 2), vips * ports.max(1), backends, backends * ports];
        self.counts.iter_mut().zip(counts).for_each(|(sum, count)| apply(sum, count));
        apply(&mut self.users[TableId::ReplyRecords as usize], (ports > 0).into());
        for vip in balancer.vips.iter().filter(|_| ports > 0 && balancer.affinity != Affinity::None) {
            let table = associations_of(vip.address.is_ipv4()) as usize;
            apply(&mut self.users[table], 1);
            apply(&mut self.learners[table], balancer.learns_ids().into());
        }
    }
}

pub fn associations_of(is_v4: bool) -> TableId {
    if is_v4 { TableId::AssociationsV4 } else { TableId::AssociationsV6 }
}

/// The bounds that the flags set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub most: Room,
    /// The capacity that each table gets when a balancer first needs it.
    initial: [u32; 3],
}

impl Bounds {
    pub fn new(most: Room, initial_associations: Option<u32>) -> Self {
        let exact = |capacity| Geometry::for_capacity(capacity).capacity();
        let mut initial = most.tables.map(|most| initial_associations.unwrap_or(most).min(most));
        // A table has over two slots for each unit of capacity, and a node has records only for its own pods' clients.
        // So under half is enough for most nodes, even while no agent runs to grow it.
        let records = TableId::ReplyRecords as usize;
        if most.tables[records] > LEAST_GROWN {
            initial[records] = initial[records].min(most.tables[records] / 16 * 7);
        }
        Self { most: Room { tables: most.tables.map(exact), ..most }, initial: initial.map(exact) }
    }

    /// The room of a node without balancers.
    pub fn least(&self) -> Room {
        let config =
            if self.most.config.groups > SMALL_CONFIG.groups { SMALL_CONFIG } else { self.most.config };
        Room { tables: self.most.tables.map(|most| most.min(UNUSED)), config }
    }

    /// The room in which to take over from an agent that left tables and a config map of these capacities. Its
    /// balancers are not known yet, so nothing shrinks unless a flag says so.
    pub fn after(&self, tables: [u32; 3], frontends: u32) -> Room {
        let least = self.least();
        let table = |id: usize| match tables[id] {
            ..=UNUSED => least.tables[id],
            used => used.clamp(self.initial[id], self.most.tables[id]),
        };
        let config = if frontends > least.config.frontends { self.most.config } else { least.config };
        Room { tables: std::array::from_fn(table), config }
    }

    /// `room`, enlarged for the demand. The config maps grow well before they are full, so that no change has to wait.
    pub fn wanted(&self, room: Room, demand: &Demand) -> Room {
        let table = |id: usize| {
            let least = room.tables[id].max(if demand.tables[id] { self.initial[id] } else { 0 });
            self.holding(id, least, demand.expected[id])
        };
        let config = if demand.fits(room.config, 4) { room.config } else { self.most.config };
        Room { tables: std::array::from_fn(table), config }
    }

    /// `capacity`, grown until so many entries do not crowd it, or to the most.
    pub fn holding(&self, table: usize, mut capacity: u32, entries: u32) -> u32 {
        while let Some(grown) = self.grown(table, capacity).filter(|_| is_crowded(capacity, entries)) {
            capacity = grown;
        }
        capacity
    }

    /// Whether the balancers can be planned in config maps of this size. A change may need old and new ids at once.
    pub fn can_plan(&self, config: Capacity, demand: &Demand) -> bool {
        config == self.most.config || demand.fits(config, 2)
    }

    /// The capacity of the spill table with which a table gets to `target`. It is larger, since on a busy node the
    /// clients may outgrow `target` before the programs are verified.
    pub fn spill_for(&self, table: usize, target: u32) -> u32 {
        if target <= UNUSED {
            target
        } else {
            (target * GROWTH_FACTOR).clamp(LEAST_GROWN, LARGEST_SPILL).min(self.most.tables[table])
        }
    }

    /// The capacity that follows this one, for the table with this [`TableId`]. `None` at the most.
    pub fn grown(&self, table: usize, capacity: u32) -> Option<u32> {
        let most = self.most.tables[table];
        (capacity < most)
            .then(|| (capacity * GROWTH_FACTOR).max(LEAST_GROWN).max(self.initial[table]).min(most))
    }
}

/// Whether a table should grow. It evicts nobody until it holds over three times as much.
pub fn is_crowded(capacity: u32, entries: u32) -> bool {
    entries > capacity / 2
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::desired::{PortRange, Vip};

    const FULL: Capacity = Capacity { groups: 8193, frontends: 1 << 16, backends: 1 << 16, senders: 3 << 16 };
    const MOST: u32 = 1 << 20;

    fn bounds(initial: Option<u32>) -> Bounds {
        Bounds::new(Room { tables: [MOST; 3], config: FULL }, initial)
    }

    fn balancer(address: &str, affinity: Affinity) -> Arc<Balancer> {
        let vips = vec![Vip { address: address.parse().unwrap(), ingress: true }];
        Arc::new(Balancer {
            vips,
            ports: vec![PortRange { first: 7, last: 7 }],
            affinity,
            ..Balancer::default()
        })
    }

    fn named(balancers: impl IntoIterator<Item = Arc<Balancer>>) -> Balancers {
        balancers.into_iter().enumerate().map(|(number, balancer)| (number.to_string(), balancer)).collect()
    }

    #[test]
    fn a_tally_forgets_the_balancers_that_have_gone_or_changed() {
        let [v4, v6] = ["10.0.0.1", "fd00::1"].map(|address| balancer(address, Affinity::default()));
        let mut tally = Tally::default();
        for balancers in [named([v4.clone(), v6.clone()]), named([v6]), named([v4]), named([])] {
            assert_eq!(tally.follow(&balancers), Demand::of(&balancers));
        }
    }

    #[test]
    fn only_the_tables_that_a_balancer_uses_get_their_size() {
        let balancers = [balancer("10.0.0.1", Affinity::default()), balancer("fd00::1", Affinity::None)];
        let wanted = |bounds: Bounds| bounds.wanted(bounds.least(), &Demand::of(&named(balancers.clone())));
        assert_eq!(
            wanted(bounds(None)),
            Room { tables: [MOST, UNUSED, MOST / 16 * 7], config: SMALL_CONFIG }
        );
        assert_eq!(wanted(bounds(Some(16384))).tables, [16384, UNUSED, 16384]);
    }

    #[test]
    fn a_table_grows_in_steps_up_to_the_most_and_at_once_for_a_restore() {
        let bounds = bounds(Some(16384));
        let steps = std::iter::successors(Some(16384), |capacity| bounds.grown(0, *capacity));
        assert_eq!(Vec::from_iter(steps), [16384, 131_072, 524_288, MOST]);
        let demand = Demand { expected: [100_000, 0, 0], ..Demand::default() };
        assert_eq!(bounds.wanted(bounds.least(), &demand).tables, [524_288, UNUSED, UNUSED]);
    }

    #[test]
    fn a_new_agent_keeps_what_it_finds_within_its_own_bounds() {
        let found = [131_072, UNUSED, 2 * MOST];
        assert_eq!(
            bounds(Some(16384)).after(found, 1024),
            Room { tables: [131_072, UNUSED, MOST], config: SMALL_CONFIG }
        );
        assert_eq!(bounds(None).after(found, 1 << 16), Room { tables: [MOST, UNUSED, MOST], config: FULL });
    }

    #[test]
    fn the_config_maps_grow_before_a_change_has_to_wait_for_them() {
        let (bounds, one) = (bounds(None), balancer("10.0.0.1", Affinity::default()));
        let outcome = |count| {
            let demand = Demand::of(&named(std::iter::repeat_n(Arc::clone(&one), count)));
            (bounds.wanted(bounds.least(), &demand).config == FULL, bounds.can_plan(SMALL_CONFIG, &demand))
        };
        assert_eq!([128, 129, 257].map(outcome), [(false, true), (true, true), (true, false)]);
    }
}
