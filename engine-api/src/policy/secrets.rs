//! Keeps secret variables out of the database. Each container's are in a file in its directory, encrypted with a key
//! that lies outside the data root.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use bulkhead_vmm::secrets::ProxiedSecrets;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::task::block_in_place;

use crate::digest::random_bytes;
use crate::error::{Context, Error, Result};
use crate::store::create_private_directory;

/// The file holds a nonce, and then the JSON of [`Content`] under ChaCha20-Poly1305.
const FILE: &str = "secrets";

/// One container's secret variables.
#[derive(Clone, Serialize, Deserialize)]
pub struct SecretVariables {
    /// What its processes get, each as `NAME=value`. For a proxied secret, the value is its placeholder.
    pub environment: Vec<String>,
    pub proxied: Option<ProxiedSecrets>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Content {
    /// The first release has only this form, which is still written for a container with no proxied secrets.
    Environment(Vec<String>),
    All(SecretVariables),
}

impl From<SecretVariables> for Content {
    fn from(variables: SecretVariables) -> Self {
        match variables.proxied {
            Some(_) => Self::All(variables),
            None => Self::Environment(variables.environment),
        }
    }
}

impl From<Content> for SecretVariables {
    fn from(content: Content) -> Self {
        match content {
            Content::All(variables) => variables,
            Content::Environment(environment) => Self {
                environment,
                proxied: None,
            },
        }
    }
}

/// Writes and reads the files of secrets.
pub struct SecretStore {
    /// `None` if the user has no home directory and has not set `secret-key-file`.
    pub key_file: Option<PathBuf>,
}

/// Creates a file with mode 0600, durably, and whole or not at all. A file that exists already is left as it is.
fn write_new(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(error) if error.error.kind() != io::ErrorKind::AlreadyExists => Err(error.error),
        _ => directory
            .ancestors()
            .take(2)
            .try_for_each(|directory| fs::File::open(directory)?.sync_all()),
    }
}

impl SecretStore {
    fn key_file(&self) -> Result<&Path> {
        self.key_file.as_deref().ok_or_else(|| {
            Error::Internal("there is no home directory: set secret-key-file".to_owned())
        })
    }

    fn create_key_if_missing(&self) -> Result<()> {
        let path = self.key_file()?;
        if path.exists() {
            return Ok(());
        }
        if let Some(directory) = path.parent() {
            create_private_directory(directory)?;
        }
        write_new(path, &random_bytes::<32>())
            .context(format_args!("write the key {}", path.display()))
    }

    fn read_key(&self) -> Result<LessSafeKey> {
        let path = self.key_file()?;
        let bytes =
            fs::read(path).context(format_args!("read the key for secrets, {}", path.display()))?;
        let key = UnboundKey::new(&CHACHA20_POLY1305, &bytes);
        key.map(LessSafeKey::new).map_err(|_| {
            Error::Internal(format!("the key {} does not have 32 bytes", path.display()))
        })
    }

    /// Encrypts a container's secret variables into a file in its `directory`.
    pub fn save(&self, directory: &Path, variables: &SecretVariables) -> Result<()> {
        block_in_place(|| {
            self.create_key_if_missing()?;
            let nonce = random_bytes::<NONCE_LEN>();
            let mut sealed = serde_json::to_vec(&Content::from(variables.clone()))
                .context("encode the secrets")?;
            self.read_key()?
                .seal_in_place_append_tag(
                    Nonce::assume_unique_for_key(nonce),
                    Aad::empty(),
                    &mut sealed,
                )
                .map_err(|_| Error::Internal("the secrets could not be sealed".to_owned()))?;
            create_private_directory(directory)?;
            write_new(&directory.join(FILE), &[&nonce[..], &sealed].concat())
                .context("store the secrets")
        })
    }

    /// Reads back what [`save`](Self::save) wrote.
    pub fn load(&self, directory: &Path) -> Result<SecretVariables> {
        let key = block_in_place(|| self.read_key())?;
        let mut bytes = block_in_place(|| fs::read(directory.join(FILE)))
            .context("read the container's secrets")?;
        let decrypt = |(nonce, sealed): (&mut [u8; NONCE_LEN], &mut [u8])| {
            let nonce = Nonce::assume_unique_for_key(*nonce);
            let plain = key.open_in_place(nonce, Aad::empty(), sealed).ok()?;
            serde_json::from_slice(plain)
                .ok()
                .map(|content: Content| content.into())
        };
        let variables = bytes.split_first_chunk_mut().and_then(decrypt);
        variables.ok_or_else(|| {
            Error::Internal(
                "the container's secrets do not open with the key in secret-key-file".to_owned(),
            )
        })
    }
}
