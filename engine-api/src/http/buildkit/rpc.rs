//! The gRPC server of one `/grpc` connection: which function serves each call.

use std::convert::Infallible;
use std::sync::Arc;

use bollard_buildkit_proto::moby::buildkit::v1::BytesMessage;
use futures_util::stream::{self, Stream};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::TokioExecutor;
use tonic::server::Grpc;
use tonic::{Response, Status};
use tonic_prost::ProstCodec;

use super::failure::status_of;
use super::jobs::Jobs;
use crate::audit::Who;
use crate::containers::Caller;
use crate::engine::Engine;
use crate::error::Result;
use crate::http::h2c;
use crate::http::unsupported::unsupported;

/// The most calls that may be under way on one connection. A build has three.
const MAX_CALLS: u32 = 3000;
/// The header in which each call of the service `LLBBridge` names its build.
const BUILD_ID: &str = "buildkit-controlapi-buildid";

type HttpRequest = hyper::Request<Incoming>;
type HttpResponse = hyper::Response<tonic::body::Body>;

/// All that the calls on one connection share. No other connection can see its builds.
pub struct Server {
    pub(super) engine: Arc<Engine>,
    pub(super) who: Who,
    pub(super) jobs: Jobs,
}

/// Serves a call that has one message each way.
async fn unary<Q, A, F>(request: HttpRequest, handle: impl Fn(Q) -> F + Send) -> HttpResponse
where
    Q: prost::Message + Default + 'static,
    A: prost::Message + 'static,
    F: Future<Output = Result<A, Status>>,
{
    let service = tower::service_fn(move |request: tonic::Request<Q>| {
        let answer = handle(request.into_inner());
        async { answer.await.map(Response::new) }
    });
    let mut grpc = Grpc::new(ProstCodec::<A, Q>::default());
    grpc.unary(service, request).await
}

/// Serves a call that answers one message with a stream.
async fn streaming<Q, A, S>(
    request: HttpRequest,
    handle: impl Fn(Q) -> Result<S> + Send,
) -> HttpResponse
where
    Q: prost::Message + Default + 'static,
    A: prost::Message + 'static,
    S: Stream<Item = Result<A, Status>> + Send + 'static,
{
    let service = tower::service_fn(move |request: tonic::Request<Q>| {
        let answer = handle(request.into_inner());
        std::future::ready(answer.map(Response::new).map_err(status_of))
    });
    let mut grpc = Grpc::new(ProstCodec::<A, Q>::default());
    grpc.server_streaming(service, request).await
}

/// Ends a session that a client tunnels through gRPC. Bake opens one so that targets share a folder, and then each
/// target's own session serves as well.
async fn end_tunnel(request: HttpRequest) -> HttpResponse {
    let service = tower::service_fn(|_: tonic::Request<tonic::Streaming<BytesMessage>>| {
        std::future::ready(Ok(Response::new(stream::empty())))
    });
    let mut grpc = Grpc::new(ProstCodec::<BytesMessage, BytesMessage>::default());
    grpc.streaming(service, request).await
}

impl Server {
    pub fn new(engine: Arc<Engine>, who: Who) -> Arc<Self> {
        Arc::new(Self {
            engine,
            who,
            jobs: Jobs::default(),
        })
    }

    /// Serves calls until the client hangs up. A call that the client abandons is dropped, which cancels its work.
    pub async fn serve(self: Arc<Self>, stream: h2c::Stream) -> hyper::Result<()> {
        let service = hyper::service::service_fn(move |request| {
            let server = self.clone();
            async move { Ok::<_, Infallible>(server.route(request).await) }
        });
        http2::Builder::new(TokioExecutor::new())
            .max_concurrent_streams(MAX_CALLS)
            .serve_connection(stream, service)
            .await
    }

    /// Looks the client up anew, since a container may have been removed while its connection lasted.
    pub(super) fn caller(&self) -> Result<Caller> {
        self.engine.containers.caller(self.who.clone())
    }

    async fn route(&self, request: HttpRequest) -> HttpResponse {
        let path = request.uri().path().to_owned();
        tracing::debug!("gRPC {path}");
        let id = request.headers().get(BUILD_ID);
        let id = id.and_then(|id| id.to_str().ok()).unwrap_or_default();
        let id = &id.to_owned();
        match path.strip_prefix("/moby.buildkit.v1.").unwrap_or_default() {
            "Control/Solve" => unary(request, |call| self.solve(call)).await,
            "Control/Status" => streaming(request, |call| self.status(call)).await,
            "Control/Session" => end_tunnel(request).await,
            "Control/ListWorkers" => unary(request, |call| self.list_workers(call)).await,
            "Control/Info" => unary(request, |call| self.info(call)).await,
            "Control/DiskUsage" => unary(request, |call| self.disk_usage(call)).await,
            "Control/Prune" => streaming(request, |call| self.prune(call)).await,
            "frontend.LLBBridge/Ping" => unary(request, |call| self.ping(call)).await,
            "frontend.LLBBridge/Solve" => {
                unary(request, |call| self.solve_frontend(id, call)).await
            }
            "frontend.LLBBridge/Evaluate" => unary(request, |call| self.evaluate(call)).await,
            "frontend.LLBBridge/Return" => unary(request, |call| self.take_return(id, call)).await,
            method => {
                let reason = if method.contains("BuildHistory") {
                    "it keeps no history of builds"
                } else {
                    "it builds Dockerfiles only"
                };
                Status::unimplemented(unsupported(&path, reason).to_string()).into_http()
            }
        }
    }
}
