//! Applies the instructions that change an image's configuration, such as `ENV` and `CMD`, for a build or for the
//! `--change` option of commit and import.

use std::path::Path;

use bulkhead_dockerfile::{Command, ConfigChange, Dockerfile, Expander, Instruction, KeyValue};

use crate::containers::{overlay_environment, parse_signal};
use crate::error::{Error, Result};
use crate::images::{EmptyObject, Healthcheck, RunConfig};

const PROTOCOLS: [&str; 3] = ["tcp", "udp", "sctp"];
/// The most ports that one `EXPOSE` may list, which is enough for every port of each protocol.
const MAX_EXPOSED_PORTS: usize = PROTOCOLS.len() << u16::BITS;

/// Applies Dockerfile lines to `config`, as `--change` of commit and import gives them.
pub fn apply_changes(config: &mut RunConfig, changes: &[String]) -> Result<()> {
    let dockerfile = Dockerfile::parse(&changes.join("\n"))?;
    let mut editor = ConfigEditor::default();
    for statement in dockerfile.statements {
        let Instruction::Config(change) = &statement.instruction else {
            let keyword = statement.text.split_whitespace().next().unwrap_or_default();
            return Err(Error::Invalid(format!(
                "{keyword} is not a valid change command"
            )));
        };
        let expander = Expander::new(dockerfile.escape, &config.env);
        editor.apply(config, change, &expander)?;
    }
    Ok(())
}

/// Applies the changes of one stage, or of one commit, in order.
#[derive(Default)]
pub struct ConfigEditor {
    /// Whether a `CMD` has been applied. Until then `ENTRYPOINT` drops the inherited command, which was meant for
    /// another program.
    has_set_cmd: bool,
}

impl ConfigEditor {
    /// Applies one change, and returns its instruction as the image's history shows it. That text is part of a stored
    /// cache key, so its wording must not change.
    pub fn apply(
        &mut self,
        config: &mut RunConfig,
        change: &ConfigChange,
        expander: &Expander,
    ) -> Result<String> {
        Ok(match change {
            ConfigChange::Env(pairs) => {
                let entries = as_entries(&expand_pairs(pairs, expander)?);
                overlay_environment(&mut config.env, &entries);
                format!("ENV {}", entries.join(" "))
            }
            ConfigChange::Label(pairs) => {
                let labels = expand_pairs(pairs, expander)?;
                for KeyValue { key, value } in &labels {
                    config.labels.insert(key.clone(), value.clone());
                }
                format!("LABEL {}", as_entries(&labels).join(" "))
            }
            ConfigChange::Cmd(command) => {
                self.has_set_cmd = true;
                let words = command_line(command, config);
                let text = format!("CMD {}", go_quoted_list(&words));
                config.cmd = Some(words);
                text
            }
            ConfigChange::Entrypoint(command) => {
                if !self.has_set_cmd {
                    config.cmd = None;
                }
                let words = command_line(command, config);
                let text = format!("ENTRYPOINT {}", go_quoted_list(&words));
                config.entrypoint = Some(words).filter(|words| !words.is_empty());
                text
            }
            ConfigChange::Expose(ports) => {
                let ports = expander.word(ports)?;
                expose_ports(config, &ports)?;
                format!("EXPOSE {ports}")
            }
            ConfigChange::Healthcheck(check) => {
                let check = config.healthcheck.insert(Healthcheck {
                    test: check.test.clone(),
                    interval: check.interval,
                    timeout: check.timeout,
                    start_period: check.start_period,
                    start_interval: check.start_interval,
                    retries: check.retries,
                });
                format!("HEALTHCHECK {}", serde_json::json!(check))
            }
            ConfigChange::OnBuild(trigger) => {
                let triggers = config.on_build.get_or_insert_default();
                triggers.push(trigger.clone());
                format!("ONBUILD {trigger}")
            }
            ConfigChange::Shell(words) => {
                config.shell.clone_from(words);
                format!("SHELL [{}]", words.join(" "))
            }
            ConfigChange::StopSignal(signal) => {
                config.stop_signal = expander.word(signal)?;
                parse_signal(&config.stop_signal)?;
                format!("STOPSIGNAL {}", config.stop_signal)
            }
            ConfigChange::User(user) => {
                config.user = expander.word(user)?;
                format!("USER {}", config.user)
            }
            ConfigChange::Volume(words) => {
                let paths = expand_volumes(words, expander)?;
                let volumes = config.volumes.get_or_insert_default();
                volumes.extend(paths.iter().map(|path| (path.clone(), EmptyObject {})));
                format!("VOLUME [{}]", paths.join(" "))
            }
            ConfigChange::Workdir(path) => {
                let path = expander.word(path)?;
                if path.is_empty() {
                    return Err(Error::invalid("WORKDIR cannot be empty"));
                }
                config.working_dir = absolute_path(config, &path);
                format!("WORKDIR {}", config.working_dir)
            }
        })
    }
}

/// Returns the program and the arguments that run `command`. The shell form is given to the image's shell.
pub fn command_line(command: &Command, config: &RunConfig) -> Vec<String> {
    match command {
        Command::Shell(script) if script.is_empty() => Vec::new(),
        Command::Shell(script) => [config.shell(), vec![script.clone()]].concat(),
        Command::Exec(words) => words.clone(),
    }
}

/// Returns `path` as an absolute path without `.` or `..`. A relative one starts from the working directory.
pub fn absolute_path(config: &RunConfig, path: &str) -> String {
    let joined = Path::new(&config.working_dir).join(path);
    format!("/{}", bulkhead_tar::rooted(&joined).display())
}

