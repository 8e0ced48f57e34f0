//! Stock hyper on `aio::Stream`: an echo server for HTTP/1.1 and one for HTTP/2, with their clients.
//!
//! Both sides run in this process, at the address that is given or else on `soft0`'s loopback.
#![forbid(unsafe_code)]

use std::convert::Infallible;
use std::error::Error;
use std::time::Instant;

use anyverbs::Device;
use anyverbs::aio::Connector;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response, client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const REQUESTS: usize = 200;

async fn echo(request: Request<Incoming>) -> std::result::Result<Response<Incoming>, Infallible> {
    Ok(Response::new(request.into_body()))
}

/// Posts bodies of up to 1 MiB, and checks each reply.
async fn ask(
    version: &str,
    mut send: impl AsyncFnMut(Request<Full<Bytes>>) -> hyper::Result<Response<Incoming>>,
) -> Result {
    let start = Instant::now();
    for number in 0..REQUESTS {
        let body = Bytes::from(vec![number as u8; 1 << (number % 21)]);
        let reply = send(Request::post("http://rdma/echo").body(Full::new(body.clone()))?).await?;
        if reply.collect().await?.to_bytes() != body {
            return Err(format!("reply {number} is wrong").into());
        }
    }
    println!("{version}: checked {REQUESTS} replies in {:.1?}", start.elapsed());
    Ok(())
}

#[tokio::main]
async fn main() -> Result {
    let (device, address) = match std::env::args().nth(1) {
        Some(address) => (Device::open_best()?, address),
        None => (Device::open("soft0")?, "127.0.0.1:0".into()),
    };
    let connector = Connector::new(&device.alloc_pd()?)?;
    let listener = connector.listen(address).await?;
    let connect = async || {
        let client = connector.connect_stream(listener.local_addr());
        let (client, server) = tokio::try_join!(client, listener.accept_stream())?;
        anyverbs::Result::<_>::Ok((TokioIo::new(client), TokioIo::new(server)))
    };

    let (ours, theirs) = connect().await?;
    tokio::spawn(server::conn::http1::Builder::new().serve_connection(theirs, service_fn(echo)));
    let (mut sender, connection) = client::conn::http1::handshake(ours).await?;
    tokio::spawn(connection);
    ask("HTTP/1.1", async |request| {
        sender.ready().await?;
        sender.send_request(request).await
    })
    .await?;

    let (ours, theirs) = connect().await?;
    let builder = server::conn::http2::Builder::new(TokioExecutor::new());
    tokio::spawn(builder.serve_connection(theirs, service_fn(echo)));
    let (mut sender, connection) =
        client::conn::http2::handshake(TokioExecutor::new(), ours).await?;
    tokio::spawn(connection);
    ask("HTTP/2", async |request| sender.send_request(request).await).await
}
