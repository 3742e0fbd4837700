//! The two VMs that a stage keeps, each started when it is first needed: one applies the stage's layers to its disk,
//! and one does its file steps. They are two because the first writes a cache that other images share, so it may see
//! nothing but the layers themselves.

use std::io::{self, BufWriter, Write};
use std::time::SystemTime;

use bulkhead_protocol::frame::MAX_DATA;
use bulkhead_protocol::{Placement, Request};
use bulkhead_vmm::client::{Connection, FrameReader, FrameWriter};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::context::BuildContext;
use super::in_background;
use super::source::Source;
use crate::engine::Engine;
use crate::error::{Context, Result};
use crate::images::derive::Stack;
use crate::images::{BuilderVm, BuilderVms, HeldLayer, Pin};

pub struct Workbench<'a> {
    engine: &'a Engine,
    /// With the number of layers on it.
    disk: Option<(Stack<'a>, usize)>,
    vm: Option<Box<dyn BuilderVm>>,
}

/// Passes on what is written. `None` ends one tar.
struct Chunks(mpsc::Sender<Option<Vec<u8>>>);

impl Chunks {
    fn send(&self, chunk: Option<Vec<u8>>) -> io::Result<()> {
        self.0
            .blocking_send(chunk)
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(Some(bytes.to_vec())).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

async fn send_sources(sources: Vec<Source>, guest: &mut FrameWriter) -> Result<()> {
    let (sender, mut chunks) = mpsc::channel(8);
    let pack = in_background(move || {
        let mut sink = BufWriter::with_capacity(MAX_DATA, Chunks(sender));
        let send = |source: &Source| {
            source
                .write_tar(&mut sink)
                .and_then(|()| sink.flush())
                .and_then(|()| sink.get_ref().send(None))
        };
        sources.iter().try_for_each(send).context("read a source")
    });
    let relay = async {
        while let Some(chunk) = chunks.recv().await {
            // If the guest has given up, its reply says why.
            let _ = match chunk {
                Some(bytes) => guest.data(&bytes).await,
                None => guest.end().await,
            };
        }
        Ok(())
    };
    tokio::try_join!(pack, relay).map(drop)
}

/// A guest's tar, for one of the runtime's blocking threads.
struct Frames {
    guest: FrameReader,
    /// `None` after the end.
    current: Option<io::Cursor<Vec<u8>>>,
}

impl io::Read for Frames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(current) = &mut self.current {
            match current.read(buffer)? {
                0 if !buffer.is_empty() => {
                    self.current = Handle::current()
                        .block_on(self.guest.data())
                        .map_err(io::Error::other)?
                        .map(io::Cursor::new)
                }
                count => return Ok(count),
            }
        }
        Ok(0)
    }
}

impl<'a> Workbench<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        Self {
            engine,
            disk: None,
            vm: None,
        }
    }

    /// Builds the disk for `layers`, which must go on from those of the last call.
    pub async fn prepare_disk(&mut self, layers: &Pin) -> Result<&Stack<'a>> {
        let disk = match self.disk.take() {
            Some(disk) => disk,
            None => (self.engine.images.empty_stack().await?, 0),
        };
        let (stack, height) = self.disk.insert(disk);
        for diff_id in layers.iter().skip(*height) {
            stack.push(diff_id, |_| ()).await?;
            *height += 1;
        }
        Ok(stack)
    }

    async fn ask(&mut self, layers: &Pin, request: &Request) -> Result<Connection> {
        let vm = match self.vm.take() {
            Some(vm) => vm,
            None => self.engine.builders.start().await?,
        };
        let below = self.prepare_disk(layers).await?.deltas()?;
        let discarded = tempfile::tempfile_in(self.engine.store.partial()?)
            .context("create a file for the step's disk")?;
        let runner = self.vm.insert(vm).runner();
        runner.open_layer(discarded, below).await?;
        runner
            .ask::<()>(&Request::SetClock(SystemTime::now()))
            .await?;
        Ok(runner.ask::<()>(request).await?.1)
    }

    /// `None` if it changes nothing.
    pub async fn make_layer(
        &mut self,
        layers: &Pin,
        placement: Placement,
        sources: Vec<Source>,
    ) -> Result<Option<HeldLayer>> {
        let Connection {
            mut reader,
            mut writer,
        } = self.ask(layers, &Request::MakeLayer(placement)).await?;
        Ok(tokio::try_join!(
            send_sources(sources, &mut writer),
            self.engine.images.receive_layer(&mut reader)
        )?
        .1)
    }

    /// What `patterns` match in an image, each in a numbered directory.
    pub async fn read_sources(
        mut self,
        layers: &Pin,
        patterns: Vec<String>,
    ) -> Result<BuildContext> {
        let Connection {
            reader: guest,
            writer: _open,
        } = self.ask(layers, &Request::ReadSources(patterns)).await?;
        BuildContext::receive(
            self.engine,
            Frames {
                guest,
                current: Some(io::Cursor::default()),
            },
        )
        .await
    }

    /// The last layers are applied now if a VM for that is running. Otherwise they wait until someone needs the disk.
    pub async fn close(mut self, layers: &Pin) -> Result<()> {
        self.vm = None;
        if self
            .disk
            .as_ref()
            .is_some_and(|(stack, _)| stack.has_builder())
        {
            self.prepare_disk(layers).await?;
        }
        Ok(())
    }
}
