//! What the gateway's threads note of a guest's traffic: the addresses that allowed names have given it, what it was
//! refused, and when it last had a visitor.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::lock;

/// Programs keep an address long past its time to live, so a grant lasts until newer ones need its place.
const MAX_GRANTS: usize = 4096;
const REPORT_WINDOW: Duration = Duration::from_secs(10);
const MAX_REPORTS: usize = 10;

/// An address, and one port or all.
type Grant = (Ipv4Addr, Option<u16>);

#[derive(Default)]
pub struct Monitor {
    grants: Mutex<HashMap<Grant, Instant>>,
    reporter: OnceLock<Box<dyn Fn(String) + Send + Sync>>,
    reported: Mutex<Vec<(Instant, String)>>,
    /// The visits under way, and when one last ended.
    visits: Mutex<(usize, Option<Instant>)>,
}

/// Lasts as long as an inbound connection.
pub struct Visit(Arc<Monitor>);

impl Drop for Visit {
    fn drop(&mut self) {
        let mut visits = lock(&self.0.visits);
        *visits = (visits.0 - 1, Some(Instant::now()));
    }
}

impl Monitor {
    pub fn grant(&self, grant: Grant) {
        let mut grants = lock(&self.grants);
        grants.insert(grant, Instant::now());
        if grants.len() > MAX_GRANTS
            && let Some((&oldest, _)) = grants.iter().min_by_key(|(_, given)| **given)
        {
            grants.remove(&oldest);
        }
    }

    pub fn is_granted(&self, address: Ipv4Addr, port: Option<u16>) -> bool {
        let grants = lock(&self.grants);
        grants.contains_key(&(address, port)) || grants.contains_key(&(address, None))
    }

    pub fn report_to(&self, reporter: impl Fn(String) + Send + Sync + 'static) {
        let _ = self.reporter.set(Box::new(reporter));
    }

    pub fn note_refusal(&self, destination: String) {
        let mut reported = lock(&self.reported);
        reported.retain(|(time, _)| time.elapsed() < REPORT_WINDOW);
        if reported.len() < MAX_REPORTS
            && reported.iter().all(|(_, earlier)| *earlier != destination)
        {
            reported.push((Instant::now(), destination.clone()));
            self.reporter
                .get()
                .into_iter()
                .for_each(|report| report(destination.clone()));
        }
    }

    pub fn visit(self: &Arc<Self>) -> Visit {
        lock(&self.visits).0 += 1;
        Visit(self.clone())
    }

    pub fn note_packet(&self) {
        lock(&self.visits).1 = Some(Instant::now());
    }

    /// `None` if there has been no visitor.
    pub fn quiet_for(&self) -> Option<Duration> {
        match *lock(&self.visits) {
            (0, last) => last.map(|last| last.elapsed()),
            _ => Some(Duration::ZERO),
        }
    }
}
