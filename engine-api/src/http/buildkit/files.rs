//! Moves files over a session: a folder or a tar from the client, and a build's result to it. The crate
//! `bulkhead-filesync` describes and checks the packets for folders.

use std::io::{self, BufWriter, Read, Write};
use std::sync::Arc;

use bollard_buildkit_proto::moby::buildkit::v1::BytesMessage;
use bulkhead_filesync::{Event, Packet, PacketType, Receiver, packet, stat_packet};
use bulkhead_tar::{END_OF_ARCHIVE, EntryType};
use futures_util::{StreamExt, stream};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::{block_in_place, spawn_blocking};
use tonic::Streaming;
use tonic::metadata::MetadataMap;

use super::session::{Session, failed, header_value};
use crate::build::{BuildContext, FolderRequest, FolderTransfer, Source, Transferred};
use crate::chunks::{ChunkReader, ChunkWriter, blocking_send};
use crate::error::{Context, Error, Result};

/// The start of the URL under which a client offers the tar on its standard input.
const UPLOAD_URL: &str = "http://buildkit-session";
const SEND_METHOD: &str = "/moby.filesync.v1.FileSend/DiffCopy";
/// The most packets that are stored in one go, which saves leaving the runtime for each.
const PACKETS_PER_BATCH: usize = 256;
/// The most bytes of a file in one message to the client.
const CHUNK_BYTES: usize = 64 << 10;
/// How many messages may wait for the client to read them.
const QUEUED_MESSAGES: usize = 16;

/// Adds a header with several values. If any is not printable ASCII, all are escaped as in a URL's query.
fn append_all(headers: &mut MetadataMap, keys: [&'static str; 2], values: &[String]) -> Result<()> {
    let [key, encoded_key] = keys;
    let is_plain = |value: &String| value.bytes().all(|byte| byte.is_ascii_graphic());
    let must_escape = !values.iter().all(is_plain);
    if must_escape {
        headers.insert(encoded_key, header_value("1")?);
    }
    for value in values {
        let escaped: String = form_urlencoded::byte_serialize(value.as_bytes()).collect();
        let value = header_value(if must_escape { &escaped } else { value })?;
        headers.append(key, value);
    }
    Ok(())
}

fn folder_headers(request: &FolderRequest) -> Result<MetadataMap> {
    /// `MetadataMap` panics somewhat above this.
    const MAX_PATTERNS: usize = 20_000;
    if request.paths.len() + request.excludes.len() > MAX_PATTERNS {
        return Err(Error::Invalid(format!(
            "the step's sources and .dockerignore are over the limit of {MAX_PATTERNS} patterns"
        )));
    }
    let mut headers = MetadataMap::new();
    for (keys, values) in [
        (
            ["dir-name", "dir-name-encoded"],
            &[request.name.to_owned()][..],
        ),
        (["followpaths", "followpaths-encoded"], request.paths),
        (
            ["exclude-patterns", "exclude-patterns-encoded"],
            request.excludes,
        ),
    ] {
        append_all(&mut headers, keys, values)?;
    }
    Ok(headers)
}

/// Stores what one packet brings, and asks for a file that is new. Returns the number of files' bytes in the packet.
fn store(
    packet: Packet,
    receiver: &mut Receiver,
    transfer: &mut FolderTransfer,
    requests: &mpsc::UnboundedSender<Packet>,
) -> Result<u64> {
    match receiver.accept(packet).map_err(Error::invalid)? {
        Some(Event::Entry {
            entry,
            modified_nanos,
        }) => {
            if let Some(offset) = transfer.add(entry, modified_nanos)? {
                // This fails only if the call has ended, and then so does the next read.
                let _ = requests.send(receiver.request(offset));
            }
            Ok(0)
        }
        Some(Event::Data { offset, bytes }) => {
            transfer.write(offset, &bytes)?;
            Ok(bytes.len() as u64)
        }
        None => Ok(0),
    }
}

impl Session {
    pub(super) async fn receive_folder(&self, request: FolderRequest<'_>) -> Result<Transferred> {
        let action = format!("read the client's folder {:?}", request.name);
        let failed = failed(&action);
        let key = format!("{} {}", self.folder_key, request.name);
        let folders = &self.services.cache.folders;
        let mut transfer = folders.begin(&self.services.store, key).await?;
        // The client may not read requests until its list has been read, so they must never have to wait. There is at
        // most one for each entry of the list, which has a limit.
        let (requests, mut queue) = mpsc::unbounded_channel();
        let queue = stream::poll_fn(move |context| queue.poll_recv(context));
        let method = "/moby.filesync.v1.FileSync/DiffCopy";
        let packets = self.open(method, folder_headers(&request)?, queue).await;
        let mut batches = packets.map_err(&failed)?.ready_chunks(PACKETS_PER_BATCH);
        let mut receiver = Receiver::default();
        let mut bytes = 0;
        while !receiver.is_complete() {
            let batch = batches.next().await;
            let batch = batch.ok_or_else(|| Error::Invalid(format!("{action}: it broke off")))?;
            block_in_place(|| {
                batch.into_iter().try_for_each(|packet| {
                    let packet = packet.map_err(&failed)?;
                    let stored = store(packet, &mut receiver, &mut transfer, &requests);
                    bytes += stored.map_err(|error| error.prefixed(&action))?;
                    Ok::<_, Error>(())
                })
            })?;
        }
        // All has arrived, so it does not matter whether the client takes this, or what it answers.
        let _ = requests.send(packet(PacketType::PacketFin, 0, Vec::new()));
        batches.next().await;
        let files = transfer.finish();
        Ok(Transferred { files, bytes })
    }

    pub(super) async fn receive_upload(&self, url: &str) -> Result<Option<BuildContext>> {
        let path = url.strip_prefix(UPLOAD_URL);
        let Some(path) = path.filter(|path| path.starts_with('/')) else {
            return Ok(None);
        };
        let mut headers = MetadataMap::new();
        headers.insert("urlhost", header_value("buildkit-session")?);
        headers.insert("urlpath", header_value(path)?);
        let nothing = stream::pending::<BytesMessage>();
        let failed = failed("read the client's standard input");
        let chunks = self.open("/moby.upload.v1.Upload/Pull", headers, nothing);
        let reader = client_reader(chunks.await.map_err(&failed)?);
        let files = BuildContext::from_tar(&self.services.store, reader).await?;
        Ok(Some(files))
    }

    /// Sends `files` as one tar, to the client's output with this `number`.
    pub(super) async fn send_tar(&self, number: usize, files: Arc<Source>) -> Result<()> {
        let (sender, mut queue) = mpsc::channel(QUEUED_MESSAGES);
        let write = spawn_blocking(move || {
            let mut sink = client_writer(&sender, |data| BytesMessage { data });
            files.write_tar(&mut sink)?;
            sink.write_all(END_OF_ARCHIVE)?;
            sink.flush()
        });
        let queue = stream::poll_fn(move |context| queue.poll_recv(context));
        let failed = failed("send the tar");
        let answers = self.open(SEND_METHOD, output_headers(number)?, queue).await;
        let mut answers: Streaming<BytesMessage> = answers.map_err(&failed)?;
        while answers.message().await.map_err(&failed)?.is_some() {}
        write.await.context("pack the tar")?.context("pack the tar")
    }

    /// Sends `files` as a folder, to the client's output with this `number`.
    pub(super) async fn send_folder(&self, number: usize, files: Arc<Source>) -> Result<()> {
        let (sender, mut queue) = mpsc::channel(QUEUED_MESSAGES);
        // The client asks for each file once, and must never have to wait while the list is sent.
        let count = block_in_place(|| files.entries().count());
        let (requests, requested) = mpsc::channel(count + 1);
        let write = spawn_blocking(move || serve_folder(&files, requested, &sender));
        let queue = stream::poll_fn(move |context| queue.poll_recv(context));
        let failed = failed("send the files");
        let answers = self.open(SEND_METHOD, output_headers(number)?, queue).await;
        let mut answers: Streaming<Packet> = answers.map_err(&failed)?;
        while let Some(answer) = answers.message().await.map_err(&failed)? {
            let request = match answer.r#type() {
                PacketType::PacketReq => Some(answer.id),
                PacketType::PacketFin => None,
                _ => return Err(Error::invalid(String::from_utf8_lossy(&answer.data))),
            };
            if requests.send(request).await.is_err() {
                break;
            }
        }
        drop(requests);
        write
            .await
            .context("send the files")?
            .context("send the files")
    }
}

