//! Accepting connections, and the limits on each.

use std::io;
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

use crate::MOST_IDLE;
use crate::crowd::{Crowd, Seat};

/// A further connection takes the place of another.
const MOST_CONNECTIONS: usize = 2048;
/// A request holds its connection twice, one to the store, and a file or both ends of a pipe.
const DESCRIPTORS_EACH: u64 = 6;
/// The largest head of a request, and the most that is buffered for a request in each direction.
const MOST_BUFFERED: u32 = 128 << 10;
/// The requests under way on one HTTP/2 connection.
const MOST_STREAMS: u32 = 32;
/// What an HTTP/2 caller may send ahead for one request.
const WINDOW_BYTES: u32 = 1 << 20;
const LINGER: Duration = Duration::from_secs(2);
/// How long a stop waits for requests that are under way.
const DRAIN: Duration = Duration::from_secs(5);
/// Accepting fails when descriptors or memory run out, and would fail again at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub async fn serve(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    routes: Router,
    terminated: impl Future<Output = ()>,
) {
    let possible = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTORS_EACH;
    let crowd = Crowd::of_at_most(possible.min(MOST_CONNECTIONS as u64) as usize);
    let (stop, mut terminated) = (GracefulShutdown::new(), std::pin::pin!(terminated));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = &mut terminated => break,
        };
        match accepted {
            Ok((stream, _)) => {
                let (tls, routes, stop) = (tls.clone(), routes.clone(), stop.watcher());
                // A caller that breaks off is not worth a line in the log.
                tokio::spawn(crowd.seat(|seat| attend(stream, tls, routes, seat, stop)));
            }
            Err(error) => {
                log::warn!("cannot accept an HTTP connection: {error}");
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
    let _ = timeout(DRAIN, stop.shutdown()).await;
}

async fn attend(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    routes: Router,
    seat: Seat,
    stop: Watcher,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // The kernel drops a caller that stops reading its answer.
    rustix::net::sockopt::set_tcp_user_timeout(&stream, MOST_IDLE.as_millis() as u32)?;
    let (stream, http) = (stream.into_std()?, auto::Builder::new(TokioExecutor::new()));
    let (afterwards, stream) = (stream.try_clone()?, TcpStream::from_std(stream)?);
    match tls {
        None => converse(stream, http.http1_only(), routes, seat, stop).await?,
        Some(tls) => {
            let stream = timeout(MOST_IDLE, tls.accept(stream)).await??;
            let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            let http = if is_http2 { http.http2_only() } else { http.http1_only() };
            converse(stream, http, routes, seat, stop).await?;
        }
    }
    // Closing with a refused body unread would reset the connection, and could lose the refusal.
    let mut stream = TcpStream::from_std(afterwards)?;
    stream.shutdown().await?;
    timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await?.map(drop)
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    mut http: auto::Builder<TokioExecutor>,
    routes: Router,
    seat: Seat,
    stop: Watcher,
) -> io::Result<()> {
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(MOST_IDLE)
        .max_buf_size(MOST_BUFFERED as usize);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(MOST_IDLE / 2)
        .keep_alive_timeout(MOST_IDLE / 2)
        .max_concurrent_streams(MOST_STREAMS)
        .max_header_list_size(MOST_BUFFERED)
        .max_send_buf_size(MOST_BUFFERED as usize)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(4 * WINDOW_BYTES);
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(seat.clone());
        routes.call(request)
    });
    let served = stop.watch(http.serve_connection(TokioIo::new(stream), service));
    served.await.map_err(io::Error::other)
}
