//! The clients of published UDP ports, which share their listener's socket.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Instant;

use mio::Token;

use super::packet::FlowKey;

const MAX_CLIENTS: usize = 4096;

/// The listener, and the client's real address.
pub type Client = (Token, SocketAddr);

#[derive(Default)]
pub struct UdpClients {
    keys: HashMap<Client, FlowKey>,
    clients: HashMap<FlowKey, (Client, Instant)>,
}

impl UdpClients {
    pub fn key_of(&self, client: Client) -> Option<FlowKey> {
        self.keys.get(&client).copied()
    }

    pub fn client_of(&self, key: FlowKey) -> Option<Client> {
        self.clients.get(&key).map(|(client, _)| *client)
    }

    /// The client that has been quiet for longest makes room.
    pub fn note(&mut self, client: Client, key: FlowKey) {
        self.keys.insert(client, key);
        self.clients.insert(key, (client, Instant::now()));
        if self.clients.len() > MAX_CLIENTS
            && let Some((&key, &(client, _))) =
                self.clients.iter().min_by_key(|(_, (_, heard))| *heard)
        {
            self.keys.remove(&client);
            self.clients.remove(&key);
        }
    }
}
