//! Which file server has each share of a VM's containers.
//!
//! A server's jail cannot be widened, so a container that brings new shares brings a server of its own. A share that
//! the VM has already is used again, since unix sockets and shared mappings work only within one file in the guest.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_protocol::{Failure, Reply, Slot};
use serde::{Deserialize, Serialize};

use crate::files::{Rules, ServerNumber};

/// What makes two containers' shares the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShareIdentity {
    /// The device of the share's root, on the host.
    pub device: u64,
    /// Its inode number there.
    pub inode: u64,
    /// How it is served.
    pub rules: Rules,
    /// The container's user, who owns the host user's files in a bind.
    pub user: String,
}

impl ShareIdentity {
    /// Whether a container that asks for `wanted` can have this share. The guest can make a writable one read-only.
    fn serves(&self, wanted: &Self) -> bool {
        let rules = Rules {
            read_only: self.rules.read_only && wanted.rules.read_only,
            ..wanted.rules
        };
        (self.device, self.inode, self.rules) == (wanted.device, wanted.inode, rules)
            && (rules.is_volume || self.user == wanted.user)
    }
}

/// Where the guest finds the shares that a container has asked for.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShareClaim {
    /// For each, its server and its position there.
    pub places: Vec<(ServerNumber, u8)>,
    /// The server that has to be started for those that the VM lacks, if there are any.
    pub new_server: Option<ServerNumber>,
}

struct Server {
    shares: Vec<ShareIdentity>,
    users: BTreeSet<Slot>,
}

/// The file servers of one VM.
#[derive(Default)]
pub struct Shares {
    servers: BTreeMap<ServerNumber, Server>,
    last_number: ServerNumber,
}

impl Shares {
    /// Finds or makes a place for each share of the container in `slot`.
    pub fn claim(&mut self, slot: Slot, wanted: Vec<ShareIdentity>) -> Reply<ShareClaim> {
        let is_free =
            |new: &ServerNumber| self.servers.keys().all(|old| old.index() != new.index());
        let number = (self.last_number.successors().find(is_free))
            .ok_or_else(|| Failure::other("the VM can have no more file servers"))?;
        let mut shares = Vec::new();
        let mut places = Vec::new();
        for share in wanted {
            let existing = self.servers.iter_mut().find_map(|(number, server)| {
                let position = server
                    .shares
                    .iter()
                    .position(|other| other.serves(&share))?;
                server.users.insert(slot);
                Some((*number, position))
            });
            let (server, position) = existing.unwrap_or_else(|| {
                shares.push(share);
                (number, shares.len() - 1)
            });
            places.push((server, position.try_into().map_err(Failure::other)?));
        }
        let new_server = (!shares.is_empty()).then_some(number);
        if new_server.is_some() {
            self.last_number = number;
            let users = [slot].into();
            self.servers.insert(number, Server { shares, users });
        }
        Ok(ShareClaim { places, new_server })
    }

    /// Notes that the container in `slot` has left, and returns the servers that no other needs.
    pub fn release(&mut self, slot: Slot) -> Vec<ServerNumber> {
        let is_unused = |_: &ServerNumber, server: &mut Server| {
            server.users.remove(&slot) && server.users.is_empty()
        };
        let unused = self.servers.extract_if(.., is_unused);
        unused.map(|(number, _)| number).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn volume(inode: u64, read_only: bool) -> ShareIdentity {
        ShareIdentity {
            device: 1,
            inode,
            rules: Rules {
                read_only,
                is_volume: true,
                is_consistent: false,
            },
            user: inode.to_string(),
        }
    }

    #[test]
    fn a_share_is_used_again_unless_that_would_take_away_writing() {
        let [first, second] = [1, 2].map(ServerNumber);
        let joiner = Slot::further().next().unwrap();
        let mut shares = Shares::default();
        shares
            .claim(Slot::FIRST, vec![volume(7, false), volume(8, true)])
            .unwrap();
        let claim = shares
            .claim(joiner, vec![volume(8, false), volume(7, true)])
            .unwrap();
        assert_eq!(claim.places, [(second, 0), (first, 0)]);
        assert_eq!(claim.new_server, Some(second));
        assert_eq!(shares.release(Slot::FIRST), []);
        assert_eq!(shares.release(joiner), [first, second]);
    }

    #[test]
    fn servers_that_come_and_go_never_get_the_index_of_one_that_stays() {
        let joiner = Slot::further().next().unwrap();
        let mut shares = Shares::default();
        shares.claim(Slot::FIRST, vec![volume(1, false)]).unwrap();
        for _ in 0..100 {
            let claim = shares.claim(joiner, vec![volume(2, false)]).unwrap();
            assert_ne!(
                claim.new_server.unwrap().index(),
                ServerNumber::FIRST.index()
            );
            shares.release(joiner);
        }
    }
}
