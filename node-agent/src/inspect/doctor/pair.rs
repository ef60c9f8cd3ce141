//! Whether the other hosts of a pair are there, and have this one's config.

use ulb_verbs::answers::{Check, Finding};

use crate::pair::PeerState;

pub fn peer((peer, state): (&String, &PeerState)) -> Finding {
    match state {
        PeerState::Agrees => Check::Peers.ok(format!("{peer} has the same config")),
        PeerState::Differs(how) => {
            Check::Peers.warning(format!("{peer} {how}"), "give both the same file and peers")
        }
        PeerState::Refuses(why) => Check::Peers
            .fault(format!("can't talk to {peer}: {why}"), "do as that says, and restart the agent"),
        PeerState::OutOfTouch(why) => Check::Peers.warning(
            format!("{peer} is out of touch: {why}"),
            "see that its agent runs with this host as a --peer, and that firewalls admit the hand-off port",
        ),
    }
}
