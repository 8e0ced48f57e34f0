//! A server and its client, each on its machine.

use std::net::IpAddr;
use std::ops::Range;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use anyverbs_support::program::{Finished, Program};

use super::{Host, LOOPBACK, Router, Veth};

/// Below the ephemeral ports, which any connection may take before the server binds.
const PORTS: Range<u16> = 20000..30000;

/// Where a server waits for its client.
#[derive(Clone, Copy)]
pub(crate) enum ListenPort {
    Tcp(u16),
    /// A port of the RDMA connection manager.
    Cm(u16),
}

/// Where programs can run.
pub(crate) trait Machine {
    /// `command`, to be run there.
    fn enter(&self, command: &Command) -> Command;
    /// Looks the port up, as a server would take a trial connection for its client.
    fn is_listening(&self, listen_port: ListenPort) -> bool;
}

/// The server's machine and the client's, and the address by which the client knows the server.
#[derive(Clone, Copy)]
pub(crate) struct Route<'a> {
    pub(crate) machines: [&'a dyn Machine; 2],
    pub(crate) address: IpAddr,
}

/// A server and its client that are running.
pub(crate) struct Pair {
    pub(crate) server: Program,
    pub(crate) client: Program,
}

impl<'a> Route<'a> {
    pub(crate) fn within(host: &'a Host) -> Self {
        Self { machines: [host, host], address: LOOPBACK }
    }

    pub(crate) fn across(veth: &'a Veth) -> Self {
        Self { machines: [&veth.hosts[0], &veth.hosts[1]], address: veth.family.address(0) }
    }

    pub(crate) fn through(router: &'a Router) -> Self {
        Self { machines: [&router.hosts[0], &router.hosts[1]], address: Router::SERVER }
    }

    /// Starts the server, and the client once the server listens.
    pub(crate) fn start(
        self,
        listen_port: ListenPort,
        sides: [Command; 2],
        limit: Duration,
    ) -> Result<Pair> {
        let spawn = |side: usize| Program::spawn(&self.machines[side].enter(&sides[side]), limit);
        let mut server = spawn(0)?;
        server.await_ready("listened", |_| self.machines[0].is_listening(listen_port))?;
        Ok(Pair { server, client: spawn(1)? })
    }

    /// Gives each `-p PORT`, and the client the server's address, as most programs take them so.
    pub(crate) fn start_on_tcp(self, mut sides: [Command; 2], limit: Duration) -> Result<Pair> {
        let port = next_port();
        for side in &mut sides {
            side.args(["-p", &port.to_string()]);
        }
        sides[1].arg(self.address.to_string());
        self.start(ListenPort::Tcp(port), sides, limit)
    }

    /// Runs both to their ends, and returns the server and then the client.
    pub(crate) fn serve_and_call(
        self,
        sides: [Command; 2],
        limit: Duration,
    ) -> Result<[Finished; 2]> {
        self.start_on_tcp(sides, limit)?.finish()
    }
}

impl Pair {
    /// The server is waited for only if the client has succeeded.
    pub(crate) fn finish(mut self) -> Result<[Finished; 2]> {
        let client = self.client.finish()?;
        if client.code() != Some(0) {
            let server = self.server.kill()?;
            bail!("{}\n{}", client.error("the client failed"), server.error("its server"));
        }
        Ok([self.server.finish()?, client])
    }

    /// Both must succeed, and print `text`.
    pub(crate) fn expect(self, text: &str) -> Result<()> {
        let says = |output: &str| {
            ensure!(output.contains(text), "it did not print {text:?}");
            Ok(())
        };
        self.finish()?.iter().try_for_each(|side| side.check(says))
    }
}

/// Each call moves on, as the last port may linger. Nobody else uses our machines' ports.
pub(crate) fn next_port() -> u16 {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    PORTS.start + (CALLS.fetch_add(1, Ordering::Relaxed) % PORTS.len()) as u16
}

/// Whether the text of `/proc/net/tcp` or `tcp6` shows a listener on `port`.
pub(super) fn lists_listener(table: &str, port: u16) -> bool {
    let port = format!(":{port:04X}");
    table.lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, local, _, "0A", ..] if local.ends_with(&port))
    })
}
