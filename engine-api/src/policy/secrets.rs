//! Keeps secret variables out of the database: each container's are in a file, sealed with a key from elsewhere.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use tempfile::NamedTempFile;

use crate::digest::random_bytes;
use crate::error::{Context, Error, Result};
use crate::store::create_private_directory;

/// A nonce, then a JSON list of `NAME=value` under ChaCha20-Poly1305.
const FILE: &str = "secrets";

/// Has the path of the key.
pub struct Vault(pub Option<PathBuf>);

/// The file has mode 0600, and is there whole or not at all.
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

impl Vault {
    fn key(&self, create: bool) -> Result<LessSafeKey> {
        let path = self.0.as_ref().ok_or_else(|| {
            Error::Internal("there is no home directory: set secret-key-file".to_owned())
        })?;
        if create && !path.exists() {
            path.parent().map_or(Ok(()), create_private_directory)?;
            write_new(path, &random_bytes::<32>())
                .context(format_args!("write the key {}", path.display()))?;
        }
        let bytes =
            fs::read(path).context(format_args!("read the key for secrets, {}", path.display()))?;
        let key = UnboundKey::new(&CHACHA20_POLY1305, &bytes);
        key.map(LessSafeKey::new).map_err(|_| {
            Error::Internal(format!("the key {} does not have 32 bytes", path.display()))
        })
    }

    pub fn store(&self, directory: &Path, variables: &[String]) -> Result<()> {
        let (nonce, mut sealed) = (
            random_bytes::<NONCE_LEN>(),
            serde_json::to_vec(variables).context("encode the secrets")?,
        );
        let done = self.key(true)?.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::empty(),
            &mut sealed,
        );
        done.map_err(|_| Error::Internal("the secrets could not be sealed".to_owned()))?;
        create_private_directory(directory)?;
        write_new(&directory.join(FILE), &[&nonce[..], &sealed].concat())
            .context("store the secrets")
    }

    pub fn load(&self, directory: &Path) -> Result<Vec<String>> {
        let (key, mut bytes) = (
            self.key(false)?,
            fs::read(directory.join(FILE)).context("read the container's secrets")?,
        );
        let open = |(nonce, sealed): (&mut [u8; NONCE_LEN], &mut [u8])| {
            serde_json::from_slice(
                key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), sealed)
                    .ok()?,
            )
            .ok()
        };
        let variables = bytes.split_first_chunk_mut().and_then(open);
        variables.ok_or_else(|| {
            Error::Internal(
                "the container's secrets do not open with the key in secret-key-file".to_owned(),
            )
        })
    }
}
