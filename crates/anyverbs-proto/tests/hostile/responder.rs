//! Any packets, given to a responder whose target checks what it is asked to do.

use std::time::Duration;

use anyverbs_proto::packet::Operation::*;
use anyverbs_proto::packet::{Header, Service};
use anyverbs_proto::transport::{Congestion, Refusal, Responder, Target, TransportParams};
use anyverbs_proto::{Cause, Psn};

use crate::input::{Input, through_the_wire};

struct Witness {
    params: TransportParams,
    now: Duration,
    /// What to say to a request.
    verdict: Result<(), Refusal>,
    /// The first packet of the message that is arriving, and how many of its bytes have.
    message: Option<(Header, u32)>,
    /// The PSNs of the requests that have changed memory since the last packet came.
    effects: Vec<Psn>,
}

impl Target for Witness {
    fn now(&mut self) -> Duration {
        self.now
    }

    fn accept(&mut self, header: &Header, payload: &mut [u8], offset: u32) -> Result<(), Refusal> {
        assert!(
            matches!(header.operation, Send | Write) && payload.len() <= self.params.mtu as usize
        );
        let (first, so_far) = if header.is_first { (*header, 0) } else { self.message.unwrap() };
        let identity = |it: &Header| (it.operation, it.srq_num, it.rkey, it.remote_addr, it.len);
        assert_eq!((identity(header), offset), (identity(&first), so_far));
        let end = offset + payload.len() as u32;
        assert!(header.operation == Send || end <= header.len, "a WRITE keeps to its length");
        assert!(header.operation == Send || header.is_last == (end == header.len));
        self.verdict?;
        self.message = (!header.is_last).then_some((first, end));
        self.effects.push(header.psn);
        Ok(())
    }

    fn atomic(&mut self, header: &Header) -> Result<u64, Refusal> {
        assert!(matches!(header.operation, CompareSwap | FetchAdd | AtomicWrite));
        assert_eq!(self.message, None, "nothing interrupts a message");
        self.verdict?;
        self.effects.push(header.psn);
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
    let mut responder =
        Responder::new(&Congestion::new(params.mtu, 0), input.psn(Psn::new(Psn::MAX)));
    let mut target = Witness {
        params,
        now: Duration::ZERO,
        verdict: Ok(()),
        message: None,
        effects: Vec::new(),
    };
    while !input.0.is_empty() {
        let expected = responder.psn();
        let likely = [Send, Write, Read, FetchAdd, CompareSwap, AtomicWrite, Ack, ReadResponse];
        let Some((header, mut payload)) = input.packet(&params, expected, &likely) else {
            continue;
        };
        target.effects.clear();
        target.verdict = match input.byte() {
            1 => Err(Refusal::NotReady),
            2 => Err(Refusal::Fatal(Cause::RemoteKey)),
            3 => Err(Refusal::Busy),
            _ => Ok(()),
        };
        let is_answering = responder.deadline().is_some();
        let result = match input.byte() % 8 {
            1 => {
                target.now = responder.deadline().unwrap_or(target.now);
                responder.resume(&params, &mut target).map(|()| true)
            }
            _ => responder.receive(&params, &mut target, &header, &mut payload),
        };
        if params.service == Service::Uc {
            assert!(result.is_ok() && !responder.ack_pending() && target.effects.len() <= 1);
            continue;
        }
        let has_acted = result.is_err() || !target.effects.is_empty();
        assert!(
            !has_acted || header.psn == expected || is_answering,
            "only the expected packet acts"
        );
        if result.is_err() {
            return;
        }
        let offsets: Vec<_> = target.effects.iter().map(|psn| psn.since(expected)).collect();
        assert!(offsets.is_sorted_by(|a, b| a < b), "each has its effect once, in order");
        assert!(offsets.iter().all(|&offset| offset < responder.psn().since(expected)));
        if let Some(ack) = input.pick(&[true, false]).then(|| responder.take_ack(&params)).flatten()
        {
            assert_eq!(responder.psn().since(ack.header.psn), ack.payload.is_empty().into());
            assert!(through_the_wire(&ack.header, ack.payload.len() as u32).is_some());
        }
    }
}
