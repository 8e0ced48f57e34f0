//! One process's device, and messages whose every byte the receiver can check.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use anyverbs::*;
use anyverbs_support::{Memory, TIMEOUT};

/// Options under which no amount of load makes a live peer time out.
pub(crate) fn long_timeouts() -> ConnectOptions {
    ConnectOptions::new().timeout(Some(Duration::from_secs(8))).rnr_retry(None)
}

pub(crate) struct Side {
    pub(crate) memory: Memory,
    pub(crate) pd: ProtectionDomain,
    pub(crate) cq: CompletionQueue,
}

impl Side {
    pub(crate) fn open(memory: Memory) -> anyverbs::Result<Self> {
        let device = memory.device_options().open()?;
        Ok(Self { memory, pd: device.alloc_pd()?, cq: device.create_cq(1024)? })
    }

    pub(crate) fn filled(&self, bytes: &[u8]) -> anyverbs::Result<Buffer> {
        self.memory.buffer(&self.pd, bytes)
    }

    pub(crate) fn buffer(&self, len: usize) -> anyverbs::Result<Buffer> {
        self.filled(&vec![1; len])
    }

    /// A queue pair with room for eight requests each way.
    pub(crate) fn builder(&self) -> QpBuilder<'_> {
        self.pd.qp_builder(&self.cq).max_send_wr(8).max_recv_wr(8)
    }

    /// Two queue pairs that are connected to each other.
    pub(crate) fn pair(&self, options: &ConnectOptions) -> anyverbs::Result<[QueuePair; 2]> {
        let (a, b) = (self.builder().build()?, self.builder().build()?);
        let (to_a, to_b) = (a.endpoint(), b.endpoint());
        Ok([a.connect_with(&to_b, options)?, b.connect_with(&to_a, options)?])
    }

    pub(crate) fn next(&mut self) -> Result<Completion> {
        self.cq.wait_timeout(TIMEOUT)?.context("nothing completes")
    }

    /// Checks that a message goes from the first to the second.
    pub(crate) fn check_pair(&mut self, [from, to]: &mut [QueuePair; 2]) -> Result<()> {
        let message = from.qp_num().to_be_bytes();
        to.post_recv(self.buffer(message.len())?)?;
        from.post_send(SendRequest::send(message))?;
        self.check_exchange(&message)
    }

    /// Checks that a send and a receive complete, and the latter with `message`.
    pub(crate) fn check_exchange(&mut self, message: &[u8]) -> Result<()> {
        for completion in [self.next()?, self.next()?] {
            completion.result()?;
            if completion.operation() != Operation::Send {
                ensure!(completion.into_buffer()?[..] == *message, "the message is wrong");
            }
        }
        Ok(())
    }
}

/// One for each route that a message can take.
const LENGTHS: [usize; 6] = [8, 112, 1000, 5000, 70_000, LONGEST];
pub(crate) const LONGEST: usize = 300_000;
const PERIOD: usize = 251;

/// What all messages are cut from.
pub(crate) static TEXT: LazyLock<Vec<u8>> =
    LazyLock::new(|| Vec::from_iter(0..PERIOD as u8).repeat(LONGEST / PERIOD + 2));

fn place(number: u32) -> std::ops::Range<usize> {
    let start = number as usize % PERIOD;
    start..start + LENGTHS[start % LENGTHS.len()]
}

/// A connection that carries numbered messages each way.
pub(crate) struct Stream {
    pub(crate) qp: QueuePair,
    pub(crate) sent: u32,
    pub(crate) received: u32,
}

impl Stream {
    pub(crate) fn new(qp: QueuePair) -> Self {
        Self { qp, sent: 0, received: 0 }
    }

    /// Sends the next message out of `text`, which holds [`TEXT`].
    pub(crate) fn send(&mut self, text: &SharedBuffer) -> Result<()> {
        self.qp.post_send(SendRequest::send_with_imm(text.slice(place(self.sent)), self.sent))?;
        self.sent += 1;
        Ok(())
    }

    /// Checks that a receive holds the next message, and returns its buffer at full length.
    pub(crate) fn receive(&mut self, completion: Completion) -> Result<Buffer> {
        let (number, imm) = (self.received, completion.result()?.imm);
        ensure!(imm == Some(number), "message {imm:?} came in place of {number}");
        let mut buffer = completion.into_buffer()?;
        ensure!(buffer[..] == TEXT[place(number)], "message {number} has changed");
        buffer.set_len(buffer.capacity());
        self.received += 1;
        Ok(buffer)
    }
}
