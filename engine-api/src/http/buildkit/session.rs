//! A client's session: the connection on which the daemon calls the client, for secrets, SSH agents and credentials, and
//! for files (`files.rs`).

use std::sync::Arc;

use bollard_buildkit_proto::moby::buildkit::secrets::v1::{GetSecretRequest, GetSecretResponse};
use bollard_buildkit_proto::moby::buildkit::v1::BytesMessage;
use bollard_buildkit_proto::moby::filesync::v1::{CredentialsRequest, CredentialsResponse};
use bollard_buildkit_proto::moby::sshforward::v1::{CheckAgentRequest, CheckAgentResponse};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, stream};
use hyper::Uri;
use hyper::client::conn::http2::{self, SendRequest};
use hyper::http::uri::PathAndQuery;
use hyper_util::rt::TokioExecutor;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tonic::client::Grpc;
use tonic::metadata::MetadataMap;
use tonic::{Code, Extensions, Status, Streaming};
use tonic_prost::ProstCodec;

use super::sessions;
use crate::audit::Who;
use crate::build::{BuildContext, Client, FolderRequest, Services, Transferred};
use crate::error::{Error, Result};
use crate::http::h2c;
use crate::images::Credentials;

/// The largest secret that a client may give, as for BuildKit.
const MAX_SECRET_BYTES: usize = 500 << 10;
/// The most bytes of a step's request to an SSH agent that go into one message.
const AGENT_CHUNK_BYTES: usize = 32 << 10;

/// One open session.
pub struct Session {
    connection: SendRequest<tonic::body::Body>,
    pub(super) services: Services,
    /// Tells this client's folders from all others, and is the same in its next session for the same project.
    pub(super) folder_key: String,
}

/// Turns the failure of a call to the client into an error that names the `action`.
pub fn failed(action: &str) -> impl Fn(Status) -> Error {
    move |status| Error::Invalid(format!("{action}: {}", status.message()))
}

/// Makes a header's value of a user's text.
pub fn header_value(text: &str) -> Result<tonic::metadata::AsciiMetadataValue> {
    let invalid = |_| Error::Invalid(format!("{text:?} must be printable ASCII"));
    text.parse().map_err(invalid)
}

impl Session {
    /// Lets builds find the session until the client closes it.
    pub async fn serve(
        stream: h2c::Stream,
        services: Services,
        who: Who,
        id: String,
        shared_key: String,
    ) -> hyper::Result<()> {
        let (connection, closed) = http2::handshake(TokioExecutor::new(), stream).await?;
        let session = Self {
            connection,
            services,
            folder_key: format!("{} {shared_key:?}", sessions::owner(&who)),
        };
        match sessions::register(&who, id, session) {
            Some(_registration) => closed.await,
            None => Ok(()),
        }
    }

    /// Calls a `method` of the client's. Every kind of gRPC call is such a pair of streams on the wire.
    pub(super) async fn open<Q: Message + 'static, A: Message + Default + 'static>(
        &self,
        method: &'static str,
        headers: MetadataMap,
        messages: impl Stream<Item = Q> + Send + 'static,
    ) -> Result<Streaming<A>, Status> {
        let mut connection = self.connection.clone();
        let transport = tower::service_fn(move |request| connection.send_request(request));
        let mut grpc = Grpc::with_origin(transport, Uri::from_static("http://localhost"));
        let request = tonic::Request::from_parts(headers, Extensions::default(), messages);
        let path = PathAndQuery::from_static(method);
        let codec = ProstCodec::<Q, A>::default();
        Ok(grpc.streaming(request, path, codec).await?.into_inner())
    }

    async fn call<Q: Message + 'static, A: Message + Default + 'static>(
        &self,
        method: &'static str,
        message: Q,
    ) -> Result<A, Status> {
        let answers = self.open(method, MetadataMap::new(), stream::iter([message]));
        let answer = answers.await?.message().await?;
        answer.ok_or_else(|| Status::internal("the client sent no answer"))
    }

    async fn get_secret(&self, id: &str) -> Result<Option<Vec<u8>>> {
        let request = GetSecretRequest {
            id: id.to_owned(),
            ..GetSecretRequest::default()
        };
        let method = "/moby.buildkit.secrets.v1.Secrets/GetSecret";
        match self.call(method, request).await {
            Ok(GetSecretResponse { data }) if data.len() <= MAX_SECRET_BYTES => Ok(Some(data)),
            Ok(_) => Err(Error::Invalid(format!(
                "secret {id} is over the limit of {MAX_SECRET_BYTES} bytes"
            ))),
            // A client that has no secrets may not have the service at all.
            Err(status) if matches!(status.code(), Code::NotFound | Code::Unimplemented) => {
                Ok(None)
            }
            Err(status) => Err(failed(&format!("secret {id}"))(status)),
        }
    }

    async fn get_credentials(&self, domain: &str) -> Result<Credentials> {
        let host = match domain {
            "docker.io" => "registry-1.docker.io",
            other => other,
        };
        let request = CredentialsRequest {
            host: host.to_owned(),
        };
        match self
            .call("/moby.filesync.v1.Auth/Credentials", request)
            .await
        {
            Ok(CredentialsResponse { username, secret }) => {
                Ok(Credentials::from_secret(username, secret))
            }
            Err(status) if status.code() == Code::Unimplemented => Ok(Credentials::default()),
            Err(status) => Err(failed("get the client's credentials")(status)),
        }
    }

    async fn forward_agent(&self, id: &str, step: UnixStream) -> Result<()> {
        let (reader, mut writer) = step.into_split();
        let requests = stream::unfold(reader, |mut reader| async {
            let mut data = Vec::with_capacity(AGENT_CHUNK_BYTES);
            let count = reader.read_buf(&mut data).await.ok()?;
            (count > 0).then_some((BytesMessage { data }, reader))
        });
        let mut headers = MetadataMap::new();
        headers.insert("buildkit.ssh.id", header_value(id)?);
        let failed = failed("call the agent");
        let answers = self.open("/moby.sshforward.v1.SSH/ForwardAgent", headers, requests);
        let mut answers = answers.await.map_err(&failed)?;
        while let Some(BytesMessage { data }) = answers.message().await.map_err(&failed)? {
            writer.write_all(&data).await.map_err(Error::invalid)?;
        }
        Ok(())
    }
}

impl Client for Session {
    fn folder<'a>(&'a self, request: FolderRequest<'a>) -> BoxFuture<'a, Result<Transferred>> {
        self.receive_folder(request).boxed()
    }

    fn upload<'a>(&'a self, url: &'a str) -> BoxFuture<'a, Result<Option<BuildContext>>> {
        self.receive_upload(url).boxed()
    }

    fn secret<'a>(&'a self, id: &'a str) -> BoxFuture<'a, Result<Option<Vec<u8>>>> {
        self.get_secret(id).boxed()
    }

    fn has_agent<'a>(&'a self, id: &'a str) -> BoxFuture<'a, bool> {
        let request = CheckAgentRequest { id: id.to_owned() };
        let answer = self.call("/moby.sshforward.v1.SSH/CheckAgent", request);
        answer
            .map(|answer| matches!(answer, Ok(CheckAgentResponse {})))
            .boxed()
    }

    fn relay_to_agent(
        self: Arc<Self>,
        id: String,
        step: UnixStream,
    ) -> BoxFuture<'static, Result<()>> {
        async move { self.forward_agent(&id, step).await }.boxed()
    }

    fn credentials<'a>(&'a self, domain: &'a str) -> BoxFuture<'a, Result<Credentials>> {
        self.get_credentials(domain).boxed()
    }
}
