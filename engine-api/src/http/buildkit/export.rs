//! A build's outputs: an image, a folder on the client, or a tar there.
//!
//! For `--push` we only make the image. The client then pushes it with the ordinary route.

use std::collections::HashMap;
use std::sync::Arc;

use bollard_buildkit_proto::moby::buildkit::v1::{Exporter, SolveRequest};
use jiff::Timestamp;

use super::jobs::Solved;
use super::session::Session;
use crate::build::{Report, Reporter};
use crate::error::{Error, Result};
use crate::http::unsupported::unsupported;
use crate::reference::Reference;

const EPOCH_ATTRIBUTE: &str = "source-date-epoch";
const EPOCH_OPTION: &str = "build-arg:SOURCE_DATE_EPOCH";
/// The attributes that ask for what happens anyway: the client pushes, and an image is unpacked when it is first needed.
const IMAGE_ATTRIBUTES: [&str; 4] = ["name", "push", "unpack", EPOCH_ATTRIBUTE];

/// The outputs of one build, in the client's order.
pub struct Outputs {
    /// Each output, with the time that `SOURCE_DATE_EPOCH` gives what is in it.
    outputs: Vec<(Output, Option<Timestamp>)>,
}

enum Output {
    Image { tags: Vec<Reference> },
    Folder,
    Tar,
}

fn parse_epoch(text: &str) -> Result<Timestamp> {
    let time = text.parse().ok().map(Timestamp::from_second);
    time.and_then(Result::ok).ok_or_else(|| {
        Error::Invalid(format!(
            "SOURCE_DATE_EPOCH must be a number of seconds, not {text:?}"
        ))
    })
}

impl Output {
    /// `default_epoch` is the value of the build argument `SOURCE_DATE_EPOCH`.
    fn parse(
        exporter: &Exporter,
        default_epoch: Option<&String>,
    ) -> Result<(Self, Option<Timestamp>)> {
        let Exporter {
            r#type: kind,
            attrs,
        } = exporter;
        let epoch = attrs.get(EPOCH_ATTRIBUTE).or(default_epoch);
        let epoch = epoch.filter(|text| !text.is_empty());
        let epoch = epoch.map(|text| parse_epoch(text)).transpose()?;
        let (output, known) = match kind.as_str() {
            "moby" | "image" => {
                let names = attrs.get("name").map_or("", String::as_str);
                let mut tags = Vec::new();
                for name in names.split_terminator(',') {
                    let tag: Reference = name.parse()?;
                    tag.require_tag()?;
                    tags.push(tag);
                }
                (Self::Image { tags }, &IMAGE_ATTRIBUTES[..])
            }
            "local" => (Self::Folder, &[EPOCH_ATTRIBUTE][..]),
            "tar" => (Self::Tar, &[EPOCH_ATTRIBUTE][..]),
            _ => {
                let reason = "build an image and use docker save";
                return Err(unsupported(&format!("--output type={kind}"), reason));
            }
        };
        let is_used =
            |(key, value): &(&String, &String)| !known.contains(&key.as_str()) && *value != "false";
        match attrs.iter().find(is_used) {
            Some((key, _)) => Err(unsupported(&format!("{key} in --output"), "leave it out")),
            None => Ok((output, epoch)),
        }
    }
}

impl Outputs {
    pub fn parse(request: &SolveRequest) -> Result<Self> {
        // Older clients have one output, in fields of its own.
        let single = Exporter {
            r#type: request.exporter_deprecated.clone(),
            attrs: request.exporter_attrs_deprecated.clone(),
        };
        let exporters = match &request.exporters[..] {
            [] if !single.r#type.is_empty() => &[single],
            listed => listed,
        };
        let epoch = request.frontend_attrs.get(EPOCH_OPTION);
        let parse = |exporter| Output::parse(exporter, epoch);
        let outputs = exporters.iter().map(parse).collect::<Result<_>>()?;
        Ok(Self { outputs })
    }

    /// Delivers each output, and returns what the client writes to `--iidfile` and `--metadata-file`.
    pub async fn export(
        &self,
        Solved { build, result, .. }: &Solved,
        session: &Session,
        reporter: &Reporter,
    ) -> Result<HashMap<String, String>> {
        let mut response = HashMap::new();
        for (number, (output, epoch)) in self.outputs.iter().enumerate() {
            let destination = match output {
                Output::Image { .. } => "image",
                Output::Folder => "client directory",
                Output::Tar => "client tarball",
            };
            let reporter = reporter
                .begin_task(format!("exporting to {destination}"))
                .await;
            if let Output::Image { tags } = output {
                let id = build.export_image(result, tags, *epoch)?.to_string();
                reporter
                    .send(Report::Done(format!("writing image {id}")))
                    .await;
                let names: Vec<_> = tags.iter().map(Reference::to_string).collect();
                for name in &names {
                    reporter
                        .send(Report::Done(format!("naming to {name}")))
                        .await;
                }
                if !names.is_empty() {
                    response.insert("image.name".to_owned(), names.join(","));
                }
                response.insert("containerimage.config.digest".to_owned(), id.clone());
                response.insert("containerimage.digest".to_owned(), id);
            } else {
                let files = build.export_files(result).await?;
                let files = Arc::new(files.dated(epoch.map(Timestamp::as_second)));
                match output {
                    Output::Tar => session.send_tar(number, files).await?,
                    _ => session.send_folder(number, files).await?,
                }
            }
            reporter.send(Report::Reached(None)).await;
        }
        Ok(response)
    }
}
