//! The value of `RUN --mount`, which is a list such as `type=cache,target=/root/.cache`.

use std::collections::BTreeMap;
use std::path::Path;

use crate::{Error, Result};

/// The largest mode that a mount takes: every permission, with the set-user-ID, set-group-ID and sticky bits.
const S_IALLUGO: u32 = 0o7777;

/// One `--mount` of a `RUN`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    /// The path in the step's container, which may be relative to the working directory. It is `None` for a secret that
    /// is only a variable, and for an SSH agent at its default path.
    pub target: Option<String>,
    /// Whether the step cannot write to it.
    pub read_only: bool,
    /// What is mounted.
    pub kind: MountKind,
}

/// The `type` of a mount, with the options that belong to that type.
#[derive(Clone, Debug, PartialEq)]
pub enum MountKind {
    /// Files of the context, or of a stage or an image. What the step writes to them is thrown away.
    Bind {
        /// The stage, image or named context. `None` is the build's own context.
        from: Option<String>,
        /// The path within that.
        source: String,
    },
    /// A directory that is kept from one build to the next.
    Cache {
        /// Mounts with the same id have the same files. `None` stands for the target's path.
        id: Option<String>,
        /// Whether a step gets another copy, instead of waiting, while some other step has the cache.
        is_private: bool,
        /// The owner and mode of the directory.
        access: Access,
    },
    /// An empty directory in memory.
    Tmpfs {
        /// Its limit, such as `64m`.
        size: Option<String>,
    },
    /// A secret of the client's.
    Secret {
        /// The name by which the client knows it.
        id: String,
        /// The environment variable that holds it.
        variable: Option<String>,
        /// Whether it is an error if the client does not have it.
        is_required: bool,
        /// The owner and mode of the file.
        access: Access,
    },
    /// A socket that leads to one of the client's SSH agents.
    Ssh {
        /// The name by which the client knows the agent.
        id: String,
        /// Whether it is an error if the client does not have it.
        is_required: bool,
        /// The owner and mode of the socket.
        access: Access,
    },
}

/// The options `uid`, `gid` and `mode`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Access {
    /// The user id and the group id.
    pub owner: (u32, u32),
    /// The permission bits.
    pub mode: u32,
}

/// The options that have not been used yet, by their main names. A bare word has no value.
struct Options<'a>(BTreeMap<String, Option<&'a str>>);

impl<'a> Options<'a> {
    fn parse(text: &'a str) -> Self {
        let mut options = BTreeMap::new();
        for field in text.split_terminator(',') {
            let (key, value) = match field.split_once('=') {
                Some((key, value)) => (key, Some(value)),
                None => (field, None),
            };
            let key = key.trim().to_lowercase();
            let main_name = match key.as_str() {
                "dst" | "destination" => "target",
                "src" => "source",
                "readonly" => "ro",
                "readwrite" => "rw",
                other => other,
            };
            options.insert(main_name.to_owned(), value);
        }
        Self(options)
    }

    /// An empty value counts as not given, since it is usually a variable that is not set.
    fn text(&mut self, key: &str) -> Result<Option<String>> {
        match self.0.remove(key) {
            None | Some(Some("")) => Ok(None),
            Some(Some(value)) => Ok(Some(value.to_owned())),
            Some(None) => Err(Error(format!(
                "invalid field '{key}' must be a key=value pair"
            ))),
        }
    }

    fn flag(&mut self, key: &str) -> Result<Option<bool>> {
        let Some(value) = self.0.remove(key) else {
            return Ok(None);
        };
        match value.unwrap_or("true").to_lowercase().as_str() {
            "1" | "t" | "true" => Ok(Some(true)),
            "0" | "f" | "false" => Ok(Some(false)),
            other => Err(Error(format!("invalid value for {key}: {other}"))),
        }
    }

    fn number(&mut self, key: &str, radix: u32, max: u32) -> Result<Option<u32>> {
        let parse = |text: String| {
            let number = u32::from_str_radix(&text, radix).ok();
            let number = number.filter(|number| *number <= max);
            number.ok_or_else(|| Error(format!("invalid value {text} for {key}")))
        };
        self.text(key)?.map(parse).transpose()
    }

    fn access(&mut self, default_mode: u32) -> Result<Access> {
        // The largest id means "unchanged" to `chown`.
        let mut id = |key| Ok(self.number(key, 10, u32::MAX - 1)?.unwrap_or(0));
        Ok(Access {
            owner: (id("uid")?, id("gid")?),
            mode: self.number("mode", 8, S_IALLUGO)?.unwrap_or(default_mode),
        })
    }

