//! Build arguments, and which of them a step can see.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_dockerfile::{Expander, Instruction};

use super::BuildRequest;
use crate::containers::variable_name;
use crate::error::{Error, Result};
use crate::images::Platform;

/// In either case, these reach `RUN` without an `ARG`. They then stay out of the cache's keys and the history.
const PROXIES: [&str; 5] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "FTP_PROXY",
    "NO_PROXY",
    "ALL_PROXY",
];
const MAX_BYTES: usize = 4 << 20;

type Values = BTreeMap<String, String>;

pub struct Variables {
    escape: char,
    /// By the request.
    given: Values,
    /// Declared before the first `FROM`.
    global: Values,
    /// Declared in this stage.
    local: Values,
    declared: BTreeSet<String>,
}

fn is_proxy(name: &str) -> bool {
    PROXIES
        .iter()
        .any(|proxy| name == *proxy || name == proxy.to_lowercase())
}

fn entry((name, value): (&String, &String)) -> String {
    format!("{name}={value}")
}

fn check_size(values: &Values) -> Result<()> {
    if values.values().map(String::len).sum::<usize>() > MAX_BYTES {
        return Err(Error::Invalid(format!(
            "the build's arguments are over the limit of {MAX_BYTES} bytes"
        )));
    }
    Ok(())
}

/// An image's own variable hides an argument of the same name.
fn unless_in<'a>(
    environment: &[String],
    values: impl Iterator<Item = (&'a String, &'a String)>,
) -> Vec<String> {
    let own: BTreeSet<_> = environment.iter().map(|own| variable_name(own)).collect();
    values
        .filter(|(name, _)| !own.contains(name.as_str()))
        .map(entry)
        .collect()
}

impl Variables {
    pub fn new(request: &BuildRequest, escape: char) -> Self {
        let (host, mut global) = (Platform::host(), Values::new());
        for (role, platform) in [
            ("BUILD", &host),
            ("TARGET", request.platform.as_ref().unwrap_or(&host)),
        ] {
            let Platform {
                os,
                architecture,
                variant,
            } = platform;
            let parts = [
                ("PLATFORM", &platform.to_string()),
                ("OS", os),
                ("ARCH", architecture),
                ("VARIANT", variant),
            ];
            global.extend(parts.map(|(part, value)| (format!("{role}{part}"), value.clone())));
        }
        Self {
            escape,
            given: request.arguments.clone(),
            global,
            local: Values::new(),
            declared: BTreeSet::new(),
        }
    }

    /// The value that an `ARG` gives `name`.
    fn consume(&mut self, name: &str, default: Option<String>) -> Option<(String, String)> {
        self.declared.insert(name.to_owned());
        let value = self
            .given
            .get(name)
            .cloned()
            .or(default)
            .or_else(|| self.global.get(name).cloned());
        Some((name.to_owned(), value?))
    }

    pub fn declare_global(&mut self, instruction: &Instruction) -> Result<()> {
        if let Instruction::Arg(declarations) = instruction {
            for (name, default) in declarations {
                let default = default
                    .as_ref()
                    .map(|word| self.for_base().word(word))
                    .transpose()?;
                let declared = self.consume(name, default);
                self.global.extend(declared);
                check_size(&self.global)?;
            }
        }
        Ok(())
    }

    pub fn begin_stage(&mut self) {
        self.local.clear();
    }

    /// Returns the declaration as a history shows it, which is without the request's value.
    pub fn declare(
        &mut self,
        name: &str,
        default: Option<&str>,
        environment: &[String],
    ) -> Result<String> {
        let default = default
            .map(|word| self.for_step(environment).word(word))
            .transpose()?;
        let shown = default
            .as_ref()
            .map_or_else(|| name.to_owned(), |value| format!("{name}={value}"));
        let declared = self.consume(name, default);
        self.local.extend(declared);
        check_size(&self.local).map(|()| shown)
    }

    pub fn for_base(&self) -> Expander {
        Expander::new(
            self.escape,
            &self.global.iter().map(entry).collect::<Vec<_>>(),
        )
    }

    pub fn for_step(&self, environment: &[String]) -> Expander {
        let variables = [
            environment,
            &self.arguments(environment),
            &self.proxies(environment),
        ]
        .concat();
        Expander::new(self.escape, &variables)
    }

    /// What `RUN` gets beside the image's `environment`, and depends on.
    pub fn arguments(&self, environment: &[String]) -> Vec<String> {
        unless_in(environment, self.local.iter())
    }

    /// What it gets too, but does not depend on.
    pub fn proxies(&self, environment: &[String]) -> Vec<String> {
        unless_in(
            environment,
            self.given
                .iter()
                .filter(|(name, _)| is_proxy(name) && !self.local.contains_key(*name)),
        )
    }

    pub fn unused(&self) -> Vec<&str> {
        self.given
            .keys()
            .filter(|name| !is_proxy(name) && !self.declared.contains(*name))
            .map(String::as_str)
            .collect()
    }
}
