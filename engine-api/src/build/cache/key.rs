//! The key under which the build cache keeps a step.
//!
//! Keys are stored, and a cache that an earlier release filled has to keep hitting. So the bytes that are hashed here
//! must not change, and neither must the text of any step's `created_by`.

use crate::digest::{Digest, Id};
use crate::images::{HistoryStep, Platform, RunConfig};

/// All that decides which image a step gives.
pub struct KeyInputs<'a> {
    /// The id of the image before the step, or `None` after `FROM scratch`.
    pub parent: Option<&'a Digest>,
    pub platform: &'a Platform,
    /// The diff ids of that image's layers.
    pub layers: &'a [Digest],
    /// That image's history.
    pub history: &'a [HistoryStep],
    /// The configuration, with the step's own change made.
    pub config: &'a RunConfig,
    /// What `MAINTAINER` has set in this stage.
    pub author: &'a str,
    /// The words of the step in the image's history, which include a digest of any files that it copies.
    pub created_by: &'a [String],
}

/// The SHA-256 of some of a step's [`KeyInputs`].
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CacheKey(pub(super) Id);

impl CacheKey {
    pub(super) fn id(&self) -> &Id {
        &self.0
    }

    fn of(document: &serde_json::Value) -> Self {
        Self(Digest::of(document.to_string().as_bytes()).id().clone())
    }
}

/// The keys under which a build looks for a step, and stores it.
pub struct StepKeys {
    /// Finds the image that the step gave on top of the very same image.
    pub(super) by_image: CacheKey,
    /// Finds the layer that it gave after the same commands and layers. Only BuildKit builds have this key, so that with them a
    /// changed `LABEL` or `CMD` does not make the later steps run again.
    pub(super) by_layers: Option<CacheKey>,
}

impl StepKeys {
    pub(super) fn all(&self) -> impl Iterator<Item = &CacheKey> {
        std::iter::once(&self.by_image).chain(&self.by_layers)
    }
}

impl KeyInputs<'_> {
    pub fn keys(&self, is_buildkit: bool) -> StepKeys {
        StepKeys {
            by_image: self.key_by_image(),
            by_layers: is_buildkit.then(|| self.key_by_layers()),
        }
    }

    fn key_by_layers(&self) -> CacheKey {
        let RunConfig {
            env,
            user,
            working_dir,
            ..
        } = self.config;
        let process = (env, user, working_dir);
        // A command that has changed no layer may still have changed a cache mount, which this step may read.
        let is_command = |step: &&HistoryStep| !step.created_by.contains(" #(nop) ");
        let commands: Vec<_> = self.history.iter().filter(is_command).collect();
        CacheKey::of(&serde_json::json!([
            self.layers,
            commands,
            self.platform,
            process,
            self.created_by
        ]))
    }

    fn key_by_image(&self) -> CacheKey {
        // Going through a `Value` sorts the keys of each object, so the order of a struct's fields does not matter.
        let document = serde_json::json!([
            self.parent,
            self.platform,
            self.config,
            self.author,
            self.created_by,
        ]);
        CacheKey::of(&document)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A configuration with only the fields that are always written, and one with all of them.
    const CONFIGS: [&str; 2] = [
        concat!(
            r#"{"AttachStderr":false,"AttachStdin":false,"AttachStdout":false,"Cmd":null,"Domainname":"","#,
            r#""Entrypoint":null,"Env":[],"Hostname":"","Image":"","Labels":{},"OnBuild":null,"OpenStdin":false,"#,
            r#""StdinOnce":false,"Tty":false,"User":"","Volumes":null,"WorkingDir":""}"#,
        ),
        concat!(
            r#"{"AttachStderr":true,"AttachStdin":true,"AttachStdout":true,"Cmd":["c"],"Domainname":"d","#,
            r#""Entrypoint":["e"],"Env":["A=1"],"ExposedPorts":{"80/tcp":{}},"Healthcheck":{"Interval":1,"#,
            r#""Retries":2,"StartInterval":3,"StartPeriod":4,"Test":["NONE"],"Timeout":5},"Hostname":"h","#,
            r#""Image":"i","Labels":{"a":"b"},"NetworkDisabled":true,"OnBuild":["RUN a"],"OpenStdin":true,"#,
            r#""Shell":["s"],"StdinOnce":true,"StopSignal":"9","StopTimeout":6,"Tty":true,"User":"u","#,
            r#""Volumes":{"/v":{}},"WorkingDir":"/w"}"#,
        ),
    ];

    #[test]
    fn a_key_is_the_hash_of_the_bytes_that_the_first_release_hashed() {
        let platform = r#"{"architecture":"amd64","os":"linux"}"#;
        let parent = Digest::of(b"parent");
        for config in CONFIGS {
            let inputs = KeyInputs {
                parent: Some(&parent),
                layers: &[],
                history: &[],
                platform: &serde_json::from_str(platform).unwrap(),
                config: &serde_json::from_str(config).unwrap(),
                author: "me",
                created_by: &["echo".to_owned(), "a b".to_owned()],
            };
            let hashed = format!(r#"["{parent}",{platform},{config},"me",["echo","a b"]]"#);
            let wanted = Digest::of(hashed.as_bytes()).id().to_string();
            assert_eq!(inputs.key_by_image().0.as_str(), wanted, "{config}");
        }
    }
}
