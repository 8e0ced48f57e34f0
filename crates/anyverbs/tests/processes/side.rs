//! One process's end of a connection.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyverbs::*;
use anyverbs_support::{Memory, udp};

/// How long a test waits for something that must happen.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);

/// Options under which no amount of load makes a live peer time out.
pub(crate) fn long_timeouts() -> ConnectOptions {
    ConnectOptions::new().timeout(Some(Duration::from_secs(8)))
}

pub(crate) struct Side {
    memory: Memory,
    pub(crate) pd: ProtectionDomain,
    pub(crate) cq: CompletionQueue,
}

impl Side {
    pub(crate) fn open(memory: Memory) -> Self {
        let device = memory.device_options().udp_port(udp::port()).open().unwrap();
        Self { memory, pd: device.alloc_pd().unwrap(), cq: device.create_cq(64).unwrap() }
    }

    /// A queue pair of depth 16, connected to one that the other process makes now.
    pub(crate) fn connect(&self, socket: &UnixStream, options: ConnectOptions) -> QueuePair {
        let builder = self.pd.qp_builder(&self.cq).max_send_wr(16).max_recv_wr(16);
        builder.build().unwrap().connect_via_with(socket, &options).unwrap()
    }

    pub(crate) fn buffer(&self, len: usize, byte: u8) -> Buffer {
        self.memory.buffer(&self.pd, &vec![byte; len]).unwrap()
    }

    /// Sleeps until the next completion.
    #[track_caller]
    pub(crate) fn next(&mut self) -> Completion {
        let start = Instant::now();
        let completion = self.cq.wait_timeout(TIMEOUT).unwrap().expect("nothing completed");
        assert!(start.elapsed() < TIMEOUT, "only the timeout woke the thread");
        completion
    }

    /// The buffer of the next completion, which must be a success.
    #[track_caller]
    pub(crate) fn next_buffer(&mut self) -> Buffer {
        self.next().into_buffer().unwrap()
    }

    #[track_caller]
    pub(crate) fn succeed(&mut self) -> Transfer {
        self.next().result().unwrap()
    }
}

/// Compares whole slices, which is fast without optimization too.
pub(crate) fn is_all(bytes: &[u8], byte: u8) -> bool {
    bytes == vec![byte; bytes.len()]
}
