//! Any packets, given to a responder whose target checks what it is asked to do.

use anyverbs_proto::packet::Operation::*;
use anyverbs_proto::packet::{Header, Service};
use anyverbs_proto::transport::{Refusal, Responder, Target, TransportParams};
use anyverbs_proto::{Cause, Psn};

use crate::input::{Input, through_the_wire};

struct Witness {
    params: TransportParams,
    /// The length of the present packet's payload, and what to say to it.
    len: u32,
    verdict: Result<(), Refusal>,
    /// The first packet of the message that is arriving, and how many of its bytes have.
    message: Option<(Header, u32)>,
    /// How often the present packet has changed memory.
    effects: u32,
}

impl Target for Witness {
    fn accept(&mut self, header: &Header, offset: u32) -> Result<(), Refusal> {
        assert!(matches!(header.operation, Send | Write) && self.len <= self.params.mtu);
        let (first, so_far) = if header.is_first { (*header, 0) } else { self.message.unwrap() };
        let identity = |it: &Header| (it.operation, it.srq_num, it.rkey, it.remote_addr, it.len);
        assert_eq!((identity(header), offset), (identity(&first), so_far));
        let end = offset + self.len;
        assert!(header.operation == Send || end <= header.len, "a WRITE keeps to its length");
        assert!(header.operation == Send || header.is_last == (end == header.len));
        self.verdict?;
        self.message = (!header.is_last).then_some((first, end));
        self.effects += 1;
        Ok(())
    }

    fn atomic(&mut self, header: &Header) -> Result<u64, Refusal> {
        assert!(matches!(header.operation, CompareSwap | FetchAdd | AtomicWrite));
        assert_eq!(self.message, None, "nothing interrupts a message");
        self.verdict?;
        self.effects += 1;
        Ok(0)
    }

    fn read(&mut self, request: &Header, reply: &Header, at: u32, len: u32) -> Result<(), Refusal> {
        assert!(request.operation == Read && len <= self.params.mtu && at + len <= request.len);
        self.verdict?;
        if at > 16 * self.params.mtu {
            return Err(Refusal::Fatal(Cause::RemoteBounds));
        }
        self.transmit(reply);
        Ok(())
    }

    fn transmit(&mut self, header: &Header) {
        assert_ne!(self.params.service, Service::Uc);
        assert!(through_the_wire(header, 0).is_some_and(|it| it.operation.is_response()));
    }
}

pub(crate) fn check(bytes: &[u8]) {
    let mut input = Input(bytes);
    let params = input.params();
    let mut responder = Responder::new(input.psn(Psn::new(Psn::MAX)));
    let mut target = Witness { params, len: 0, verdict: Ok(()), message: None, effects: 0 };
    while !input.0.is_empty() {
        let expected = responder.psn();
        let likely = [Send, Write, Read, FetchAdd, CompareSwap, AtomicWrite, Ack, ReadResponse];
        let Some((header, len)) = input.packet(&params, expected, &likely) else { continue };
        (target.len, target.effects) = (len, 0);
        target.verdict = match input.byte() {
            1 if !header.operation.fetches() => Err(Refusal::NotReady),
            2 => Err(Refusal::Fatal(Cause::RemoteKey)),
            3 => Err(Refusal::Busy),
            _ => Ok(()),
        };
        let result = responder.receive(&params, &mut target, &header, len);
        let is_taken = result == Ok(true);
        assert_eq!(target.effects, u32::from(is_taken && header.operation != Read));
        if params.service == Service::Uc {
            assert!(result.is_ok() && !responder.ack_pending());
        } else if result.is_err() {
            return assert_eq!(header.psn, expected, "only the expected packet can break it");
        } else {
            assert_eq!(responder.psn() != expected, is_taken);
            assert!(!is_taken || header.psn == expected);
        }
        if let Some(ack) = input.pick(&[true, false]).then(|| responder.take_ack(&params)).flatten()
        {
            assert!((1..=1 << 23).contains(&responder.psn().since(ack.psn)));
            target.transmit(&ack);
        }
    }
}
