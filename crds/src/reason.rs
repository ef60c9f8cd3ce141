//! The reasons of false conditions and of warning Events. A true condition's reason is its own type.

/// Users' alerts and scripts match on these names, so they are public.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
pub enum FaultReason {
    #[strum(serialize = "AddressInUse")]
    AddressInUse,
    #[strum(serialize = "AgentsTooOld")]
    AgentsTooOld,
    #[strum(serialize = "AllFailing")]
    AllFailing,
    #[strum(serialize = "BadAnnotation")]
    BadAnnotation,
    #[strum(serialize = "Conflict")]
    Conflict,
    #[strum(serialize = "Failed")]
    Failed,
    #[strum(serialize = "Invalid")]
    Invalid,
    #[strum(serialize = "NoAddresses")]
    NoAddresses,
    #[strum(serialize = "NoBackends")]
    NoBackends,
    #[strum(serialize = "NoBackendsForFamily")]
    NoBackendsForFamily,
    #[strum(serialize = "NoIngressNodes")]
    NoIngressNodes,
    #[strum(serialize = "NoNodes")]
    NoNodes,
    #[strum(serialize = "NoPassword")]
    NoPassword,
    #[strum(serialize = "NoPeers")]
    NoPeers,
    #[strum(serialize = "NoPool")]
    NoPool,
    #[strum(serialize = "NoServerId")]
    NoServerId,
    #[strum(serialize = "NodeSilent")]
    NodeSilent,
    #[strum(serialize = "NotAccepted")]
    NotAccepted,
    #[strum(serialize = "NotAnnounced")]
    NotAnnounced,
    #[strum(serialize = "NotGranted")]
    NotGranted,
    #[strum(serialize = "OneServerId")]
    OneServerId,
    #[strum(serialize = "OutsidePool")]
    OutsidePool,
    #[strum(serialize = "PacketsMayBeLost")]
    PacketsMayBeLost,
    #[strum(serialize = "Pending")]
    Pending,
    #[strum(serialize = "PoolFull")]
    PoolFull,
    #[strum(serialize = "PortNotFound")]
    PortNotFound,
    #[strum(serialize = "ReservedAddress")]
    ReservedAddress,
    #[strum(serialize = "ReservedPort")]
    ReservedPort,
    #[strum(serialize = "RoutesHeldBack")]
    RoutesHeldBack,
    #[strum(serialize = "ServerIdTooLong")]
    ServerIdTooLong,
    #[strum(serialize = "ServiceNotFound")]
    ServiceNotFound,
    #[strum(serialize = "SessionDown")]
    SessionDown,
    #[strum(serialize = "SharedServerId")]
    SharedServerId,
    #[strum(serialize = "SomeFailing")]
    SomeFailing,
    #[strum(serialize = "TcpNotServed")]
    TcpNotServed,
    #[strum(serialize = "TooFewPorts")]
    TooFewPorts,
    #[strum(serialize = "TooManyBalancers")]
    TooManyBalancers,
    #[strum(serialize = "TooManyPeers")]
    TooManyPeers,
    #[strum(serialize = "TooManyPods")]
    TooManyPods,
    #[strum(serialize = "WrongSource")]
    WrongSource,
}

impl FaultReason {
    pub fn name(self) -> &'static str {
        self.into()
    }
}
