//! Compares the settings that `bulkhead up` was given with those of a daemon that is already running.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Context;
use bollard_stubs::models::SystemInfo;
use tracing::level_filters::LevelFilter;

use super::client::Client;
use crate::images::Registries;
use crate::settings::{EngineChoice, Settings};

/// Returns a line for each setting that is asked for and that the daemon on `socket` has otherwise. A flag that was not
/// given asks for nothing, and neither do the other settings unless there is a settings `file`.
#[tokio::main(flavor = "current_thread")]
pub async fn find(
    socket: &Path,
    asked: &Settings,
    file: Option<&Path>,
) -> anyhow::Result<Vec<String>> {
    let info = Client::new(socket).get("/info").await?;
    let info: SystemInfo = serde_json::from_str(&info).context("read the daemon's answer")?;
    let rows = info.driver_status.iter().flatten();
    let mut running: BTreeMap<_, _> = rows
        .filter_map(|row| Some((row.first()?.clone(), row.get(1)?.clone())))
        .collect();
    running.extend(other_facts(&info));

    let mut wanted = of_flags(asked)?;
    if file.is_some() {
        wanted.extend(asked.limits());
    }
    let mut differences = Vec::new();
    for (name, wanted) in wanted {
        let actual = running.get(&name).map_or("not set", String::as_str);
        if actual != wanted {
            differences.push(format!("{name} is {actual}, and not {wanted}"));
        }
    }
    // A daemon of the first release has no digest.
    if let Some(file) = file
        && running
            .get("Settings digest")
            .is_some_and(|digest| *digest != asked.digest)
    {
        differences.push(format!("its settings are not those of {}", file.display()));
    }
    Ok(differences)
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("{:?}", Vec::from_iter(BTreeSet::from_iter(items)))
}

/// The settings that `/info` has elsewhere than in the driver's status.
fn other_facts(info: &SystemInfo) -> [(String, String); 3] {
    let config = info.registry_config.clone().unwrap_or_default();
    let hosts = config
        .index_configs
        .into_iter()
        .flatten()
        .filter(|(_, index)| index.secure == Some(false));
    let insecure = hosts
        .map(|(name, _)| name)
        .chain(config.insecure_registry_cidrs.unwrap_or_default());
    [
        (
            "data-root".to_owned(),
            info.docker_root_dir.clone().unwrap_or_default(),
        ),
        (
            "registry-mirrors".to_owned(),
            format!("{:?}", config.mirrors.unwrap_or_default()),
        ),
        ("insecure-registries".to_owned(), list(insecure)),
    ]
}

/// The settings that have flags, in the daemon's words.
fn of_flags(asked: &Settings) -> anyhow::Result<Vec<(String, String)>> {
    let registries = Registries::new(&asked.registry_mirrors, &asked.insecure_registries)?;
    let mirrors: Vec<_> = registries.mirrors.iter().map(ToString::to_string).collect();
    let subnets = registries.insecure_subnets.iter().map(ToString::to_string);
    let insecure = list(subnets.chain(registries.insecure.iter().cloned()));
    let engine = match asked.engine {
        Some(EngineChoice::Kvm) => Some("kvm".to_owned()),
        Some(EngineChoice::Qemu) => Some("qemu".to_owned()),
        Some(EngineChoice::Auto) | None => None,
    };
    let data_root = asked
        .data_root
        .as_ref()
        .map(|path| path.canonicalize().unwrap_or_else(|_| path.clone()));
    let rows = [
        ("CPU engine", engine),
        ("listen", asked.listen.as_ref().map(ToString::to_string)),
        (
            "Log level",
            asked
                .log_level
                .map(|level| LevelFilter::from(level).to_string()),
        ),
        (
            "data-root",
            data_root.map(|path| path.display().to_string()),
        ),
        (
            "registry-mirrors",
            (!mirrors.is_empty()).then(|| format!("{mirrors:?}")),
        ),
        (
            "insecure-registries",
            (!asked.insecure_registries.is_empty()).then_some(insecure),
        ),
    ];
    Ok(rows
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?)))
        .collect())
}
