//! Lists of environment variables, whose entries are `NAME=value`.

use std::collections::HashMap;

use crate::error::{Error, Result};

/// The entry that a process gets unless its image or its container sets another `PATH`.
pub const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The part of an entry before its `=`, or all of it if it has none.
pub fn variable_name(entry: &str) -> &str {
    entry.split_once('=').map_or(entry, |(name, _)| name)
}

/// Applies `changes` to `environment`. An entry replaces the one of the same name in its place, and an entry with no
/// `=` removes it.
pub fn overlay_environment(environment: &mut Vec<String>, changes: &[String]) {
    let named = |(index, entry): (usize, &String)| (variable_name(entry).to_owned(), index);
    // Where each name is in `slots`. A slot is emptied and not removed, so that these positions hold.
    let mut places: HashMap<_, _> = environment.iter().enumerate().rev().map(named).collect();
    let mut slots: Vec<_> = environment.drain(..).map(Some).collect();
    for change in changes {
        let name = variable_name(change);
        match (places.get(name), change.contains('=')) {
            (Some(&index), true) => slots[index] = Some(change.clone()),
            (Some(&index), false) => {
                slots[index] = None;
                places.remove(name);
            }
            (None, true) => {
                places.insert(name.to_owned(), slots.len());
                slots.push(Some(change.clone()));
            }
            (None, false) => {}
        }
    }
    environment.extend(slots.into_iter().flatten());
}

/// Fails if an entry has no name.
pub fn check_environment(environment: &[String]) -> Result<()> {
    match environment
        .iter()
        .find(|entry| variable_name(entry).is_empty())
    {
        Some(entry) => Err(Error::Invalid(format!(
            "invalid environment variable: {entry}"
        ))),
        None => Ok(()),
    }
}