fn expand_pairs(pairs: &[KeyValue], expander: &Expander) -> Result<Vec<KeyValue>> {
    let mut expanded = Vec::new();
    for pair in pairs {
        let key = expander.word(&pair.key)?;
        if key.is_empty() {
            return Err(Error::Invalid(format!("the name {} is blank", pair.key)));
        }
        let value = expander.word(&pair.value)?;
        expanded.push(KeyValue { key, value });
    }
    Ok(expanded)
}

/// Writes each pair as `key=value`.
fn as_entries(pairs: &[KeyValue]) -> Vec<String> {
    pairs
        .iter()
        .map(|KeyValue { key, value }| format!("{key}={value}"))
        .collect()
}

fn expand_volumes(words: &[String], expander: &Expander) -> Result<Vec<String>> {
    let mut paths = Vec::new();
    for word in words {
        paths.push(expander.word(word.trim())?);
    }
    if paths.iter().any(String::is_empty) {
        return Err(Error::invalid(
            "VOLUME specified can not be an empty string",
        ));
    }
    Ok(paths)
}

/// Adds the ports that the arguments of an `EXPOSE` list.
fn expose_ports(config: &mut RunConfig, arguments: &str) -> Result<()> {
    let mut ports = Vec::new();
    for word in arguments.split_whitespace() {
        ports.extend(parse_port_range(word)?);
        if ports.len() > MAX_EXPOSED_PORTS {
            return Err(Error::Invalid(format!(
                "EXPOSE is over the limit of {MAX_EXPOSED_PORTS} ports"
            )));
        }
    }
    for port in ports {
        config.exposed_ports.insert(port, EmptyObject {});
    }
    Ok(())
}

/// Returns each port of `80`, `8000-8010/udp` or `host:80` as `number/protocol`. The host's part is ignored.
fn parse_port_range(word: &str) -> Result<Vec<String>> {
    let in_container = word.rsplit(':').next().unwrap_or(word).to_lowercase();
    let (range, protocol) = in_container
        .split_once('/')
        .unwrap_or((&in_container, "tcp"));
    if !PROTOCOLS.contains(&protocol) {
        return Err(Error::Invalid(format!("invalid proto: {protocol}")));
    }
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let numbers = match (first.parse::<u16>(), last.parse::<u16>()) {
        (Ok(first), Ok(last)) if first <= last => first..=last,
        _ => return Err(Error::Invalid(format!("invalid containerPort: {range}"))),
    };
    Ok(numbers
        .map(|number| format!("{number}/{protocol}"))
        .collect())
}

/// Writes a list as Go's `%q` does, which is how Docker's histories have it.
fn go_quoted_list(words: &[String]) -> String {
    let quoted: Vec<_> = words.iter().map(|word| format!("{word:?}")).collect();
    format!("[{}]", quoted.join(" "))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn changed(changes: &[&str]) -> Result<Value> {
        let mut config = RunConfig {
            cmd: Some(vec!["sh".to_owned()]),
            env: vec!["A=old".to_owned()],
            ..RunConfig::default()
        };
        apply_changes(
            &mut config,
            &changes
                .iter()
                .map(|change| change.to_string())
                .collect::<Vec<_>>(),
        )?;
        Ok(json!(config))
    }

    #[test]
    fn each_setting_reaches_its_field() {
        let cases = [
            (
                &["ENV A=new B=$A", "env C two  words"][..],
                "Env",
                json!(["A=new", "B=old", "C=two  words"]),
            ),
            (
                &[r#"LABEL "a b"='$A' c=x\ y"#],
                "Labels",
                json!({"a b": "$A", "c": "x y"}),
            ),
            (
                &[r#"SHELL ["bash", "-ec"]"#, "CMD echo $A"],
                "Cmd",
                json!(["bash", "-ec", "echo $A"]),
            ),
            (
                &["CMD [not json]"],
                "Cmd",
                json!(["/bin/sh", "-c", "[not json]"]),
            ),
            (&[r#"ENTRYPOINT ["top"]"#], "Cmd", json!(null)),
            (
                &[r#"CMD ["-b"]"#, r#"ENTRYPOINT ["top"]"#],
                "Cmd",
                json!(["-b"]),
            ),
            (
                &["EXPOSE 80 7-8/UDP"],
                "ExposedPorts",
                json!({"80/tcp": {}, "7/udp": {}, "8/udp": {}}),
            ),
            (
                &["WORKDIR /a/b", "WORKDIR ../$A/"],
                "WorkingDir",
                json!("/a/old"),
            ),
            (&["VOLUME /a /$A"], "Volumes", json!({"/a": {}, "/old": {}})),
            (&["ONBUILD RUN echo $A"], "OnBuild", json!(["RUN echo $A"])),
            (
                &["HEALTHCHECK --interval=1m30s --retries=2 CMD true"],
                "Healthcheck",
                json!({"Test": ["CMD-SHELL", "true"], "Interval": 90_000_000_000_i64, "Retries": 2}),
            ),
        ];
        for (changes, field, wanted) in cases {
            assert_eq!(changed(changes).unwrap()[field], wanted, "{changes:?}");
        }
    }

    #[test]
    fn a_bad_change_is_named() {
        for (change, wanted) in [
            ("RUN true", "RUN is not a valid change command"),
            ("EXPOSE 70000", "invalid containerPort: 70000"),
            ("EXPOSE 80/http", "invalid proto: http"),
            ("STOPSIGNAL NOPE", "NOPE"),
            ("VOLUME $UNSET", "empty string"),
        ] {
            assert!(
                changed(&[change]).unwrap_err().to_string().contains(wanted),
                "{change}"
            );
        }
    }
}
