//! The key under which the build cache keeps a step.
//!
//! Keys are stored, and a cache that an earlier release filled has to keep hitting. So the bytes that are hashed here
//! must not change, and neither must the text of any step's `created_by`.

use crate::digest::Digest;
use crate::images::{Platform, RunConfig};

/// All that decides which image a step gives.
pub struct KeyInputs<'a> {
    /// The id of the image before the step, or `None` after `FROM scratch`.
    pub parent: Option<&'a Digest>,
    pub platform: &'a Platform,
    /// The configuration, with the step's own change made.
    pub config: &'a RunConfig,
    /// What `MAINTAINER` has set in this stage.
    pub author: &'a str,
    /// The words of the step in the image's history, which include a digest of any files that it copies.
    pub created_by: &'a [String],
}

/// The SHA-256 of a step's [`KeyInputs`], in hex.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CacheKey(pub(super) String);

impl KeyInputs<'_> {
    pub fn key(&self) -> CacheKey {
        // Going through a `Value` sorts the keys of each object, so the order of a struct's fields does not matter.
        let document = serde_json::json!([
            self.parent,
            self.platform,
            self.config,
            self.author,
            self.created_by,
        ]);
        CacheKey(Digest::of(document.to_string().as_bytes()).id().to_string())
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
                platform: &serde_json::from_str(platform).unwrap(),
                config: &serde_json::from_str(config).unwrap(),
                author: "me",
                created_by: &["echo".to_owned(), "a b".to_owned()],
            };
            let hashed = format!(r#"["{parent}",{platform},{config},"me",["echo","a b"]]"#);
            let wanted = Digest::of(hashed.as_bytes()).id().to_string();
            assert_eq!(inputs.key().0, wanted, "{config}");
        }
    }
}
