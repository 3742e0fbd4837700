//! The VM that does a stage's file operations: it makes the layers of `COPY`, `ADD` and `WORKDIR`, and reads the
//! sources of `COPY --from`. They happen in a guest because the host never unpacks an archive or reads an image's
//! file system.

use std::io::{self, BufWriter, Read, Write};
use std::sync::Arc;

use bulkhead_protocol::frame::MAX_DATA;
use bulkhead_protocol::{Placement, Request};
use bulkhead_vmm::client::{Connection, FrameReader, FrameWriter};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::context::BuildContext;
use super::source::Source;
use super::stage_disk::StageDisk;
use super::tree_layer::Tree;
use super::{Build, PinnedImage, Services, on_blocking_thread};
use crate::chunks::{ChunkReader, ChunkWriter, blocking_send};
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::images::{BuilderVm, LeasedLayer};

/// How many chunks of the sources may wait for the guest to read them.
const QUEUED_CHUNKS: usize = 8;

/// Something that a guest is sent as a tar.
pub trait Tar: Send + 'static {
    /// Writes the tar. This may block.
    fn write_tar(&self, sink: &mut impl Write) -> io::Result<()>;
}

impl Tar for Source {
    fn write_tar(&self, sink: &mut impl Write) -> io::Result<()> {
        Source::write_tar(self, sink)
    }
}

/// A builder VM, which starts when it is first needed and ends when this is dropped.
pub struct FileOps<'a> {
    services: &'a Services,
    vm: Option<Box<dyn BuilderVm>>,
}

impl<'a> FileOps<'a> {
    pub fn new(services: &'a Services) -> Self {
        Self { services, vm: None }
    }

    /// Makes and stores the layer that puts `sources` into the image with these `layers`. Returns `None` if that
    /// changes nothing.
    pub async fn make_layer(
        &mut self,
        disk: &mut StageDisk<'_>,
        layers: &[Digest],
        placement: Placement,
        mut sources: Vec<Source>,
    ) -> Result<Option<LeasedLayer>> {
        let is_one_directory = matches!(&sources[..], [only] if only.is_directory());
        let tree = sources.pop_if(|_| is_one_directory);
        let tree = tree.map(|source| Tree::new(source, &placement));
        let request = Request::MakeLayer(placement);
        let Connection {
            mut reader,
            mut writer,
        } = self.send_request(disk, layers, &request).await?;
        if let Some(tree) = tree {
            let ((), directories) = tokio::try_join!(
                send_sources(vec![tree.clone()], &mut writer),
                BuildContext::from_tar(&self.services.store, guest_reader(reader))
            )?;
            let images = self.services.images.clone();
            return on_blocking_thread(move || tree.store(directories, &images).map(Some)).await;
        }
        let ((), layer) = tokio::try_join!(
            send_sources(sources, &mut writer),
            self.services.images.receive_layer(&mut reader)
        )?;
        Ok(layer)
    }

    /// Reads what `patterns` match in the image with these `layers`. In the context that this returns, each match is
    /// in a numbered directory of its own.
    pub async fn read_sources(
        self,
        layers: &[Digest],
        patterns: Vec<String>,
    ) -> Result<BuildContext> {
        self.read(layers, Request::ReadSources(patterns)).await
    }

    async fn read(mut self, layers: &[Digest], request: Request) -> Result<BuildContext> {
        let mut disk = StageDisk::new(&self.services.images);
        // The writer is kept, so that the connection stays open in both directions until the tar has been read.
        let Connection {
            reader,
            writer: _writer,
        } = self.send_request(&mut disk, layers, &request).await?;
        BuildContext::from_tar(&self.services.store, guest_reader(reader)).await
    }

    /// Gives the VM the image with these `layers` as its disk, and sends `request` to its init. What the guest writes
    /// to that disk goes to a temporary file, and is thrown away.
    async fn send_request(
        &mut self,
        disk: &mut StageDisk<'_>,
        layers: &[Digest],
        request: &Request,
    ) -> Result<Connection> {
        let vm = match self.vm.take() {
            Some(vm) => vm,
            None => self.services.builders.start().await?,
        };
        let deltas = disk.open(layers).await?;
        let scratch = self.services.store.temporary_file("the step's disk")?;
        let runner = self.vm.insert(vm).runner();
        runner.open_layer(scratch, deltas).await?;
        let ((), connection) = runner.call_init(request).await?;
        Ok(connection)
    }
}

impl Build {
    /// Reads these `paths` of an image, with all that they hold, into a context in which they have the same paths.
    pub(super) async fn read_trees(
        &self,
        image: &PinnedImage,
        paths: Vec<String>,
    ) -> Result<Arc<BuildContext>> {
        let file_ops = FileOps::new(&self.services);
        let files = file_ops.read(&image.layers, Request::ReadTrees(paths));
        files.await.map(Arc::new)
    }
}

/// Sends the guest one tar for each source. The tars are written on a blocking thread, since that reads the context.
pub async fn send_sources(sources: Vec<impl Tar>, guest: &mut FrameWriter) -> Result<()> {
    let (sender, mut chunks) = mpsc::channel(QUEUED_CHUNKS);
    let write = on_blocking_thread(move || write_tars(&sources, &sender).context("read a source"));
    let relay = async {
        while let Some(chunk) = chunks.recv().await {
            // Sending fails if the guest has given up, and then its reply says why.
            let _ = match chunk {
                Chunk::Data(bytes) => guest.data(&bytes).await,
                Chunk::EndOfTar => guest.end().await,
            };
        }
        Ok(())
    };
    tokio::try_join!(write, relay)?;
    Ok(())
}

fn write_tars(sources: &[impl Tar], sender: &mpsc::Sender<Chunk>) -> io::Result<()> {
    let writer = ChunkWriter {
        sender,
        max_bytes: MAX_DATA,
        message: Chunk::Data,
    };
    let mut sink = BufWriter::with_capacity(MAX_DATA, writer);
    for source in sources {
        source.write_tar(&mut sink)?;
        sink.flush()?;
        blocking_send(sender, Chunk::EndOfTar)?;
    }
    Ok(())
}

enum Chunk {
    Data(Vec<u8>),
    EndOfTar,
}

/// Reads a guest's data frames as one stream of bytes. It may be used only on one of the runtime's blocking threads.
fn guest_reader(mut frames: FrameReader) -> impl Read {
    ChunkReader::new(move || {
        Handle::current()
            .block_on(frames.data())
            .map_err(io::Error::other)
    })
}
