//! Parses the text of one statement into an [`Instruction`].

use crate::expand::Expander;
use crate::flags::Flags;
use crate::lines::Lines;
use crate::words::split;
use crate::{
    ArgDeclaration, Base, Command, ConfigChange, Copy, Error, Healthcheck, Heredoc, Instruction,
    KeyValue, Mount, Result, Run,
};

/// The shortest duration, other than zero, that Docker takes for a health check: one millisecond.
const MIN_DURATION_NANOS: i64 = 1_000_000;

impl Instruction {
    /// Parses a statement whose continued lines have been joined. The lines of its heredocs are taken from `lines`.
    pub(crate) fn parse(text: &str, lines: &mut Lines) -> Result<Self> {
        let escape = lines.escape;
        let (keyword, rest) = split_first_word(text);
        let keyword = keyword.to_uppercase();
        let (mut flags, arguments) = Flags::parse(rest, escape);
        let required = || match arguments {
            "" => Err(Error(format!("{keyword} requires at least one argument"))),
            given => Ok(given),
        };
        let instruction = match keyword.as_str() {
            "FROM" => Self::From(parse_from(arguments, &mut flags)?),
            "ARG" => Self::Arg(parse_arg(required()?, escape)?),
            "MAINTAINER" => Self::Maintainer(required()?.to_owned()),
            "RUN" => Self::Run(parse_run(required()?, &mut flags, lines)?),
            "COPY" | "ADD" => Self::Copy(parse_copy(&keyword, arguments, &mut flags, lines)?),
            other => Self::Config(match other {
                "ENV" => ConfigChange::Env(parse_pairs(&keyword, required()?, escape)?),
                "LABEL" => ConfigChange::Label(parse_pairs(&keyword, required()?, escape)?),
                "CMD" => ConfigChange::Cmd(parse_command(arguments)?),
                "ENTRYPOINT" => ConfigChange::Entrypoint(parse_command(arguments)?),
                "EXPOSE" => ConfigChange::Expose(required()?.to_owned()),
                "HEALTHCHECK" => {
                    ConfigChange::Healthcheck(parse_healthcheck(required()?, &mut flags)?)
                }
                "ONBUILD" => ConfigChange::OnBuild(parse_onbuild(required()?, lines)?),
                "SHELL" => ConfigChange::Shell(parse_shell(required()?)?),
                "STOPSIGNAL" => ConfigChange::StopSignal(required()?.to_owned()),
                "USER" => ConfigChange::User(required()?.to_owned()),
                "VOLUME" => ConfigChange::Volume(parse_list(required()?)?),
                "WORKDIR" => ConfigChange::Workdir(required()?.to_owned()),
                _ => return Err(Error(format!("unknown instruction: {keyword}"))),
            }),
        };
        flags.finish()?;
        Ok(instruction)
    }
}

/// Returns the first word, and what follows the spaces after it.
fn split_first_word(text: &str) -> (&str, &str) {
    match text.split_once(char::is_whitespace) {
        Some((word, rest)) => (word, rest.trim_start()),
        None => (text, ""),
    }
}

/// Parses a JSON array of strings, which a comment may follow. Returns `None` for anything that is not a JSON array,
/// such as `[ -e file ] && true`, so that the caller takes it as plain text.
fn parse_json_list(text: &str) -> Result<Option<Vec<String>>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Vec<serde_json::Value>>();
    let Some(Ok(items)) = values.next() else {
        return Ok(None);
    };
    let after = text[values.byte_offset()..].trim_start();
    if !after.is_empty() && !after.starts_with('#') {
        return Ok(None);
    }
    let mut strings = Vec::new();
    for item in items {
        let serde_json::Value::String(string) = item else {
            return Err(Error::new(
                "when using JSON array syntax, arrays must be comprised of strings only",
            ));
        };
        strings.push(string);
    }
    Ok(Some(strings))
}

/// Parses a JSON array, or else words with spaces between them.
fn parse_list(text: &str) -> Result<Vec<String>> {
    Ok(match parse_json_list(text)? {
        Some(words) => words,
        None => text.split_whitespace().map(str::to_owned).collect(),
    })
}

fn parse_command(text: &str) -> Result<Command> {
    Ok(match parse_json_list(text)? {
        Some(words) => Command::Exec(words),
        None => Command::Shell(text.to_owned()),
    })
}

fn parse_shell(text: &str) -> Result<Vec<String>> {
    match parse_json_list(text)? {
        Some(words) if !words.is_empty() => Ok(words),
        _ => Err(Error::new(
            "SHELL requires the arguments to be in JSON form",
        )),
    }
}

