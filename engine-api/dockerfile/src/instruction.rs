//! Reads one instruction.

use crate::lines::Lines;
use crate::words::split;
use crate::{Base, Command, Copy, Error, Healthcheck, Instruction, Result, Run, Setting};

/// The first word, and what follows it.
fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace)
        .map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// The flags that come before an instruction's arguments. Each is taken by whoever knows it.
struct Flags<'a>(Vec<(&'a str, Option<&'a str>)>);

impl<'a> Flags<'a> {
    fn split_off(mut rest: &'a str, escape: char) -> (Self, &'a str) {
        let mut flags = Vec::new();
        for word in split(rest, escape) {
            let Some(flag) = word.strip_prefix("--") else {
                break;
            };
            rest = rest[word.len()..].trim_start();
            if flag.is_empty() {
                break;
            }
            flags.push(
                flag.split_once('=')
                    .map_or((flag, None), |(name, value)| (name, Some(value))),
            );
        }
        (Self(flags), rest)
    }

    fn remove(&mut self, name: &str) -> Result<Option<Option<&'a str>>> {
        match self
            .0
            .extract_if(.., |(given, _)| *given == name)
            .collect::<Vec<_>>()[..]
        {
            [] => Ok(None),
            [(_, value)] => Ok(Some(value)),
            _ => Err(Error(format!("duplicate flag specified: {name}"))),
        }
    }

    fn take(&mut self, name: &str) -> Result<Option<String>> {
        let missing = || Error(format!("missing a value on flag: {name}"));
        self.remove(name)?
            .map(|value| value.map(str::to_owned).ok_or_else(missing))
            .transpose()
    }

    fn finish(self) -> Result<()> {
        match self.0.first() {
            None => Ok(()),
            Some((
                name @ ("mount" | "security" | "device" | "parents" | "exclude" | "keep-git-dir"
                | "unpack"),
                _,
            )) => Err(Error(format!(
                "the --{name} option requires BuildKit, which Bulkhead does not have"
            ))),
            Some((name, _)) => Err(Error(format!("unknown flag: {name}"))),
        }
    }
}

/// The strings of a JSON array, which a comment may follow. What is not JSON at all is taken as plain text.
fn json_list(text: &str) -> Result<Option<Vec<String>>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Vec<serde_json::Value>>();
    let (Some(Ok(items)), None | Some('#')) = (
        values.next(),
        text[values.byte_offset()..].trim_start().chars().next(),
    ) else {
        return Ok(None);
    };
    let strings: Option<_> = items
        .iter()
        .map(|item| item.as_str().map(str::to_owned))
        .collect();
    strings.map(Some).ok_or_else(|| {
        Error::new("when using JSON array syntax, arrays must be comprised of strings only")
    })
}

fn list(text: &str) -> Result<Vec<String>> {
    Ok(json_list(text)?.unwrap_or_else(|| text.split_whitespace().map(str::to_owned).collect()))
}

fn command(text: &str) -> Result<Command> {
    Ok(json_list(text)?.map_or_else(|| Command::Shell(text.to_owned()), Command::Exec))
}

fn pairs(keyword: &str, text: &str, escape: char) -> Result<Vec<(String, String)>> {
    let words = split(text, escape);
    if !words.first().is_some_and(|first| first.contains('=')) {
        return match first_word(text) {
            (_, "") => Err(Error(format!("{keyword} must have two arguments"))),
            (name, value) => Ok(vec![(name.to_owned(), value.to_owned())]),
        };
    }
    let pair = |word: &str| match word.split_once('=') {
        Some(("", _)) => Err(Error(format!("{keyword} names can not be blank"))),
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => Err(Error(format!(
            "Syntax error - can't find = in {word:?}. Must be of the form: name=value"
        ))),
    };
    words.into_iter().map(pair).collect()
}

fn declaration(word: &str) -> Result<(String, Option<String>)> {
    match word.split_once('=') {
        Some(("", _)) => Err(Error::new("ARG names can not be blank")),
        Some((name, default)) => Ok((name.to_owned(), Some(default.to_owned()))),
        None => Ok((word.to_owned(), None)),
    }
}

