//! The parsed form of a Dockerfile's instructions.
//!
//! Arguments keep their quotes, escapes and variables as they were written. A variable's value is known only when its
//! step runs, which is when an [`Expander`](crate::Expander) is applied to them.

/// One instruction and its arguments.
#[derive(Clone, Debug, PartialEq)]
pub enum Instruction {
    /// `FROM` begins a stage.
    From(Base),
    /// `ARG` declares build arguments.
    Arg(Vec<ArgDeclaration>),
    /// `MAINTAINER` names the image's author.
    Maintainer(String),
    /// `RUN` runs a command.
    Run(Run),
    /// `COPY` or `ADD` puts files into the image.
    Copy(Copy),
    /// Every other instruction changes the image's configuration.
    Config(ConfigChange),
}

impl Instruction {
    /// Returns the name of one of its flags that Docker's classic builder does not have, and ours does not either.
    pub fn buildkit_flag(&self) -> Option<&'static str> {
        match self {
            Self::Run(run) if !run.mounts.is_empty() => Some("mount"),
            Self::Copy(copy) if copy.keeps_parents => Some("parents"),
            Self::Copy(copy) if !copy.excludes.is_empty() => Some("exclude"),
            Self::Copy(copy) if copy.keeps_git_directory => Some("keep-git-dir"),
            Self::Copy(copy) if copy.unpacks.is_some() => Some("unpack"),
            _ => None,
        }
    }
}

/// The arguments of `FROM`.
#[derive(Clone, Debug, PartialEq)]
pub struct Base {
    /// The image or the earlier stage from which the stage starts.
    pub image: String,
    /// The value of `--platform`.
    pub platform: Option<String>,
    /// The name that `AS` gives the stage, in lower case.
    pub name: Option<String>,
}

/// One `name` or `name=default` of an `ARG`.
#[derive(Clone, Debug, PartialEq)]
pub struct ArgDeclaration {
    /// The argument's name, which is never expanded.
    pub name: String,
    /// The value that it has if the build's request gives none.
    pub default: Option<String>,
}

/// One `key=value` of an `ENV` or a `LABEL`.
#[derive(Clone, Debug, PartialEq)]
pub struct KeyValue {
    /// The name of the variable or the label.
    pub key: String,
    /// The text after the first `=`, or after the first space in the older form `ENV key value`.
    pub value: String,
}

/// The command of `RUN`, `CMD`, `ENTRYPOINT` or `HEALTHCHECK`.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// The shell form is text for the image's shell.
    Shell(String),
    /// The exec form, which is written as a JSON array, is a program and its arguments.
    Exec(Vec<String>),
}

/// The arguments of `RUN`.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// The command. In the shell form, its text includes that of its heredocs.
    pub command: Command,
    /// Whether the command is a whole script whose `#!` line names its interpreter.
    pub is_script: bool,
    /// The value of `--network`, which is `none` or `host`, unless it is the default.
    pub network: Option<String>,
    /// The value of each `--mount`. Once expanded, it is for [`Mount::parse`](crate::Mount::parse).
    pub mounts: Vec<String>,
}

/// The arguments of `COPY` or `ADD`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Copy {
    /// Whether it is `ADD`, which also fetches URLs and unpacks archives.
    pub is_add: bool,
    /// The value of `--from`, which only `COPY` takes: a stage or an image.
    pub from: Option<String>,
    /// The value of `--chown`.
    pub owner: Option<String>,
    /// The value of `--chmod`.
    pub mode: Option<String>,
    /// The value of `--checksum`, which only `ADD` takes.
    pub checksum: Option<String>,
    /// The value of each `--exclude`.
    pub excludes: Vec<String>,
    /// Whether it has `--parents`, which only `COPY` takes.
    pub keeps_parents: bool,
    /// Whether it has `--keep-git-dir`, which only `ADD` takes.
    pub keeps_git_directory: bool,
    /// The value of `--unpack`, which only `ADD` takes.
    pub unpacks: Option<bool>,
    /// The sources that are paths, which may have wildcards, or URLs.
    pub sources: Vec<String>,
    /// The sources whose text is in the Dockerfile.
    pub heredocs: Vec<Heredoc>,
    /// The path in the image, which may be relative to the working directory.
    pub destination: String,
}

/// A here-document: the lines after an instruction that has `<<NAME`, up to the line `NAME`.
#[derive(Clone, Debug, PartialEq)]
pub struct Heredoc {
    /// The word that opened it, as written, such as `<<-"END"`.
    pub opener: String,
    /// The text of the line that ends it. `COPY` also names the file after this.
    pub name: String,
    /// The lines before that one, each with its newline.
    pub content: String,
    /// Whether variables in it are expanded, which quotes around the name prevent.
    pub expands: bool,
}

/// An instruction that changes an image's configuration. The `--change` option of commit and import takes these too.
#[derive(Clone, Debug, PartialEq)]
pub enum ConfigChange {
    /// `ENV` sets environment variables.
    Env(Vec<KeyValue>),
    /// `LABEL` sets labels.
    Label(Vec<KeyValue>),
    /// `CMD` sets the default command.
    Cmd(Command),
    /// `ENTRYPOINT` sets the program that the command is passed to.
    Entrypoint(Command),
    /// `EXPOSE` lists ports. They are kept as one text, since a variable may expand to several.
    Expose(String),
    /// `HEALTHCHECK` sets the health check, or turns it off.
    Healthcheck(Healthcheck),
    /// `ONBUILD` holds the text of an instruction, which runs in the builds that start from this image.
    OnBuild(String),
    /// `SHELL` sets what runs commands in the shell form.
    Shell(Vec<String>),
    /// `STOPSIGNAL` sets the signal that stops a container.
    StopSignal(String),
    /// `USER` sets the user, and perhaps the group.
    User(String),
    /// `VOLUME` lists the paths that get anonymous volumes.
    Volume(Vec<String>),
    /// `WORKDIR` sets the working directory.
    Workdir(String),
}

/// The arguments of `HEALTHCHECK`. Durations are in nanoseconds, and a flag that was not given is zero.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Healthcheck {
    /// The probe as an image's configuration has it: `NONE`, or `CMD` or `CMD-SHELL` and then the command.
    pub test: Vec<String>,
    /// The value of `--interval`.
    pub interval: i64,
    /// The value of `--timeout`.
    pub timeout: i64,
    /// The value of `--start-period`.
    pub start_period: i64,
    /// The value of `--start-interval`.
    pub start_interval: i64,
    /// The value of `--retries`.
    pub retries: i64,
}
