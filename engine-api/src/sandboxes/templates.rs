//! Templates: snapshots of a guest that has booted and seen no container. VMs are cloned from one, which is quicker
//! than a boot. They are a cache, with one for each shape of VM, and are made when first needed.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use bulkhead_vmm::client::Runner;
use bulkhead_vmm::machine::{Engine, MachineConfig};
use tokio::sync::RwLock;
use tokio::task::block_in_place;

use super::factory::{BlankVm, VmFactory, spawn};
use super::template_files::{Found, TemplateFiles};
use crate::error::{Context, Error, Result};
use crate::keyed_mutex::KeyedMutex;
use crate::lock;
use crate::store::{Store, delete_directory};

const DIRECTORY: &str = "templates";
/// After this many failures in a row, no template is made for `PAUSE`: each try costs more than a cold boot.
const MAX_FAILURES: u32 = 3;
const PAUSE: Duration = Duration::from_secs(600);
/// How long after its last clone a template's shared memory is kept for the next.
const SHARED_MEMORY_LINGER: Duration = Duration::from_secs(600);

/// Makes templates, and clones them.
pub struct Templates {
    files: TemplateFiles,
    /// Locked by path while a template is made, so that the starts which need it wait for that one.
    making: KeyedMutex<PathBuf>,
    /// Held for reading while a clone opens its template, so that the file and its shared memory belong together.
    replacing: RwLock<()>,
    /// By the identity of the template's file.
    shared_memory: Mutex<HashMap<String, Weak<Option<File>>>>,
    failures: Mutex<Failures>,
}

#[derive(Default)]
struct Failures {
    in_a_row: u32,
    latest: Option<Instant>,
}

/// Starts a runner on `template`, and lets its VM run.
async fn start_clone(
    directory: &Path,
    machine: &MachineConfig,
    template: &Path,
    shared_memory: Option<&File>,
) -> Result<BlankVm> {
    let machine = MachineConfig {
        snapshot: Some(template.to_owned()),
        ..machine.clone()
    };
    let shared_memory = shared_memory.map(File::try_clone).transpose();
    let shared_memory = shared_memory.context("open the template")?;
    let (runner, watch) = Runner::spawn_sharing(directory, &machine, shared_memory)
        .await
        .context("start a runner")?;
    if let Err(failure) = runner.resume_clone().await {
        runner.discard().await;
        return Err(failure.into());
    }
    Ok(BlankVm { runner, watch })
}

fn read_shared_memory(engine: &Engine, template: &Path) -> Result<Arc<Option<File>>> {
    let read = block_in_place(|| engine.shared_memory(template));
    read.map(Arc::new)
        .map_err(|error| Error::Internal(format!("read the template: {error:#}")))
}

impl Templates {
    pub fn new(store: &Store, engine: &Engine) -> Result<Self> {
        let directory = store.directory(DIRECTORY)?;
        Ok(Self {
            files: block_in_place(|| TemplateFiles::new(directory, engine))
                .context("identify the host for templates")?,
            making: KeyedMutex::default(),
            replacing: RwLock::default(),
            shared_memory: Mutex::default(),
            failures: Mutex::default(),
        })
    }

    /// Deletes the templates that an earlier daemon made, for a daemon that will use none.
    pub fn delete_all(store: &Store) {
        delete_directory(&store.root().join(DIRECTORY));
    }

    /// Deletes the template for `machine`, whose clone has failed where a cold boot has worked.
    pub fn distrust(&self, machine: &MachineConfig) {
        block_in_place(|| {
            if let Ok(template) = self.files.path_for(machine) {
                self.files.delete(&template);
            }
        });
    }

