//! Connections of each kind between the two processes' tokio runtimes. The leader dials.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net;

use anyverbs::aio::{Connection, Connector, Stream};
use anyverbs::{Device, ProtectionDomain};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::runtime::{Builder, Runtime};

use crate::Result;
use crate::pair::Pair;

pub(crate) const ANY: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

pub(crate) fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

/// Where the follower listens.
pub(crate) fn server(pair: &Pair) -> Result<SocketAddr> {
    Ok((Ipv4Addr::LOCALHOST, pair.swap(0)? as u16).into())
}

pub(crate) async fn connection(pair: &Pair, size: usize) -> Result<(Connection, ProtectionDomain)> {
    let pd = Device::open("soft0")?.alloc_pd()?;
    let connector = Connector::new(&pd)?.recv_size(size).max_recv_wr(2);
    if pair.is_leader() {
        return Ok((connector.connect(server(pair)?).await?, pd));
    }
    let listener = connector.listen(ANY).await?;
    pair.swap(listener.local_addr().port().into())?;
    Ok((listener.accept().await?, pd))
}

pub(crate) fn connector() -> Result<Connector> {
    Ok(Connector::new(&Device::open("soft0")?.alloc_pd()?)?)
}

pub(crate) async fn stream(pair: &Pair) -> Result<Stream> {
    let connector = connector()?;
    if pair.is_leader() {
        return Ok(connector.connect_stream(server(pair)?).await?);
    }
    let listener = connector.listen(ANY).await?;
    pair.swap(listener.local_addr().port().into())?;
    Ok(listener.accept_stream().await?)
}

pub(crate) async fn tcp(pair: &Pair) -> Result<TcpStream> {
    let stream = if pair.is_leader() {
        TcpStream::connect(server(pair)?).await?
    } else {
        let listener = TcpListener::bind(ANY).await?;
        pair.swap(listener.local_addr()?.port().into())?;
        listener.accept().await?.0
    };
    stream.set_nodelay(true)?;
    Ok(stream)
}

pub(crate) async fn unix(pair: &Pair) -> Result<UnixStream> {
    let address = |pid| net::SocketAddr::from_abstract_name(format!("baselines-{pid}"));
    let stream = if pair.is_leader() {
        net::UnixStream::connect_addr(&address(pair.swap(0)?)?)?
    } else {
        let pid = std::process::id().into();
        let listener = net::UnixListener::bind_addr(&address(pid)?)?;
        pair.swap(pid)?;
        listener.accept()?.0
    };
    stream.set_nonblocking(true)?;
    Ok(UnixStream::from_std(stream)?)
}
