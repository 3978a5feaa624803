//! Accepting connections, and the limits on each.

use std::io;
use std::task::Poll;
use std::time::Duration;

use axum::Router;
use hyper::Request;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::IDLE_TIMEOUT;
use crate::connection_table::{ConnectionHandle, ConnectionTable};

/// Past this many, each new connection evicts an old one.
const MAX_CONNECTIONS: usize = 2048;
/// A request holds two descriptors of its connection, a socket to the store, and a file or a pipe's ends.
const DESCRIPTORS_PER_CONNECTION: u64 = 6;
/// The largest head of a request, and the most that is buffered for a request in each direction.
const MAX_BUFFER_BYTES: u32 = 128 << 10;
/// The requests under way on one HTTP/2 connection.
const MAX_STREAMS: u32 = 32;
/// What an HTTP/2 caller may send ahead for one request.
const WINDOW_BYTES: u32 = 1 << 20;
/// How long a closing connection's unread input is drained.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long shutdown waits for requests that are under way.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// Accepting fails when descriptors or memory run out, and would fail again at once.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub async fn serve(
    mut listeners: Vec<TcpListener>,
    tls: Option<TlsAcceptor>,
    routes: Router,
    terminated: impl Future<Output = ()>,
) {
    let possible =
        getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTORS_PER_CONNECTION;
    let table = ConnectionTable::with_capacity(possible.min(MAX_CONNECTIONS as u64) as usize);
    let (stop, mut terminated) = (GracefulShutdown::new(), std::pin::pin!(terminated));
    loop {
        let accepted = tokio::select! {
            accepted = std::future::poll_fn(|context| {
                let mut polled = listeners.iter().map(|it| it.poll_accept(context));
                polled.find(Poll::is_ready).unwrap_or(Poll::Pending)
            }) => accepted,
            () = &mut terminated => break,
        };
        // A flood at one address must not starve another.
        listeners.rotate_left(1);
        match accepted {
            Ok((stream, _)) => {
                let (tls, routes, stop) = (tls.clone(), routes.clone(), stop.watcher());
                // A caller that breaks off is not worth a line in the log.
                tokio::spawn(
                    table.register(|connection| serve_tcp(stream, tls, routes, connection, stop)),
                );
            }
            Err(error) => {
                log::warn!("cannot accept an HTTP connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
    let _ = timeout(DRAIN_TIMEOUT, stop.shutdown()).await;
}

async fn serve_tcp(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    routes: Router,
    connection: ConnectionHandle,
    stop: Watcher,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // The kernel drops a caller that stops reading its answer.
    rustix::net::sockopt::set_tcp_user_timeout(&stream, IDLE_TIMEOUT.as_millis() as u32)?;
    let (stream, http) = (stream.into_std()?, auto::Builder::new(TokioExecutor::new()));
    let (duplicate, stream) = (stream.try_clone()?, TcpStream::from_std(stream)?);
    match tls {
        None => serve_http(stream, http.http1_only(), routes, connection, stop).await?,
        Some(tls) => {
            let stream = timeout(IDLE_TIMEOUT, tls.accept(stream)).await??;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            let http = if is_http2 { http.http2_only() } else { http.http1_only() };
            serve_http(stream, http, routes, connection, stop).await?;
        }
    }
    // Closing with a refused body unread would reset the connection, and could lose the refusal.
    let mut stream = TcpStream::from_std(duplicate)?;
    stream.shutdown().await?;
    timeout(LINGER_TIMEOUT, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await?.map(drop)
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    mut http: auto::Builder<TokioExecutor>,
    routes: Router,
    connection: ConnectionHandle,
    stop: Watcher,
) -> io::Result<()> {
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_BUFFER_BYTES as usize);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(IDLE_TIMEOUT / 2)
        .keep_alive_timeout(IDLE_TIMEOUT / 2)
        .max_concurrent_streams(MAX_STREAMS)
        .max_header_list_size(MAX_BUFFER_BYTES)
        .max_send_buf_size(MAX_BUFFER_BYTES as usize)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(4 * WINDOW_BYTES);
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(connection.clone());
        routes.call(request)
    });
    let served = stop.watch(http.serve_connection(TokioIo::new(stream), service));
    served.await.map_err(io::Error::other)
}