fn base(text: &str, flags: &mut Flags) -> Result<Base> {
    let (image, name) = match text.split_whitespace().collect::<Vec<_>>()[..] {
        [image] => (image, None),
        [image, word, name] if word.eq_ignore_ascii_case("as") => {
            (image, Some(name.to_lowercase()))
        }
        _ => {
            return Err(Error::new("FROM requires either one or three arguments"));
        }
    };
    let is_fit = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name
                .chars()
                .all(|found| found.is_ascii_alphanumeric() || "-_.".contains(found))
    };
    if let Some(name) = name.as_ref().filter(|name| !is_fit(name)) {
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

/// A heredoc alone is the script. Otherwise the shell is given the heredocs, to do with as the command says.
fn run(text: &str, flags: &mut Flags, lines: &mut Lines) -> Result<Run> {
    let is_offline = match flags.take("network")?.as_deref() {
        None | Some("default") => false,
        Some("none") => true,
        Some(other) => {
            return Err(Error(format!(
                "Bulkhead does not support RUN --network={other}, only default and none"
            )));
        }
    };
    let (command, is_script) = match command(text)? {
        Command::Shell(line) => match &lines.heredocs(text)?[..] {
            [] => (Command::Shell(line), false),
            [only] if only.opener == text => (
                Command::Shell(only.content.clone()),
                only.content.starts_with("#!"),
            ),
            heredocs => {
                let bodies = heredocs
                    .iter()
                    .flat_map(|heredoc| ["\n", &heredoc.content, &heredoc.name]);
                (Command::Shell(line + &bodies.collect::<String>()), false)
            }
        },
        Command::Exec(words) if words.is_empty() => {
            return Err(Error::new("RUN requires at least one argument"));
        }
        exec => (exec, false),
    };
    Ok(Run {
        command,
        is_script,
        is_offline,
    })
}

fn copy(keyword: &str, text: &str, flags: &mut Flags, lines: &mut Lines) -> Result<Copy> {
    let heredocs = if json_list(text)?.is_some() {
        Vec::new()
    } else {
        lines.heredocs(text)?
    };
    let mut sources = list(text)?;
    let destination = sources.pop().filter(|_| !sources.is_empty());
    let destination = destination.ok_or_else(|| {
        Error(format!(
            "{keyword} requires at least two arguments: the sources and a destination"
        ))
    })?;
    if heredocs.iter().any(|heredoc| heredoc.opener == destination) {
        return Err(Error(format!(
            "{keyword} cannot accept a heredoc as a destination"
        )));
    }
    if heredocs
        .iter()
        .any(|heredoc| !heredoc.opener.ends_with(|last| last != '<' && last != '-'))
    {
        return Err(Error(format!(
            "{keyword} takes no space between << and the heredoc's name"
        )));
    }
    sources.retain(|source| !heredocs.iter().any(|heredoc| heredoc.opener == *source));
    // It is about what BuildKit can cache, and gives the same files without.
    flags.remove("link")?;
    let is_add = keyword == "ADD";
    let (from, checksum) = if is_add {
        (None, flags.take("checksum")?)
    } else {
        (flags.take("from")?, None)
    };
    Ok(Copy {
        is_add,
        from,
        owner: flags.take("chown")?,
        mode: flags.take("chmod")?,
        checksum,
        sources,
        heredocs,
        destination,
    })
}

fn nanoseconds(flags: &mut Flags, name: &str) -> Result<i64> {
    let Some(text) = flags.take(name)?.filter(|text| text != "0") else {
        return Ok(0);
    };
    let parsed = text
        .trim_matches(['"', '\''])
        .parse::<jiff::SignedDuration>()
        .ok();
    let nanoseconds = parsed.and_then(|duration| i64::try_from(duration.as_nanos()).ok());
    nanoseconds
        .filter(|nanoseconds| *nanoseconds == 0 || *nanoseconds >= 1_000_000)
        .ok_or_else(|| {
            Error(format!(
                "--{name} must be a duration of at least 1ms, such as 30s, not {text:?}"
            ))
        })
}

fn healthcheck(text: &str, flags: &mut Flags) -> Result<Healthcheck> {
    let (kind, rest) = first_word(text);
    let test = match (kind.to_uppercase().as_str(), command(rest)?) {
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
    let retries = flags.take("retries")?.map_or(Ok(0), |text| {
        text.parse::<u32>().map_err(|_| {
            Error(format!(
                "--retries must be a number that is not negative, not {text:?}"
            ))
        })
    })?;
    Ok(Healthcheck {
        test,
        interval: nanoseconds(flags, "interval")?,
        timeout: nanoseconds(flags, "timeout")?,
        start_period: nanoseconds(flags, "start-period")?,
        start_interval: nanoseconds(flags, "start-interval")?,
        retries: retries.into(),
    })
}

/// The text that the image keeps, to be parsed again by the build that starts from it.
fn trigger(text: &str, lines: &mut Lines) -> Result<String> {
    let (keyword, rest) = first_word(text);
    let mut kept = text.to_owned();
    match keyword.to_uppercase().as_str() {
        "ONBUILD" => {
            return Err(Error::new(
                "Chaining ONBUILD via `ONBUILD ONBUILD` isn't allowed",
            ));
        }
        keyword @ ("FROM" | "MAINTAINER") => {
            return Err(Error(format!(
                "{keyword} isn't allowed as an ONBUILD trigger"
            )));
        }
        "RUN" | "COPY" | "ADD" => kept.extend(
            lines
                .heredocs(rest)?
                .iter()
                .flat_map(|heredoc| ["\n", &heredoc.content, &heredoc.name]),
        ),
        _ => {}
    }
    Ok(kept)
}

impl Instruction {
    /// Takes the lines of any heredocs from `lines`.
    pub(crate) fn parse(text: &str, lines: &mut Lines) -> Result<Self> {
        let ((keyword, rest), escape) = (first_word(text), lines.escape);
        let (keyword, (mut flags, rest)) = (keyword.to_uppercase(), Flags::split_off(rest, escape));
        let needed = || {
            Some(rest)
                .filter(|rest| !rest.is_empty())
                .ok_or_else(|| Error(format!("{keyword} requires at least one argument")))
        };
        let instruction = match keyword.as_str() {
            "FROM" => Self::From(base(rest, &mut flags)?),
            "ARG" => Self::Arg(
                split(needed()?, escape)
                    .into_iter()
                    .map(declaration)
                    .collect::<Result<_>>()?,
            ),
            "MAINTAINER" => Self::Maintainer(needed()?.to_owned()),
            "RUN" => Self::Run(run(needed()?, &mut flags, lines)?),
            "COPY" | "ADD" => Self::Copy(copy(&keyword, rest, &mut flags, lines)?),
            "ENV" => Self::Set(Setting::Env(pairs(&keyword, needed()?, escape)?)),
            "LABEL" => Self::Set(Setting::Label(pairs(&keyword, needed()?, escape)?)),
            "CMD" => Self::Set(Setting::Cmd(command(rest)?)),
            "ENTRYPOINT" => Self::Set(Setting::Entrypoint(command(rest)?)),
            "EXPOSE" => Self::Set(Setting::Expose(needed()?.to_owned())),
            "HEALTHCHECK" => Self::Set(Setting::Healthcheck(healthcheck(needed()?, &mut flags)?)),
            "ONBUILD" => Self::Set(Setting::OnBuild(trigger(needed()?, lines)?)),
            "SHELL" => {
                let words = json_list(needed()?)?.filter(|words| !words.is_empty());
                Self::Set(Setting::Shell(words.ok_or_else(|| {
                    Error::new("SHELL requires the arguments to be in JSON form")
                })?))
            }
            "STOPSIGNAL" => Self::Set(Setting::StopSignal(needed()?.to_owned())),
            "USER" => Self::Set(Setting::User(needed()?.to_owned())),
            "VOLUME" => Self::Set(Setting::Volume(list(needed()?)?)),
            "WORKDIR" => Self::Set(Setting::Workdir(needed()?.to_owned())),
            _ => return Err(Error(format!("unknown instruction: {keyword}"))),
        };
        flags.finish().map(|()| instruction)
    }
}