/// Parses the arguments of `ENV` or `LABEL`: any number of `key=value`, or the older form, one `key value`.
fn parse_pairs(keyword: &str, text: &str, escape: char) -> Result<Vec<KeyValue>> {
    let pair = |key: &str, value: &str| KeyValue {
        key: key.to_owned(),
        value: value.to_owned(),
    };
    let words = split(text, escape);
    if !words.first().is_some_and(|first| first.contains('=')) {
        return match split_first_word(text) {
            (_, "") => Err(Error(format!("{keyword} must have two arguments"))),
            (key, value) => Ok(vec![pair(key, value)]),
        };
    }
    let parse_word = |word: &str| match word.split_once('=') {
        Some(("", _)) => Err(Error(format!("{keyword} names can not be blank"))),
        Some((key, value)) => Ok(pair(key, value)),
        None => Err(Error(format!(
            "Syntax error - can't find = in {word:?}. Must be of the form: name=value"
        ))),
    };
    words.into_iter().map(parse_word).collect()
}

fn parse_arg(text: &str, escape: char) -> Result<Vec<ArgDeclaration>> {
    let mut declarations = Vec::new();
    for word in split(text, escape) {
        let (name, default) = match word.split_once('=') {
            Some(("", _)) => return Err(Error::new("ARG names can not be blank")),
            Some((name, default)) => (name, Some(default.to_owned())),
            None => (word, None),
        };
        let name = name.to_owned();
        declarations.push(ArgDeclaration { name, default });
    }
    Ok(declarations)
}

fn parse_from(text: &str, flags: &mut Flags) -> Result<Base> {
    let (image, name) = match text.split_whitespace().collect::<Vec<_>>()[..] {
        [image] => (image, None),
        [image, word, name] if word.eq_ignore_ascii_case("as") => {
            (image, Some(name.to_lowercase()))
        }
        _ => return Err(Error::new("FROM requires either one or three arguments")),
    };
    if let Some(name) = &name
        && !is_valid_stage_name(name)
    {
        return Err(Error(format!(
            "invalid name for build stage: {name:?}, name can't start with a number or contain symbols"
        )));
    }
    Ok(Base {
        image: image.to_owned(),
        platform: flags.take("platform")?,
        name,
    })
}

fn is_valid_stage_name(name: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    name.starts_with(|first: char| first.is_ascii_alphabetic()) && name.chars().all(is_allowed)
}

fn parse_run(text: &str, flags: &mut Flags, lines: &mut Lines) -> Result<Run> {
    let network = flags.take("network")?.filter(|mode| mode != "default");
    if let Some(mode) = network
        .as_deref()
        .filter(|mode| !["none", "host"].contains(mode))
    {
        return Err(Error(format!(
            "invalid network mode {mode:?}: it must be default, none or host"
        )));
    }
    let mounts = flags.take_all("mount")?;
    // A mount with a variable in it can be checked only when its step runs.
    for word in mounts.iter().filter(|word| !word.contains('$')) {
        Mount::parse(&Expander::new(lines.escape, &[]).word(word)?)?;
    }
    let mut is_script = false;
    let command = match parse_json_list(text)? {
        Some(words) if words.is_empty() => {
            return Err(Error::new("RUN requires at least one argument"));
        }
        Some(words) => Command::Exec(words),
        None => match &lines.take_heredocs(text)?[..] {
            // A heredoc with no command around it is itself the script.
            [only] if only.opener == text => {
                is_script = only.content.starts_with("#!");
                Command::Shell(only.content.clone())
            }
            // Otherwise the shell reads the heredocs, and does with them as the command says.
            heredocs => Command::Shell(with_heredocs(text, heredocs)),
        },
    };
    Ok(Run {
        command,
        is_script,
        network,
        mounts,
    })
}

/// Returns `line` followed by the lines of its heredocs, each with the line that ends it.
fn with_heredocs(line: &str, heredocs: &[Heredoc]) -> String {
    let mut text = line.to_owned();
    for heredoc in heredocs {
        text.extend(["\n", &heredoc.content, &heredoc.name]);
    }
    text
}

