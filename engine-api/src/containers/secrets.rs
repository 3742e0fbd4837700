//! A container's secret variables: those that its processes get, and those for which they get a placeholder.

use bulkhead_protocol::{TrustBundle, TrustRequest};
use bulkhead_vmm::client::Runner;
use bulkhead_vmm::secrets::{ProxiedSecrets, Secret};

use super::{Record, overlay_environment, variable_name};
use crate::error::{Context, Error, Result};
use crate::images::http_client::host_authorities;
use crate::policy::SecretVariables;

/// The longest value of a secret that goes into a header. Servers take no longer ones.
const MAX_PROXIED_LENGTH: usize = 16 << 10;
/// Where the guest has the files that [`TRUST_VARIABLES`] name. `/dev` is in memory, so they become part of no image.
const TRUST_DIRECTORY: &str = "/dev/bulkhead";
/// The variables that tell clients whom to trust, each with whether its file replaces the client's own authorities. They are
/// those of OpenSSL, Go and httpx; of curl; of git; of requests and pip; and of Node.
const TRUST_VARIABLES: [(&str, bool); 5] = [
    ("SSL_CERT_FILE", true),
    ("CURL_CA_BUNDLE", true),
    ("GIT_SSL_CAINFO", true),
    ("REQUESTS_CA_BUNDLE", true),
    ("NODE_EXTRA_CA_CERTS", false),
];

/// The environment variables that policy calls secret. They are kept out of `config`, so that inspect and the database
/// never have them.
#[derive(Clone)]
pub enum Secrets {
    None,
    Variables(SecretVariables),
    /// It runs a build step, which gets its secrets as mounts.
    Mounted,
    /// They could not be read back when the daemon started, so no process can be started in the container.
    Unreadable(Error),
}

fn trust_path(variable: &str) -> String {
    format!("{TRUST_DIRECTORY}/{variable}.pem")
}

fn check_fits_header(name: &str, value: &str) -> Result<()> {
    let fault = if value.len() > MAX_PROXIED_LENGTH {
        format!("is longer than {MAX_PROXIED_LENGTH} bytes")
    } else if value.contains(char::is_control) {
        "has a line break or another control character".to_owned()
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!(
        "the value of {name} {fault}, so secret-hosts cannot put it in a header"
    )))
}

impl Record {
    pub fn has_secrets(&self) -> bool {
        !matches!(self.secrets, Secrets::None)
    }

    /// The secrets that stay outside its VM, if it has any.
    pub(super) fn proxied_secrets(&self) -> Option<&ProxiedSecrets> {
        match &self.secrets {
            Secrets::Variables(variables) => variables.proxied.as_ref(),
            _ => None,
        }
    }

    /// Moves the variables that policy calls secret out of `config`.
    pub(super) fn extract_secrets(&mut self) -> Result<()> {
        let is_secret = |entry: &mut String| self.policy.is_secret(variable_name(entry));
        let mut environment: Vec<_> = self.config.env.extract_if(.., is_secret).collect();
        if environment.is_empty() {
            return Ok(());
        }
        let mut secrets = Vec::new();
        for (name, hosts) in &self.policy.secret_hosts {
            let last = environment
                .extract_if(.., |entry| variable_name(entry) == name)
                .last();
            match last.as_ref().and_then(|entry| entry.split_once('=')) {
                Some((_, value)) if !value.is_empty() => {
                    check_fits_header(name, value)?;
                    let secret = Secret::new(name.clone(), value.to_owned(), hosts.clone())
                        .context("make a placeholder")?;
                    environment.push(format!("{name}={}", secret.placeholder));
                    secrets.push(secret);
                }
                _ => environment.extend(last),
            }
        }
        let proxied = (!secrets.is_empty())
            .then(|| ProxiedSecrets::new(secrets))
            .transpose();
        self.secrets = Secrets::Variables(SecretVariables {
            environment,
            proxied: proxied.context("make the container's certificate authority")?,
        });
        Ok(())
    }

    /// Returns a warning for each name in the container's own `secret-hosts` that none of its variables has. The variable
    /// that was meant is then in the VM.
    pub(super) fn warnings_about_secrets(&self) -> Vec<String> {
        let label = self.config.labels.get("bulkhead.secret-hosts");
        let is_labelled = |name: &&String| {
            let mut entries = label.iter().flat_map(|list| list.split(','));
            entries.any(|entry| entry.trim().starts_with(&format!("{name}@")))
        };
        let secrets = || {
            self.proxied_secrets()
                .into_iter()
                .flat_map(|proxied| &proxied.secrets)
        };
        (self.policy.secret_hosts.keys().filter(is_labelled))
            .filter(|name| secrets().all(|secret| secret.name != **name))
            .map(|name| format!("bulkhead.secret-hosts names {name}, which has no value in the container's environment"))
            .collect()
    }

    /// Adds what a process gets for the secrets to its `environment`.
    pub(super) fn add_secrets(&self, environment: &mut Vec<String>) -> Result<()> {
        match &self.secrets {
            Secrets::None | Secrets::Mounted => {}
            Secrets::Variables(variables) => {
                overlay_environment(environment, &variables.environment)
            }
            Secrets::Unreadable(error) => return Err(error.clone()),
        }
        if self.proxied_secrets().is_some() {
            let entries = TRUST_VARIABLES.map(|(name, _)| format!("{name}={}", trust_path(name)));
            overlay_environment(environment, &entries);
        }
        Ok(())
    }

    /// Returns an exec's variables with placeholders for the secrets, since its client may have repeated the container's.
    /// A new value for a name in `secret-hosts` is refused: it would enter the VM.
    pub(super) fn hide_proxied_secrets(&self, given: &[String]) -> Result<Vec<String>> {
        let secrets = self.proxied_secrets().map_or(&[][..], |all| &all.secrets);
        let hide = |entry: &String| {
            let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
            match secrets
                .iter()
                .find(|one| value == one.value || value == one.placeholder)
            {
                Some(secret) => Ok(format!("{name}={}", secret.placeholder)),
                None if self.policy.secret_hosts.contains_key(name) && !value.is_empty() => {
                    let reason = format!(
                        "an exec cannot give {name} a new value; create a new container for that"
                    );
                    Err(Error::refused("secret-hosts", reason))
                }
                None => Ok(entry.clone()),
            }
        };
        given.iter().map(hide).collect()
    }

    /// Describes the files by which the container's clients trust its authority, if it has one.
    pub(super) fn trust_request(&self) -> Option<TrustRequest> {
        let bundle = |(name, needs_system): (&str, bool)| TrustBundle {
            path: trust_path(name),
            base: self.variable(name).map(str::to_owned),
            needs_system,
        };
        Some(TrustRequest {
            authority: self.proxied_secrets()?.certificate().to_owned(),
            bundles: TRUST_VARIABLES.map(bundle).into(),
            fallback: host_authorities(),
        })
    }

    /// Gives the container's `runner` the secrets that it is to put into requests.
    pub(super) async fn start_secret_proxy(&self, runner: &Runner) -> Result<()> {
        if let Some(secrets) = self.proxied_secrets() {
            runner
                .proxy_secrets(secrets.clone(), host_authorities())
                .await?;
        }
        Ok(())
    }
}