fn output_headers(number: usize) -> Result<MetadataMap> {
    let mut headers = MetadataMap::new();
    let value = header_value(&number.to_string())?;
    headers.insert("buildkit-attachable-exporter-id", value);
    Ok(headers)
}

/// Lists `files`, and sends those whose ids are `requested`, until a request is `None`. This blocks.
fn serve_folder(
    files: &Source,
    mut requested: mpsc::Receiver<Option<u32>>,
    client: &mpsc::Sender<Packet>,
) -> io::Result<()> {
    let send = |packet| blocking_send(client, packet);
    let mut contents = Vec::new();
    for (mut entry, node) in files.entries() {
        // A client that is not root could not make a device.
        if !matches!(entry.kind, EntryType::Char | EntryType::Block) {
            contents.push((entry.kind == EntryType::Regular).then_some(node));
            entry.owner = (0, 0);
            let listed = stat_packet(&entry).inspect_err(|error| {
                // The error is returned in any case.
                let _ = send(packet(PacketType::PacketErr, 0, error.to_string().into()));
            });
            send(listed?)?;
        }
    }
    send(Packet::default())?;
    while let Some(id) = requested
        .blocking_recv()
        .ok_or(io::ErrorKind::UnexpectedEof)?
    {
        let node = contents.get_mut(id as usize).and_then(Option::take);
        let node =
            node.ok_or_else(|| io::Error::other("the client asked for no file of the list"))?;
        let data = |bytes| packet(PacketType::PacketData, id, bytes);
        let mut sink = client_writer(client, data);
        io::copy(&mut files.content(node), &mut sink)?;
        sink.flush()?;
        send(data(Vec::new()))?;
    }
    send(packet(PacketType::PacketFin, 0, Vec::new()))
}

/// Sends the client what a blocking thread writes, as the messages that `message` makes.
fn client_writer<M>(sender: &mpsc::Sender<M>, message: impl Fn(Vec<u8>) -> M) -> impl Write {
    let writer = ChunkWriter {
        sender,
        max_bytes: CHUNK_BYTES,
        message,
    };
    BufWriter::with_capacity(CHUNK_BYTES, writer)
}

/// Reads a client's messages as one stream of bytes. It may be used only on one of the runtime's blocking threads.
fn client_reader(mut messages: Streaming<BytesMessage>) -> impl Read {
    ChunkReader::new(move || {
        let next = Handle::current().block_on(messages.message());
        let next = next.map_err(|status| io::Error::other(status.message()))?;
        Ok(next.map(|message| message.data))
    })
}
