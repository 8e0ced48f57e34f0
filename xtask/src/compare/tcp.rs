//! What the kernel's TCP can do: a stream, and round trips between two spinning threads.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::cores;
use super::kernel::seconds_each;
use crate::net::Host;

/// A connection from the second host to the first, which has `address`.
pub(super) fn connect(hosts: [&Host; 2], address: IpAddr) -> Result<[TcpStream; 2]> {
    // In a thread, which alone changes its namespace. A socket stays where it was made.
    let connect = || {
        let enter = |host: &Host| {
            let namespace = File::open(host.namespace())?;
            anyhow::Ok(move_into_link_name_space(
                namespace.as_fd(),
                Some(LinkNameSpaceType::Network),
            )?)
        };
        enter(hosts[0])?;
        let listener = TcpListener::bind((address, 0))?;
        enter(hosts[1])?;
        let client = TcpStream::connect(listener.local_addr()?)?;
        let ends = [listener.accept()?.0, client];
        ends.iter().try_for_each(|end| end.set_nodelay(true))?;
        Ok(ends)
    };
    thread::scope(|scope| scope.spawn(connect).join()).ok().context("connecting panicked")?
}

/// Gigabytes a second, in writes of `size` bytes.
pub(super) fn bandwidth(ends: [TcpStream; 2], size: usize) -> Result<f64> {
    let (bytes, mut landed) = (vec![1; size], vec![0; size]);
    // Timing the receiver leaves out what only reached a socket's buffer.
    let seconds = time(ends, 4, |end| end.write_all(&bytes), |end| end.read_exact(&mut landed))?;
    ensure!(landed.iter().all(|&byte| byte == 1), "the stream arrived changed");
    Ok(size as f64 / seconds / 1e9)
}

/// Mbit/s of a stream that is written for `time`, until its last byte has arrived.
pub(super) fn throughput([mut server, mut client]: [TcpStream; 2], time: Duration) -> Result<f64> {
    let (bytes, mut landed, start) = (vec![1; 64 << 10], vec![0; 256 << 10], Instant::now());
    let writing = thread::spawn(move || {
        while start.elapsed() < time {
            client.write_all(&bytes)?;
        }
        io::Result::Ok(())
    });
    let mut arrived = 0;
    while let count @ 1.. = server.read(&mut landed)? {
        arrived += count;
    }
    writing.join().ok().context("the client panicked")??;
    Ok(arrived as f64 * 8e-6 / start.elapsed().as_secs_f64())
}

/// Nanoseconds for half a round trip of 8 bytes.
pub(super) fn latency(ends: [TcpStream; 2]) -> Result<f64> {
    ends.iter().try_for_each(|end| end.set_nonblocking(true))?;
    let answer = |end: &mut TcpStream| spin(end).and_then(|()| end.write_all(&[1; 8]));
    let ask = |end: &mut TcpStream| end.write_all(&[1; 8]).and_then(|()| spin(end));
    Ok(time(ends, 20, answer, ask)? / 2.0 * 1e9)
}

fn spin(end: &mut TcpStream) -> io::Result<()> {
    loop {
        match end.read(&mut [0; 8]) {
            Ok(8) => return Ok(()),
            Ok(_) => return Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
}

/// Seconds for each `step` of the client, while the server repeats `serve` on its own core.
fn time(
    [mut server, mut client]: [TcpStream; 2],
    batch: u32,
    mut serve: impl FnMut(&mut TcpStream) -> io::Result<()> + Send,
    mut step: impl FnMut(&mut TcpStream) -> io::Result<()> + Send,
) -> Result<f64> {
    thread::scope(|scope| {
        let serving = scope.spawn(move || {
            cores::pin(cores::find()?[0])?;
            // Goes on until the client hangs up.
            while serve(&mut server).is_ok() {}
            anyhow::Ok(())
        });
        let seconds = seconds_each(batch, || step(&mut client));
        drop(client);
        serving.join().ok().context("the server panicked")??;
        seconds
    })
}
