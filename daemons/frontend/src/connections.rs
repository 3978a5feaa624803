//! Accepting connections, and the limits on each.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::MOST_IDLE;

/// Further connections wait in the kernel's backlog.
const MOST_CONNECTIONS: usize = 2048;
/// The largest head of a request, and the most that is buffered in each direction.
const MOST_BUFFERED: usize = 128 << 10;
const LINGER: Duration = Duration::from_secs(2);
/// Accepting fails when descriptors or memory run out, and would fail again at once.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

pub async fn serve(listener: TcpListener, routes: Router) -> anyhow::Result<()> {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    loop {
        let place = places.clone().acquire_owned().await?;
        match listener.accept().await {
            Ok((stream, _)) => {
                let routes = routes.clone();
                tokio::spawn(async move {
                    // A caller that breaks off is not worth a line in the log.
                    let _ = converse(stream, routes).await;
                    drop(place);
                });
            }
            Err(error) => {
                log::warn!("cannot accept an HTTP connection: {error}");
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
}

async fn converse(mut stream: TcpStream, routes: Router) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // The kernel drops a caller that stops reading its answer.
    rustix::net::sockopt::set_tcp_user_timeout(&stream, MOST_IDLE.as_millis() as u32)?;
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(MOST_IDLE)
        .max_buf_size(MOST_BUFFERED)
        .serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(routes))
        .await
        .map_err(io::Error::other)?;
    // Closing with a refused body unread would reset the connection, and could lose the refusal.
    stream.shutdown().await?;
    tokio::time::timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await??;
    Ok(())
}