    fn cache(&mut self) -> Result<MountKind> {
        if self.text("from")?.or(self.text("source")?).is_some() {
            return Err(Error::new(
                "Bulkhead does not support from or source in a cache mount: every cache starts empty",
            ));
        }
        let sharing = self.text("sharing")?.map(|text| text.to_lowercase());
        Ok(MountKind::Cache {
            id: self.text("id")?,
            is_private: match sharing.as_deref() {
                None | Some("shared" | "locked") => false,
                Some("private") => true,
                Some(other) => return Err(Error(format!("unsupported sharing value {other:?}"))),
            },
            access: self.access(0o755)?,
        })
    }

    /// Also gives `target` its default, unless the secret is only a variable.
    fn secret(&mut self, target: &mut Option<String>) -> Result<MountKind> {
        let file_name = |path: &str| Some(Path::new(path).file_name()?.to_str()?.to_owned());
        let id = self.text("source")?.or(self.text("id")?);
        let id = id.or_else(|| file_name(target.as_deref()?));
        let id =
            id.ok_or_else(|| Error::new("invalid secret mount: it needs an id or a target"))?;
        let variable = self.text("env")?;
        if variable.is_none() && target.is_none() {
            let name = file_name(&id).unwrap_or_default();
            *target = Some(format!("/run/secrets/{name}"));
        }
        Ok(MountKind::Secret {
            id,
            variable,
            is_required: self.flag("required")?.unwrap_or(false),
            access: self.access(0o400)?,
        })
    }
}

impl Mount {
    /// Parses the value of a `--mount` whose variables have been expanded.
    pub fn parse(text: &str) -> Result<Self> {
        let mut options = Options::parse(text);
        let mut target = options.text("target")?;
        let name = options.text("type")?.map(|name| name.to_lowercase());
        let name = name.as_deref().unwrap_or("bind");
        let kind = match name {
            "bind" => MountKind::Bind {
                from: options.text("from")?,
                source: options.text("source")?.unwrap_or_default(),
            },
            "cache" => options.cache()?,
            "tmpfs" => MountKind::Tmpfs {
                size: options.text("size")?,
            },
            "secret" => options.secret(&mut target)?,
            "ssh" => MountKind::Ssh {
                id: options.text("id")?.unwrap_or_else(|| "default".to_owned()),
                is_required: options.flag("required")?.unwrap_or(false),
                access: options.access(0o600)?,
            },
            other => return Err(Error(format!("unsupported mount type {other:?}"))),
        };
        let is_writable = options.flag("rw")?.or(options.flag("ro")?.map(|ro| !ro));
        if let Some(key) = options.0.keys().next() {
            return Err(Error(format!(
                "unexpected key '{key}' for mount type '{name}'"
            )));
        }
        if target.is_none() && !matches!(name, "secret" | "ssh") {
            return Err(Error(format!("a mount of type {name} needs a target")));
        }
        Ok(Self {
            target,
            read_only: !is_writable.unwrap_or(!matches!(name, "bind" | "secret")),
            kind,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_mount_is_a_read_only_bind_unless_it_says_otherwise() {
        let mount = Mount::parse("DST=/a,src=b").unwrap();
        let kind = MountKind::Bind {
            from: None,
            source: "b".to_owned(),
        };
        assert_eq!((mount.target.as_deref(), mount.kind), (Some("/a"), kind));
        for (text, read_only) in [
            ("target=/a", true),
            ("target=/a,rw", false),
            ("target=/a,readonly=false", false),
            ("type=Cache,target=/a", false),
            ("type=cache,target=/a,ro", true),
        ] {
            assert_eq!(Mount::parse(text).unwrap().read_only, read_only, "{text}");
        }
    }

    #[test]
    fn a_secret_is_a_file_unless_it_is_only_a_variable() {
        let target = |options| {
            Mount::parse(&format!("type=secret,{options}"))
                .unwrap()
                .target
        };
        assert_eq!(target("id=a/b").as_deref(), Some("/run/secrets/b"));
        assert_eq!(target("id=a,env=A"), None);
        assert_eq!(target("env=A,target=/b").as_deref(), Some("/b"));
    }

    #[test]
    fn an_error_names_the_option() {
        for (text, cause) in [
            ("type=nfs,target=/a", "mount type \"nfs\""),
            ("type=cache", "needs a target"),
            ("type=cache,target=/a,from=b", "from or source"),
            ("type=cache,target=/a,mode=9", "value 9 for mode"),
            ("type=cache,target=/a,sharing=x", "sharing value"),
            ("type=tmpfs,target=/a,uid=1", "key 'uid'"),
            ("type=secret", "needs an id"),
            ("target", "key=value"),
        ] {
            let error = Mount::parse(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_order_of_options_does_not_matter(
            fields in Just(vec!["type=cache", "target=/a", "id=b=c", "uid=1", "mode=0700", "ro"]).prop_shuffle()
        ) {
            let sorted = Mount::parse("id=b=c,mode=700,ro=1,target=/a,type=cache,uid=1")?;
            prop_assert_eq!(Mount::parse(&fields.join(","))?, sorted);
        }
    }
}
