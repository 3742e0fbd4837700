//! Build arguments (`ARG` and `--build-arg`): their values, and which of them each step can see.
//!
//! An `environment` here is the list of `NAME=value` entries in the configuration of the image that is being built.

use std::collections::{BTreeMap, BTreeSet};

use bulkhead_dockerfile::{ArgDeclaration, Expander, Instruction};

use super::{Build, BuildRequest};
use crate::containers::variable_name;
use crate::error::{Error, Result};
use crate::images::Platform;

/// These arguments, in upper or lower case, reach `RUN` without an `ARG`. They then stay out of the cache's keys and
/// the image's history.
const PROXY_ARGS: [&str; 5] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "FTP_PROXY",
    "NO_PROXY",
    "ALL_PROXY",
];
/// The most bytes that the values in one scope may add up to.
const MAX_BYTES: usize = 4 << 20;

/// Arguments' values by their names.
pub type Values = BTreeMap<String, String>;

/// The arguments of one build, as they stand at its current step.
#[derive(Clone)]
pub struct BuildArgs {
    /// The Dockerfile's escape character.
    escape: char,
    /// The values that the request gives. They take effect where an `ARG` declares them.
    requested: Values,
    /// The arguments that `FROM` sees: the predefined ones, and those declared before the first `FROM`.
    global: Values,
    /// The arguments that the current stage has declared.
    stage: Values,
    /// The names that any `ARG` so far has declared, with or without a value.
    declared: BTreeSet<String>,
}

impl BuildArgs {
    pub fn new(request: &BuildRequest, escape: char) -> Self {
        let host = Platform::host();
        let target = request.platform.as_ref().unwrap_or(&host);
        let mut global = platform_args("BUILD", &host);
        global.extend(platform_args("TARGET", target));
        Self {
            escape,
            requested: request.arguments.clone(),
            global,
            stage: Values::new(),
            declared: BTreeSet::new(),
        }
    }

    /// Declares the arguments of an `ARG` that comes before the first `FROM`.
    pub fn declare_global(&mut self, instruction: &Instruction) -> Result<()> {
        let Instruction::Arg(declarations) = instruction else {
            return Ok(());
        };
        for ArgDeclaration { name, default } in declarations {
            let default = match default {
                Some(word) => Some(self.expander_for_from().word(word)?),
                None => None,
            };
            if let Some(value) = self.resolve(name, default) {
                self.global.insert(name.clone(), value);
            }
            check_size(&self.global)?;
        }
        Ok(())
    }

    /// Predefines `TARGETSTAGE`, the name of the stage that the build is for.
    pub fn set_target_stage(&mut self, name: Option<&str>) {
        let name = name.unwrap_or("default").to_owned();
        self.global.insert("TARGETSTAGE".to_owned(), name);
    }

    /// Replaces the arguments of the last stage with those that the next one inherits.
    pub fn begin_stage(&mut self, inherited: Values) {
        self.stage = inherited;
    }

    /// Returns the arguments that the current stage has declared.
    pub fn of_stage(&self) -> Values {
        self.stage.clone()
    }

    /// Declares an argument in the current stage. Returns the declaration as the image's history shows it, which is
    /// without the request's value.
    pub fn declare(
        &mut self,
        ArgDeclaration { name, default }: &ArgDeclaration,
        environment: &[String],
    ) -> Result<String> {
        let default = match default {
            Some(word) => Some(self.expander_for_step(environment).word(word)?),
            None => None,
        };
        let history_text = match &default {
            Some(value) => format!("{name}={value}"),
            None => name.clone(),
        };
        if let Some(value) = self.resolve(name, default) {
            self.stage.insert(name.clone(), value);
        }
        check_size(&self.stage)?;
        Ok(history_text)
    }

    /// Marks `name` as declared, and returns its value: the request's, or else the default, or else the global one.
    fn resolve(&mut self, name: &str, default: Option<String>) -> Option<String> {
        self.declared.insert(name.to_owned());
        let requested = self.requested.get(name).cloned();
        requested
            .or(default)
            .or_else(|| self.global.get(name).cloned())
    }

    /// Returns an expander with the variables that `FROM` sees.
    pub fn expander_for_from(&self) -> Expander {
        Expander::new(self.escape, &entries_not_in(&[], &self.global))
    }

    /// Returns an expander with the variables that a step within a stage sees.
    pub fn expander_for_step(&self, environment: &[String]) -> Expander {
        let variables = [
            environment,
            &self.stage_entries(environment),
            &self.proxy_entries(environment),
        ];
        Expander::new(self.escape, &variables.concat())
    }

    /// Returns the stage's arguments, which `RUN` gets beside `environment`. They are part of its cache key.
    pub fn stage_entries(&self, environment: &[String]) -> Vec<String> {
        entries_not_in(environment, &self.stage)
    }

    /// Returns the undeclared proxy arguments, which `RUN` gets too. They are not part of its cache key.
    pub fn proxy_entries(&self, environment: &[String]) -> Vec<String> {
        let proxies = self
            .requested
            .iter()
            .filter(|(name, _)| is_proxy(name) && !self.stage.contains_key(*name));
        entries_not_in(environment, proxies)
    }

    /// Returns the names that the request gives and no `ARG` has declared.
    pub fn unused(&self) -> Vec<&str> {
        self.requested
            .keys()
            .filter(|name| !is_proxy(name) && !self.declared.contains(*name))
            .map(String::as_str)
            .collect()
    }
}

impl Build {
    /// Returns the request's proxy arguments, as `NAME=value` entries.
    pub(super) fn proxy_variables(&self) -> Vec<String> {
        let arguments = self.request.arguments.iter();
        entries_not_in(&[], arguments.filter(|(name, _)| is_proxy(name)))
    }
}

/// Returns the predefined arguments that describe a platform, such as `TARGETARCH` for the prefix `TARGET`.
fn platform_args(prefix: &str, platform: &Platform) -> Values {
    Values::from([
        (format!("{prefix}PLATFORM"), platform.to_string()),
        (format!("{prefix}OS"), platform.os.clone()),
        (format!("{prefix}ARCH"), platform.architecture.clone()),
        (format!("{prefix}VARIANT"), platform.variant.clone()),
    ])
}

fn is_proxy(name: &str) -> bool {
    PROXY_ARGS
        .iter()
        .any(|proxy| name == *proxy || name == proxy.to_lowercase())
}

fn check_size(values: &Values) -> Result<()> {
    if values.values().map(String::len).sum::<usize>() > MAX_BYTES {
        return Err(Error::Invalid(format!(
            "the build's arguments are over the limit of {MAX_BYTES} bytes"
        )));
    }
    Ok(())
}

/// Writes `values` as `NAME=value` entries, but for those that a variable of the same name in `environment` hides.
fn entries_not_in<'a>(
    environment: &[String],
    values: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> Vec<String> {
    let hidden: BTreeSet<_> = environment
        .iter()
        .map(|entry| variable_name(entry))
        .collect();
    values
        .into_iter()
        .filter(|(name, _)| !hidden.contains(name.as_str()))
        .map(|(name, value)| format!("{name}={value}"))
        .collect()
}
