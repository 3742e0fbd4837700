//! What the instructions that touch no file do to an image's configuration.

use std::path::Path;

use bulkhead_dockerfile::{Command, Dockerfile, Expander, Instruction, Setting};

use crate::containers::{overlay_environment, parse_signal};
use crate::error::{Error, Result};
use crate::images::{Healthcheck, Present, RunConfig};

/// Every port, for each protocol.
const MAX_EXPOSED: usize = 3 << 16;

pub fn arguments(command: &Command, config: &RunConfig) -> Vec<String> {
    match command {
        Command::Shell(script) if script.is_empty() => Vec::new(),
        Command::Shell(script) => [config.shell(), vec![script.clone()]].concat(),
        Command::Exec(words) => words.clone(),
    }
}

/// `path`, from the working directory.
pub fn absolute(config: &RunConfig, path: &str) -> String {
    format!(
        "/{}",
        bulkhead_tar::rooted(&Path::new(&config.working_dir).join(path)).display()
    )
}

/// The ports of `80`, `8000-8010/udp` or `host:80`.
fn ports(text: &str) -> Result<impl Iterator<Item = String> + use<>> {
    let inner = text.rsplit(':').next().unwrap_or(text).to_lowercase();
    let (range, protocol) = inner.split_once('/').unwrap_or((&inner, "tcp"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    if !["tcp", "udp", "sctp"].contains(&protocol) {
        return Err(Error::Invalid(format!("invalid proto: {protocol}")));
    }
    let numbers = first
        .parse::<u16>()
        .ok()
        .zip(last.parse().ok())
        .filter(|(first, last)| first <= last);
    let (first, last) =
        numbers.ok_or_else(|| Error::Invalid(format!("invalid containerPort: {range}")))?;
    let protocol = protocol.to_owned();
    Ok((first..=last).map(move |number| format!("{number}/{protocol}")))
}

/// A list as Go prints it, which is how histories have it.
fn quoted(words: &[String]) -> String {
    format!(
        "[{}]",
        words
            .iter()
            .map(|word| format!("{word:?}"))
            .collect::<Vec<_>>()
            .join(" ")
    )
}

type Pairs = Vec<(String, String)>;

fn expand_pairs(pairs: &[(String, String)], expander: &Expander) -> Result<(Pairs, Vec<String>)> {
    let pair = |(name, value): &(String, String)| match expander.word(name)? {
        blank if blank.is_empty() => Err(Error::Invalid(format!("the name {name} is blank"))),
        name => Ok((name, expander.word(value)?)),
    };
    let pairs = pairs.iter().map(pair).collect::<Result<Vec<_>>>()?;
    let entries = pairs
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    Ok((pairs, entries))
}

/// Applies the settings of one stage, or of one commit.
#[derive(Default)]
pub struct Configurer {
    /// An entrypoint drops an inherited command, which was meant for another program.
    has_own_command: bool,
}

impl Configurer {
    /// Returns the instruction as a history shows it.
    pub fn apply(
        &mut self,
        config: &mut RunConfig,
        setting: &Setting,
        expander: &Expander,
    ) -> Result<String> {
        Ok(match setting {
            Setting::Env(pairs) => {
                let (_, entries) = expand_pairs(pairs, expander)?;
                overlay_environment(&mut config.env, &entries);
                format!("ENV {}", entries.join(" "))
            }
            Setting::Label(pairs) => {
                let (pairs, entries) = expand_pairs(pairs, expander)?;
                config.labels.extend(pairs);
                format!("LABEL {}", entries.join(" "))
            }
            Setting::Cmd(command) => {
                self.has_own_command = true;
                let words = arguments(command, config);
                format!("CMD {}", quoted(config.cmd.insert(words)))
            }
            Setting::Entrypoint(command) => {
                config.cmd.take_if(|_| !self.has_own_command);
                let words = arguments(command, config);
                let shown = format!("ENTRYPOINT {}", quoted(&words));
                config.entrypoint = Some(words).filter(|words| !words.is_empty());
                shown
            }
            Setting::Expose(text) => {
                let text = expander.word(text)?;
                let mut exposed = Vec::new();
                for word in text.split_whitespace() {
                    exposed.extend(ports(word)?.map(|port| (port, Present {})));
                    if exposed.len() > MAX_EXPOSED {
                        return Err(Error::Invalid(format!(
                            "EXPOSE is over the limit of {MAX_EXPOSED} ports"
                        )));
                    }
                }
                config.exposed_ports.extend(exposed);
                format!("EXPOSE {text}")
            }
            Setting::Healthcheck(check) => {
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
            Setting::OnBuild(trigger) => {
                config
                    .on_build
                    .get_or_insert_default()
                    .push(trigger.clone());
                format!("ONBUILD {trigger}")
            }
            Setting::Shell(words) => {
                config.shell.clone_from(words);
                format!("SHELL [{}]", words.join(" "))
            }
            Setting::StopSignal(signal) => {
                config.stop_signal = expander.word(signal)?;
                parse_signal(&config.stop_signal)?;
                format!("STOPSIGNAL {}", config.stop_signal)
            }
            Setting::User(user) => {
                config.user = expander.word(user)?;
                format!("USER {}", config.user)
            }
            Setting::Volume(paths) => {
                let paths = paths
                    .iter()
                    .map(|path| Ok(expander.word(path.trim())?))
                    .collect::<Result<Vec<_>>>()?;
                if paths.iter().any(String::is_empty) {
                    return Err(Error::invalid(
                        "VOLUME specified can not be an empty string",
                    ));
                }
                config
                    .volumes
                    .get_or_insert_default()
                    .extend(paths.iter().map(|path| (path.clone(), Present {})));
                format!("VOLUME [{}]", paths.join(" "))
            }
            Setting::Workdir(path) => {
                let path = Some(expander.word(path)?).filter(|path| !path.is_empty());
                config.working_dir = absolute(
                    config,
                    &path.ok_or_else(|| Error::invalid("WORKDIR cannot be empty"))?,
                );
                format!("WORKDIR {}", config.working_dir)
            }
        })
    }
}

/// Applies Dockerfile lines, as `--change` of commit and import gives them.
pub fn apply_changes(config: &mut RunConfig, changes: &[String]) -> Result<()> {
    let Dockerfile {
        escape, statements, ..
    } = Dockerfile::parse(&changes.join("\n"))?;
    let mut configurer = Configurer::default();
    for statement in statements {
        let Instruction::Set(setting) = &statement.instruction else {
            let keyword = statement.text.split_whitespace().next().unwrap_or_default();
            return Err(Error::Invalid(format!(
                "{keyword} is not a valid change command"
            )));
        };
        let expander = Expander::new(escape, &config.env);
        configurer.apply(config, setting, &expander)?;
    }
    Ok(())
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
