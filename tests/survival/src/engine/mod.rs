//! The transfer engine under aborts, restarts and many peers.

pub(crate) mod aborts;
pub(crate) mod mesh;
pub(crate) mod restarts;

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use anyverbs::{DeviceOptions, Fault, SoftTransport};
use anyverbs_engine::pools::{HandleType, HostBuffer, Location, Pool};
use anyverbs_engine::{Engine, EngineBuilder, Layout, Lease, Memory, Ticket};
use anyverbs_support::{SocketExt, TIMEOUT};

const PAGE: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Pool,
    Private,
    Served,
    Udp,
    Delayed,
    Lossy,
}

impl Way {
    const ALL: [Self; 6] =
        [Self::Pool, Self::Private, Self::Served, Self::Udp, Self::Delayed, Self::Lossy];

    fn builder(self) -> EngineBuilder {
        let options = DeviceOptions::new().hide_cards(true);
        let udp = options.clone().transport(SoftTransport::Udp);
        Engine::builder().listen("127.0.0.1:0").device_options(match self {
            Self::Pool | Self::Private => options,
            Self::Served => options.served(true),
            Self::Udp => udp,
            Self::Delayed => udp.faults([Fault::delay(Duration::from_millis(3))]),
            Self::Lossy => {
                udp.faults([Fault::loss(0.03), Fault::reorder(0.03), Fault::duplicate(0.03)])
            }
        })
    }

    fn memory(self, engine: &Engine, pages: usize) -> Result<Memory> {
        let len = pages * PAGE;
        Ok(match self {
            Self::Private => engine.register(HostBuffer::new(vec![0_u8; len])?)?,
            _ => engine.register(Pool::new(Location::Host, len, HandleType::None)?.alloc(len)?)?,
        })
    }
}

fn send_ticket(socket: &UnixStream, ticket: &Ticket) -> Result<()> {
    let bytes = ticket.to_bytes();
    socket.send(bytes.len() as u64).and_then(|()| socket.send_bytes(&bytes))
}

fn recv_ticket(mut socket: &UnixStream) -> Result<Ticket> {
    let mut bytes = vec![0; socket.recv()? as usize];
    socket.read_exact(&mut bytes)?;
    Ok(Ticket::from_bytes(&bytes)?)
}

/// Fills a layout of whole pages with a word.
fn fill(memory: &Memory, layout: &Layout, word: u64) -> Result<()> {
    let write = |range: std::ops::Range<usize>| {
        memory.allocation().write_at(range.start, &word.to_ne_bytes().repeat(range.len() / 8))
    };
    Ok(layout.ranges().try_for_each(write)?)
}

fn holds(memory: &Memory, layout: &Layout, word: u64) -> Result<bool> {
    for range in layout.ranges() {
        if memory.allocation().slice(range.clone())?.to_vec()?
            != word.to_ne_bytes().repeat(range.len() / 8)
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Waits until a lease has been filled, and checks that it was with `word`.
fn expect_filled(lease: &Lease, memory: &Memory, layout: &Layout, word: u64) -> Result<()> {
    lease.filled().wait_timeout(TIMEOUT).context("a lease was never filled")??;
    ensure!(holds(memory, layout, word)?, "a filled lease has the wrong bytes");
    Ok(())
}
