//! The versions of the protocol between agents.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    /// An entry's tick is rounded up to the end of its period, and digests leave the frontend out.
    V1,
    /// Ticks are exact, digests cover the frontend, reply records can be revoked, and there is presence.
    V2,
    /// Entries and digests have SNAT mappings and learned ids, and a catch-up has the resting ports.
    V3,
}

impl Protocol {
    /// The preferred one first.
    pub const ALL: [Self; 3] = [Self::V3, Self::V2, Self::V1];

    /// As a TLS application protocol.
    pub fn name(self) -> &'static [u8] {
        match self {
            Self::V1 => b"ulb-homes/1",
            Self::V2 => b"ulb-homes/2",
            Self::V3 => b"ulb-homes/3",
        }
    }

    pub fn named(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.name() == name)
    }
}