    /// Returns a running clone of the template for `machine`, or `None` if a cold boot must do.
    pub async fn clone_vm(
        &self,
        factory: &VmFactory,
        directory: &Path,
        machine: &MachineConfig,
    ) -> Option<BlankVm> {
        match self.clone_or_make(factory, directory, machine).await {
            Ok(None) => None,
            Ok(vm) => {
                *lock(&self.failures) = Failures::default();
                vm
            }
            Err(error) => {
                tracing::warn!("a VM boots cold, because its template does not work: {error}");
                self.distrust(machine);
                let mut failures = lock(&self.failures);
                failures.in_a_row = failures.in_a_row.saturating_add(1);
                failures.latest = Some(Instant::now());
                None
            }
        }
    }

    async fn clone_or_make(
        &self,
        factory: &VmFactory,
        directory: &Path,
        machine: &MachineConfig,
    ) -> Result<Option<BlankVm>> {
        let template = block_in_place(|| self.files.path_for(machine)).context("name it")?;
        let making = self.making.lock(&template).await;
        let replacing = self.replacing.read().await;
        match block_in_place(|| self.files.look_up(&template)).context("find it")? {
            Found::Intact(identity) => {
                let known = lock(&self.shared_memory)
                    .get(&identity)
                    .and_then(Weak::upgrade);
                let shared =
                    known.map_or_else(|| read_shared_memory(&machine.engine, &template), Ok)?;
                self.remember(identity, shared.clone());
                drop(making);
                let clone = start_clone(directory, machine, &template, Option::as_ref(&shared));
                clone.await.map(Some)
            }
            Found::Damaged => Err(Error::Internal("it is damaged".to_owned())),
            Found::Missing => {
                drop(replacing);
                self.make(factory, directory, machine, &template).await
            }
        }
    }

    /// Keeps a template's shared memory at hand for a while.
    fn remember(&self, identity: String, shared: Arc<Option<File>>) {
        let mut known = lock(&self.shared_memory);
        known.retain(|_, shared| shared.strong_count() > 0);
        known.insert(identity, Arc::downgrade(&shared));
        tokio::spawn(async move {
            tokio::time::sleep(SHARED_MEMORY_LINGER).await;
            drop(shared);
        });
    }

    fn is_paused(&self) -> bool {
        let failures = lock(&self.failures);
        failures.in_a_row >= MAX_FAILURES
            && failures
                .latest
                .is_some_and(|latest| latest.elapsed() < PAUSE)
    }

    /// Makes `template`, and returns its first clone.
    async fn make(
        &self,
        factory: &VmFactory,
        directory: &Path,
        machine: &MachineConfig,
        template: &Path,
    ) -> Result<Option<BlankVm>> {
        if self.is_paused() {
            return Ok(None);
        }
        if !block_in_place(|| self.files.make_room_for(template)).context("make room for it")? {
            tracing::warn!("a VM boots cold, because the disk is too full for a template");
            return Ok(None);
        }
        tracing::info!("booting a VM for the template {}", template.display());
        let scratch = factory.scratch.new_directory()?;
        let partial = scratch.path().join("template");
        let file = block_in_place(|| File::create(&partial)).context("create it")?;
        let descriptor = || file.try_clone().context("create it");
        let original = spawn(scratch.path(), machine).await?;
        // What the kernel sets up at its first use is then in the template.
        factory.warm_up(&original.runner).await?;
        original.runner.save_template(descriptor()?).await?;
        drop(original);

        // The first clone shows that the template works, and which of its pages a start needs.
        let shared = read_shared_memory(&machine.engine, &partial)?;
        let clone = start_clone(directory, machine, &partial, Option::as_ref(&shared)).await?;
        let tried = async {
            factory.warm_up(&clone.runner).await?;
            clone.runner.record_working_set(descriptor()?).await?;
            let _replacing = self.replacing.write().await;
            block_in_place(|| {
                self.files.keep(&partial, template)?;
                self.files.look_up(template)
            })
            .context("keep it")
        };
        match tried.await {
            Ok(Found::Intact(identity)) => self.remember(identity, shared),
            Ok(Found::Missing | Found::Damaged) => {}
            Err(error) => {
                clone.runner.discard().await;
                return Err(error);
            }
        }
        Ok(Some(clone))
    }
}
