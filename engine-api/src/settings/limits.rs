//! `[labels]`, `[resources]` and `[admission]`.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};

use super::{Cpus, Size, Span};
use crate::policy::ImagePattern;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct LabelSettings {
    pub ttl: Option<Span>,
    pub idle_timeout: Option<Span>,
    pub egress: Option<Vec<String>>,
    pub secret_env: Option<Vec<String>>,
    pub restart_unhealthy: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ResourceSettings {
    pub default_cpus: Option<Cpus>,
    pub default_memory: Option<Size>,
    pub default_disk: Option<Size>,
    pub max_cpus: Option<Cpus>,
    pub max_memory: Option<Size>,
    pub max_disk: Option<Size>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub images: BTreeMap<ImagePattern, Self>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct AdmissionSettings {
    pub max_running: Option<usize>,
    pub min_free_memory: Option<Size>,
    pub concurrent_boots: Option<NonZeroUsize>,
}
