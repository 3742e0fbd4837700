//! What a Dockerfile says. Words keep their quotes and variables until the step is taken.

/// One instruction and its arguments.
#[derive(Clone, Debug, PartialEq)]
pub enum Instruction {
    /// `FROM`
    From(Base),
    /// `ARG`: names, with their defaults.
    Arg(Vec<(String, Option<String>)>),
    /// `MAINTAINER`
    Maintainer(String),
    /// `RUN`
    Run(Run),
    /// `COPY` or `ADD`
    Copy(Copy),
    /// Any other.
    Set(Setting),
}

/// What a stage starts from.
#[derive(Clone, Debug, PartialEq)]
pub struct Base {
    /// An image, or an earlier stage.
    pub image: String,
    /// `--platform`
    pub platform: Option<String>,
    /// The stage's, in lower case.
    pub name: Option<String>,
}

/// A command, in either form.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Text for the shell.
    Shell(String),
    /// A program and its arguments.
    Exec(Vec<String>),
}

/// A step that runs a command.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// With its heredocs.
    pub command: Command,
    /// Whether the command is a whole script, with a `#!` line.
    pub is_script: bool,
    /// `--network=none`
    pub is_offline: bool,
}

/// A step that puts files in the image.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Copy {
    /// `ADD` also fetches URLs and unpacks archives.
    pub is_add: bool,
    /// `--from`
    pub from: Option<String>,
    /// `--chown`
    pub owner: Option<String>,
    /// `--chmod`
    pub mode: Option<String>,
    /// `--checksum`
    pub checksum: Option<String>,
    /// Patterns or URLs.
    pub sources: Vec<String>,
    /// The sources that are written in the Dockerfile.
    pub heredocs: Vec<Heredoc>,
    /// In the image.
    pub destination: String,
}

/// Lines that belong to the instruction before them.
#[derive(Clone, Debug, PartialEq)]
pub struct Heredoc {
    /// The word that opened it, as written.
    pub opener: String,
    /// The line that ends it.
    pub name: String,
    /// The lines before that.
    pub content: String,
    /// Whether variables in it are expanded, which quotes around the name prevent.
    pub expands: bool,
}

/// An instruction that changes an image's configuration. These are the ones that commit and import take too.
#[derive(Clone, Debug, PartialEq)]
pub enum Setting {
    /// `ENV`
    Env(Vec<(String, String)>),
    /// `LABEL`
    Label(Vec<(String, String)>),
    /// `CMD`
    Cmd(Command),
    /// `ENTRYPOINT`
    Entrypoint(Command),
    /// `EXPOSE`
    Expose(String),
    /// `HEALTHCHECK`
    Healthcheck(Healthcheck),
    /// `ONBUILD`, with the text of its instruction.
    OnBuild(String),
    /// `SHELL`
    Shell(Vec<String>),
    /// `STOPSIGNAL`
    StopSignal(String),
    /// `USER`
    User(String),
    /// `VOLUME`
    Volume(Vec<String>),
    /// `WORKDIR`
    Workdir(String),
}

/// A probe and its timing. Durations are nanoseconds, and zero is what was not given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Healthcheck {
    /// `NONE`, or `CMD` or `CMD-SHELL` and the command.
    pub test: Vec<String>,
    /// `--interval`
    pub interval: i64,
    /// `--timeout`
    pub timeout: i64,
    /// `--start-period`
    pub start_period: i64,
    /// `--start-interval`
    pub start_interval: i64,
    /// `--retries`
    pub retries: i64,
}
