//! The sessions that are open. A build's calls come on another connection than its session, and name that by its id.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::sync::watch;

use super::session::Session;
use crate::audit::Who;
use crate::error::{Error, Result};

/// How long a build waits for its session, which the client opens at the same time.
const SESSION_TIMEOUT: Duration = Duration::from_secs(30);

/// The sessions by their owners and ids. With the owner in the key, no container can use a session of the host's or of
/// another container, even if it learns the id.
static SESSIONS: LazyLock<watch::Sender<BTreeMap<Key, Arc<Session>>>> =
    LazyLock::new(watch::Sender::default);

type Key = (String, String);

/// Names the user or the container that a client is.
pub fn owner(who: &Who) -> String {
    match who {
        Who::Client { uid, .. } => format!("user {uid}"),
        Who::Remote { subject, .. } => format!("certificate {subject}"),
        Who::Guest { container } => format!("container {container}"),
    }
}

/// Keeps a session findable until it is dropped.
pub struct Registration(Key);

/// Returns `None` if the client has a session with this id already.
pub fn register(who: &Who, id: String, session: Session) -> Option<Registration> {
    let key = (owner(who), id);
    let is_new = SESSIONS.send_if_modified(|sessions| {
        !sessions.contains_key(&key) && sessions.insert(key.clone(), Arc::new(session)).is_none()
    });
    is_new.then(|| Registration(key))
}

impl Drop for Registration {
    fn drop(&mut self) {
        SESSIONS.send_modify(|sessions| drop(sessions.remove(&self.0)));
    }
}

/// Waits for the client's session with this id.
pub async fn find(who: &Who, id: &str) -> Result<Arc<Session>> {
    let key = (owner(who), id.to_owned());
    let mut sessions = SESSIONS.subscribe();
    let opened = sessions.wait_for(|sessions| sessions.contains_key(&key));
    match tokio::time::timeout(SESSION_TIMEOUT, opened).await {
        Ok(Ok(sessions)) => Ok(sessions[&key].clone()),
        _ => Err(Error::Invalid(format!("no active session for {id:?}"))),
    }
}