fn parse_copy(keyword: &str, text: &str, flags: &mut Flags, lines: &mut Lines) -> Result<Copy> {
    let heredocs = match parse_json_list(text)? {
        Some(_) => Vec::new(),
        None => lines.take_heredocs(text)?,
    };
    let opens_heredoc = |word: &str| heredocs.iter().any(|heredoc| heredoc.opener == word);
    let mut sources = parse_list(text)?;
    let destination = match sources.pop() {
        Some(destination) if !sources.is_empty() => destination,
        _ => {
            return Err(Error(format!(
                "{keyword} requires at least two arguments: the sources and a destination"
            )));
        }
    };
    if opens_heredoc(&destination) {
        return Err(Error(format!(
            "{keyword} cannot accept a heredoc as a destination"
        )));
    }
    // In `<< NAME`, the name would count as a source of its own.
    if heredocs
        .iter()
        .any(|heredoc| heredoc.opener.ends_with(['<', '-']))
    {
        return Err(Error(format!(
            "{keyword} takes no space between << and the heredoc's name"
        )));
    }
    sources.retain(|source| !opens_heredoc(source));

    // `--link` changes only what BuildKit can cache. The image has the same files without it.
    flags.ignore("link")?;
    let mut copy = Copy {
        is_add: keyword == "ADD",
        sources,
        heredocs,
        destination,
        ..Copy::default()
    };
    if copy.is_add {
        copy.checksum = flags.take("checksum")?;
        copy.keeps_git_directory = flags.take_boolean("keep-git-dir")?.unwrap_or(false);
        copy.unpacks = flags.take_boolean("unpack")?;
    } else {
        copy.keeps_parents = flags.take_boolean("parents")?.unwrap_or(false);
        copy.from = flags.take("from")?;
    }
    copy.excludes = flags.take_all("exclude")?;
    copy.owner = flags.take("chown")?;
    copy.mode = flags.take("chmod")?;
    Ok(copy)
}

fn parse_healthcheck(text: &str, flags: &mut Flags) -> Result<Healthcheck> {
    let (kind, rest) = split_first_word(text);
    let test = match (kind.to_uppercase().as_str(), parse_command(rest)?) {
        ("NONE", _) if rest.is_empty() => {
            return Ok(Healthcheck {
                test: vec!["NONE".to_owned()],
                ..Healthcheck::default()
            });
        }
        ("NONE", _) => return Err(Error::new("HEALTHCHECK NONE takes no arguments")),
        ("CMD", Command::Shell(script)) if !script.is_empty() => {
            vec!["CMD-SHELL".to_owned(), script]
        }
        ("CMD", Command::Exec(words)) if !words.is_empty() => {
            [vec!["CMD".to_owned()], words].concat()
        }
        ("CMD", _) => return Err(Error::new("Missing command after HEALTHCHECK CMD")),
        (other, _) => {
            return Err(Error(format!(
                "Unknown type {other:?} in HEALTHCHECK (try CMD)"
            )));
        }
    };
    Ok(Healthcheck {
        test,
        retries: take_retries(flags)?.into(),
        interval: take_duration(flags, "interval")?,
        timeout: take_duration(flags, "timeout")?,
        start_period: take_duration(flags, "start-period")?,
        start_interval: take_duration(flags, "start-interval")?,
    })
}

/// Returns the value of `--retries`, or zero if it was not given.
fn take_retries(flags: &mut Flags) -> Result<u32> {
    let Some(text) = flags.take("retries")? else {
        return Ok(0);
    };
    text.parse().map_err(|_| {
        Error(format!(
            "--retries must be a number that is not negative, not {text:?}"
        ))
    })
}

/// Returns the value of a flag such as `--interval=1m30s` in nanoseconds, or zero if it was not given.
fn take_duration(flags: &mut Flags, name: &str) -> Result<i64> {
    // Zero alone needs no unit.
    let Some(text) = flags.take(name)?.filter(|text| text != "0") else {
        return Ok(0);
    };
    let parsed = text
        .trim_matches(['"', '\''])
        .parse::<jiff::SignedDuration>();
    match parsed.map(|duration| i64::try_from(duration.as_nanos())) {
        Ok(Ok(nanos @ (0 | MIN_DURATION_NANOS..))) => Ok(nanos),
        _ => Err(Error(format!(
            "--{name} must be a duration of at least 1ms, such as 30s, not {text:?}"
        ))),
    }
}

/// Returns the trigger's text with its heredocs. The image keeps that, and each build that starts from it parses it.
fn parse_onbuild(text: &str, lines: &mut Lines) -> Result<String> {
    let (keyword, rest) = split_first_word(text);
    match keyword.to_uppercase().as_str() {
        "ONBUILD" => Err(Error::new(
            "Chaining ONBUILD via `ONBUILD ONBUILD` isn't allowed",
        )),
        keyword @ ("FROM" | "MAINTAINER") => Err(Error(format!(
            "{keyword} isn't allowed as an ONBUILD trigger"
        ))),
        "RUN" | "COPY" | "ADD" => Ok(with_heredocs(text, &lines.take_heredocs(rest)?)),
        _ => Ok(text.to_owned()),
    }
}
