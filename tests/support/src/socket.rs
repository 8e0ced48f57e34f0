//! Messages between a parent and its child.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};

/// What a parent and its child do with their socket.
pub trait SocketExt {
    /// Sends bytes.
    fn send_bytes(&self, bytes: &[u8]) -> Result<()>;

    /// Receives a number.
    fn recv(&self) -> Result<u64>;

    /// Sends a number.
    fn send(&self, number: u64) -> Result<()> {
        self.send_bytes(&number.to_be_bytes())
    }

    /// Receives `N` numbers.
    fn recv_array<const N: usize>(&self) -> Result<[u64; N]> {
        let mut numbers = [0; N];
        for number in &mut numbers {
            *number = self.recv()?;
        }
        Ok(numbers)
    }

    /// Returns once the other process has called this too.
    fn barrier(&self) -> Result<()> {
        self.send(0)?;
        self.recv().map(drop)
    }
}

impl SocketExt for UnixStream {
    fn send_bytes(&self, bytes: &[u8]) -> Result<()> {
        (&*self).write_all(bytes).context("the other process has ended")
    }

    fn recv(&self) -> Result<u64> {
        let mut bytes = [0; 8];
        (&*self).read_exact(&mut bytes).context("the other process has ended or hangs")?;
        Ok(u64::from_be_bytes(bytes))
    }
}
