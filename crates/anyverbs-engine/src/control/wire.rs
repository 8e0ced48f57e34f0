//! Messages on a TCP connection: four bytes of length, and then postcard's encoding.
//!
//! Any thread sends and receives with calls that do not block, so that a caller who waits needs no
//! other thread's help.

use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::Notify;

use crate::{Error, Result};

/// The kernel ends a connection on which nothing is acknowledged for this long.
const SILENCE: Duration = Duration::from_secs(3);
const KEEPALIVE: Duration = Duration::from_secs(5);

pub(crate) struct Wire {
    stream: TcpStream,
    /// What the socket has not taken yet.
    backlog: Mutex<Vec<u8>>,
    has_backlog: Notify,
}

impl Wire {
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
        sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(1))?;
        // Not every sandbox has it.
        let _ = sockopt::set_tcp_user_timeout(&stream, SILENCE.as_millis() as u32);
        Ok(Self { stream, backlog: Mutex::default(), has_backlog: Notify::new() })
    }

    /// A failure shows as the end of the input.
    pub(crate) fn send(&self, message: &impl Serialize) {
        let mut backlog = self.backlog.lock();
        let start = backlog.len();
        backlog.extend([0; 4]);
        *backlog = crate::encode(message, std::mem::take(&mut *backlog));
        let len = (backlog.len() - start - 4) as u32;
        backlog[start..start + 4].copy_from_slice(&len.to_be_bytes());
        if start == 0 && self.write(&mut backlog).is_err() {
            self.has_backlog.notify_one();
        }
    }

    pub(crate) fn backlog_len(&self) -> usize {
        self.backlog.lock().len()
    }

    /// Fails only with `WouldBlock`.
    fn write(&self, backlog: &mut Vec<u8>) -> io::Result<()> {
        while !backlog.is_empty() {
            match rustix::net::send(&self.stream, backlog, SendFlags::NOSIGNAL) {
                Ok(len) => drop(backlog.drain(..len)),
                Err(Errno::AGAIN) => return Err(io::ErrorKind::WouldBlock.into()),
                Err(Errno::INTR) => {}
                Err(_) => {
                    backlog.clear();
                    self.close();
                }
            }
        }
        Ok(())
    }

    /// Whether the peer has closed it, even if some of its messages are unread.
    pub(crate) fn has_hung_up(&self) -> bool {
        poll(&mut [PollFd::new(&self.stream, PollFlags::RDHUP)], Some(&Timespec::default()))
            == Ok(1)
    }

    pub(crate) fn close(&self) {
        let _ = rustix::net::shutdown(&self.stream, Shutdown::Both);
    }

    /// Sends the backlog whenever there is one. It never returns.
    pub(crate) async fn send_backlog(&self) {
        loop {
            self.has_backlog.notified().await;
            let write = || self.write(&mut self.backlog.lock());
            let _ = self.stream.async_io(Interest::WRITABLE, write).await;
        }
    }

    /// Waits for more input. The caller must then receive until there is none.
    pub(crate) async fn readable(&self) {
        let _ = self.stream.readable().await;
        let _ = self
            .stream
            .try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    }
}

/// Input that has yet to be parsed.
#[derive(Default)]
pub(crate) struct Inbox {
    bytes: Vec<u8>,
    parsed: usize,
}

impl Inbox {
    /// Takes some input, and says whether there was any. Fails once the connection has ended.
    pub(crate) fn receive(&mut self, wire: &Wire) -> io::Result<bool> {
        let mut buffer = [0; 4096];
        match rustix::net::recv(&wire.stream, &mut buffer, RecvFlags::empty()) {
            Ok((0, _)) => Err(io::Error::other("it was closed")),
            Ok((len, _)) => {
                self.push(&buffer[..len]);
                Ok(true)
            }
            Err(Errno::AGAIN) => Ok(false),
            Err(Errno::INTR) => Ok(true),
            Err(errno) => Err(errno.into()),
        }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.parsed));
        self.bytes.extend(bytes);
    }

    /// The next message, if all of it has come. It can have up to `limit` bytes.
    pub(crate) fn next<M: DeserializeOwned>(&mut self, limit: usize) -> Result<Option<M>> {
        let Some((len, rest)) = self.bytes[self.parsed..].split_first_chunk() else {
            return Ok(None);
        };
        let len = u32::from_be_bytes(*len) as usize;
        if len > limit {
            return Err(Error::protocol(format_args!(
                "a message has {len} bytes, but can have {limit}"
            )));
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        self.parsed += 4 + len;
        match postcard::take_from_bytes(body) {
            Ok((message, [])) => Ok(Some(message)),
            _ => Err(Error::protocol("a message cannot be parsed")),
        }
    }
}
