//! Finds the Dockerfile in a build context.

use std::io::Read;
use std::path::Path;

use bulkhead_dockerfile::MAX_SIZE;
use bulkhead_tar::EntryType;

use super::{BuildContext, ignore};
use crate::error::{Context, Error, Result};

/// The Dockerfile's name if the request gives none.
pub const DEFAULT_NAME: &str = "Dockerfile";
/// Docker falls back on this name if no file has the default one.
const LOWER_CASE_NAME: &str = "dockerfile";
pub const IGNORE_FILE: &str = ".dockerignore";

impl BuildContext {
    /// Returns the text of the Dockerfile. If `.dockerignore` excludes the Dockerfile or itself, that file is then
    /// removed from the context: clients have to send both anyway, and leave it to the daemon to drop them.
    pub fn take_dockerfile(&mut self, name: Option<&str>) -> Result<String> {
        let name = self.dockerfile_name(name.unwrap_or(DEFAULT_NAME));
        let text = self
            .read_text(name)?
            .ok_or_else(|| Error::Invalid(format!("Cannot locate specified Dockerfile: {name}")))?;
        let rules = ignore::ignore_rules(&self.read_text(IGNORE_FILE)?.unwrap_or_default());
        for name in [name, IGNORE_FILE] {
            let path = bulkhead_tar::rooted(Path::new(name));
            if ignore::is_excluded(&rules, &path) {
                self.index.remove(&path);
            }
        }
        Ok(text)
    }

    /// Returns the text of the Dockerfile, or `None` if there is none by that name.
    pub fn read_dockerfile(&self, name: &str) -> Result<Option<String>> {
        self.read_text(self.dockerfile_name(name))
    }

    fn dockerfile_name<'a>(&self, name: &'a str) -> &'a str {
        let exists = |name| self.index.find(Path::new(name)).is_some();
        if name == DEFAULT_NAME && !exists(DEFAULT_NAME) && exists(LOWER_CASE_NAME) {
            return LOWER_CASE_NAME;
        }
        name
    }

    /// Reads a file that is no larger than a Dockerfile may be. Returns `None` if `name` leads to no regular file.
    pub fn read_text(&self, name: &str) -> Result<Option<String>> {
        let node = match self.index.find(Path::new(name)) {
            Some((_, node)) if node.entry.kind == EntryType::Regular => node,
            _ => return Ok(None),
        };
        if node.entry.size > MAX_SIZE {
            return Err(Error::Invalid(format!(
                "{name} is over the limit of {MAX_SIZE} bytes"
            )));
        }
        let mut bytes = Vec::new();
        tokio::task::block_in_place(|| self.content(node).read_to_end(&mut bytes))
            .context(format_args!("read {name}"))?;
        Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
    }
}
