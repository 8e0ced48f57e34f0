//! Passing a GPU pool's handle to a process of the same user on this host.
//!
//! A descriptor cannot travel over TCP. So the exporter binds an abstract Unix socket with a random
//! name for a few seconds, and the importer connects to it. On another host that fails at once.

use std::io::{self, Read, Write};
use std::time::Duration;

use anyverbs::pools::{Allocation, Handle};
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime;
use tokio::task::spawn_blocking;

use super::message::Offer;

const TIMEOUT: Duration = Duration::from_secs(5);

fn path(offer: Offer) -> String {
    format!("\0anyverbs-engine/{}", hex::encode(offer.socket))
}

/// Makes it blocking, if its other end is this user's.
fn checked(socket: UnixStream) -> io::Result<std::os::unix::net::UnixStream> {
    if socket.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("the peer is another user's process"));
    }
    let socket = socket.into_std()?;
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(TIMEOUT)).map(|()| socket)
}

/// Offers the handle of what `allocation` gives to the first who connects. If the socket cannot be
/// bound, the importer fails as on another host.
pub(crate) fn offer(
    runtime: &runtime::Handle,
    memory: u64,
    allocation: impl FnOnce() -> Option<Allocation> + Send + 'static,
) -> Offer {
    let (offer, _entered) = (Offer { memory, socket: crate::random() }, runtime.enter());
    let listener = UnixListener::bind(path(offer));
    runtime.spawn(tokio::time::timeout(TIMEOUT, async {
        let listener = listener?;
        let mut socket = loop {
            if let Ok(socket) = checked(listener.accept().await?.0) {
                break socket;
            }
        };
        // A byte says whether the handle follows, or why there is none.
        let send = move || match allocation().ok_or(io::ErrorKind::NotFound)?.export() {
            Ok(handle) => socket.write_all(&[1]).and_then(|()| Ok(handle.send(&socket)?)),
            Err(error) => write!(socket, "\0{error}"),
        };
        spawn_blocking(send).await?
    }));
    offer
}

/// Imports the memory, or says why that is not possible.
pub(crate) async fn import(offer: Offer) -> Result<Allocation, String> {
    let import = async {
        let socket = UnixStream::connect(path(offer)).await.map_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => io::Error::other("the peer is on another host"),
            _ => error,
        });
        let mut socket = checked(socket?)?;
        // An import can wait for running kernels.
        let receive = move || {
            let (mut has_handle, mut why) = ([0], String::new());
            socket.read_exact(&mut has_handle)?;
            if has_handle == [0] {
                socket.take(1024).read_to_string(&mut why)?;
                return Err(io::Error::other(why));
            }
            Ok(Handle::recv(&socket)?.import()?)
        };
        spawn_blocking(receive).await?
    };
    import.await.map_err(|error: io::Error| error.to_string())
}

/// Drops imports on another thread, since that can wait for running kernels too.
pub(crate) fn release(runtime: &runtime::Handle, imports: impl Send + 'static) {
    runtime.spawn_blocking(|| drop(imports));
}
