//! Bounds the connections whose key is not known yet. Any pod that is masqueraded can make such a
//! one, so a newcomer never waits: an older one makes room for it.

use std::collections::VecDeque;
use std::net::IpAddr;

use tokio::sync::oneshot;

const MOST: usize = 512;
const MOST_OF_ONE_ADDRESS: usize = 16;

/// Oldest first.
#[derive(Default)]
pub struct Strangers(VecDeque<(IpAddr, oneshot::Sender<()>)>);

impl Strangers {
    /// The result resolves when the connection must make room. Dropping it frees the place.
    pub fn admit(&mut self, from: IpAddr) -> oneshot::Receiver<()> {
        self.0.retain(|(_, place)| !place.is_closed());
        let alike: Vec<_> = (0..self.0.len()).filter(|index| self.0[*index].0 == from).collect();
        if alike.len() == MOST_OF_ONE_ADDRESS {
            self.0.remove(alike[0]);
        } else if self.0.len() == MOST {
            self.0.pop_front();
        }
        let (place, ousted) = oneshot::channel();
        self.0.push_back((from, place));
        ousted
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    /// Admits one from each address in turn, and returns the indexes of those that keep their place.
    fn kept(strangers: &mut Strangers, addresses: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let admit = |address| strangers.admit(Ipv4Addr::from_bits(address as u32).into());
        let mut all: Vec<_> = addresses.into_iter().map(admit).collect();
        (0..all.len()).filter(|index| all[*index].try_recv() == Err(TryRecvError::Empty)).collect()
    }

    #[test]
    fn idle_connections_from_one_address_oust_only_each_other() {
        let addresses = [1].into_iter().chain([2; 1000]);
        let expected: Vec<_> = [0].into_iter().chain(1001 - MOST_OF_ONE_ADDRESS..1001).collect();
        assert_eq!(kept(&mut Strangers::default(), addresses), expected);
    }

    #[test]
    fn all_addresses_together_are_bounded_too() {
        assert_eq!(kept(&mut Strangers::default(), 0..MOST + 2), Vec::from_iter(2..MOST + 2));
    }

    #[test]
    fn a_finished_handshake_takes_no_room() {
        let (mut strangers, address) = (Strangers::default(), Ipv4Addr::LOCALHOST.into());
        let mut slow = strangers.admit(address);
        (0..MOST).for_each(|_| drop(strangers.admit(address)));
        assert_eq!(slow.try_recv(), Err(TryRecvError::Empty));
    }
}
