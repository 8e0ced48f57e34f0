//! The responder's side: memory and receives that record what is done to them.

use std::time::Duration;

use anyverbs_proto::Cause;
use anyverbs_proto::packet::{Extra, Header, Operation};
use anyverbs_proto::transport::{Refusal, Target};

use crate::link::Link;
use crate::work::{ADDRESSES, Effect, Memory};

pub(crate) struct Host {
    pub(crate) link: Link,
    pub(crate) memory: Memory,
    pub(crate) effects: Vec<Effect>,
    /// How many more times a message finds no receive.
    pub(crate) unready: u32,
    /// The chance, in percent, that it cannot tell yet what becomes of a packet.
    pub(crate) busy_percent: u32,
    message: Vec<u8>,
}

/// Where the bytes at `offset` in `request` are. Like a region that goes away, it fails midway.
fn reach(request: &Header, offset: u32) -> Result<u64, Refusal> {
    let address = request.remote_addr + u64::from(offset);
    if address < ADDRESSES { Ok(address) } else { Err(Refusal::Fatal(Cause::RemoteBounds)) }
}

impl Host {
    pub(crate) fn new(link: Link) -> Self {
        let (effects, message) = Default::default();
        Self { link, memory: Memory::new(), effects, unready: 0, busy_percent: 0, message }
    }

    fn hesitate(&mut self) -> Result<(), Refusal> {
        if self.link.rng.percent(self.busy_percent) { Err(Refusal::Busy) } else { Ok(()) }
    }

    fn record(&mut self, header: &Header) {
        let Header { operation, extra, solicited, srq_num, .. } = *header;
        let data = std::mem::take(&mut self.message);
        self.effects.push(Effect { operation, data, extra, solicited, srq_num });
    }
}

impl Target for Host {
    fn now(&mut self) -> Duration {
        self.link.now
    }

    fn accept(&mut self, header: &Header, payload: &mut [u8], offset: u32) -> Result<(), Refusal> {
        self.hesitate()?;
        let is_write = header.operation == Operation::Write;
        let takes_receive = if is_write { header.extra != Extra::None } else { header.is_first };
        if takes_receive && self.unready > 0 {
            self.unready -= 1;
            return Err(Refusal::NotReady);
        }
        if is_write {
            self.memory.write(reach(header, offset)?, payload);
        }
        if header.is_first {
            self.message.clear();
        }
        assert_eq!(offset as usize, self.message.len(), "packets are accepted once, in order");
        self.message.extend(&*payload);
        if header.is_last {
            self.record(header);
        }
        Ok(())
    }

    fn atomic(&mut self, header: &Header) -> Result<u64, Refusal> {
        self.hesitate()?;
        let address = reach(header, 0)?;
        self.record(header);
        Ok(self.memory.atomic(header.operation, address, header.word, header.compare))
    }

    fn read(&mut self, request: &Header, reply: &Header, at: u32, len: u32) -> Result<(), Refusal> {
        self.hesitate()?;
        self.link.send(reply, &self.memory.read(reach(request, at)?, len));
        Ok(())
    }

    fn transmit(&mut self, header: &Header) {
        self.link.send(header, &[]);
    }
}
