//! Any packets at any times, given to a requester whose queue checks what it is asked to do.

use std::collections::VecDeque;
use std::time::Duration;

use anyverbs_proto::packet::Operation::*;
use anyverbs_proto::packet::{Header, Service};
use anyverbs_proto::transport::{Congestion, Request, Requester, SendQueue, TransportParams};
use anyverbs_proto::{Cause, Psn};

use crate::input::{Input, through_the_wire};

struct Witness {
    params: TransportParams,
    now: Duration,
    /// Each request, and how far it has been sent.
    requests: VecDeque<(Request, Option<u32>)>,
    /// How many of them have started, and how much of the oldest has been fetched.
    started: u32,
    placed: u32,
    verdict: Result<bool, Cause>,
    /// The PSN of the oldest request.
    oldest: Psn,
}

impl SendQueue for Witness {
    fn now(&mut self) -> Duration {
        self.now
    }

    fn request(&mut self, index: u32) -> Option<Request> {
        self.requests.get(index as usize).map(|(request, _)| *request)
    }

    fn start(&mut self, index: u32) -> Result<bool, Cause> {
        assert_eq!(index, self.started);
        self.started += u32::from(self.verdict?);
        self.verdict
    }

    fn transmit(&mut self, header: &Header, index: u32, at: u32, len: u32) -> Result<(), Cause> {
        let earlier = self.requests.iter().take(index as usize).map(|(it, _)| self.packets(it));
        let psn = self.oldest.plus(earlier.sum::<u64>() + u64::from(at / self.params.mtu));
        let (request, sent) = &mut self.requests[index as usize];
        let end = at + if header.operation.fetches() { header.len } else { len };
        assert!(index < self.started && len <= self.params.mtu && end <= request.len);
        assert!(at <= sent.unwrap_or(0), "no bytes are skipped");
        assert_eq!(header.psn, psn, "the same bytes always have the same number");
        assert_eq!(through_the_wire(header, 0).map(|it| it.operation), request.operation);
        *sent = Some(end).max(*sent);
        Ok(())
    }

    fn place(&mut self, bytes: &mut [u8], offset: u32) -> Result<(), Cause> {
        let (request, sent) = self.requests[0];
        assert_eq!(offset, self.placed);
        assert!(matches!(request.operation, Some(Read | CompareSwap | FetchAdd)));
        self.placed += bytes.len() as u32;
        assert!(Some(self.placed) <= sent, "nothing is placed that was not asked for");
        Ok(())
    }

    fn retire(&mut self) {
        let (request, sent) = self.requests.pop_front().unwrap();
        assert_eq!(sent, request.operation.map(|_| request.len), "it was sent whole");
        if matches!(request.operation, Some(Read | CompareSwap | FetchAdd)) {
            assert_eq!(self.placed, request.len, "it was answered whole");
        }
        self.oldest = self.oldest.plus(self.packets(&request));
        (self.started, self.placed) = (self.started - 1, 0);
    }
}

impl Witness {
    fn packets(&self, request: &Request) -> u64 {
        request.operation.map_or(0, |_| request.len.div_ceil(self.params.mtu).max(1).into())
    }

    fn post(&mut self, input: &mut Input) {
        let all = [Some(Send), Some(Write), None, Some(Read), Some(FetchAdd), Some(AtomicWrite)];
        let operation =
            input.pick(if self.params.service == Service::Uc { &all[..3] } else { &all });
        let is_atomic = matches!(operation, Some(FetchAdd | AtomicWrite));
        let len = if is_atomic { 8 } else { input.len(self.params.mtu).min(1 << 31) };
        let is_fenced = input.pick(&[false, true]);
        self.requests
            .push_back((Request { operation, len, is_fenced, ..Request::default() }, None));
    }
}

pub(crate) fn check(bytes: &[u8]) {
    let mut input = Input(bytes);
    let (params, oldest) = (input.params(), input.psn(Psn::new(Psn::MAX)));
    let mut requester =
        Requester::new(&Congestion::new(params.mtu, input.pick(&[0, 40]) * params.mtu), 0, oldest);
    let (requests, verdict) = (VecDeque::new(), Ok(true));
    let mut queue =
        Witness { params, now: Duration::ZERO, requests, started: 0, placed: 0, verdict, oldest };
    while !input.0.is_empty() {
        let mut result = Ok(());
        match input.byte() % 8 {
            0..3 if !queue.requests.is_empty() => {
                let next = queue.oldest.plus((queue.placed / params.mtu).into());
                let likely = [Ack, ReadResponse, AtomicAck, Send, Cnp];
                let Some((header, mut payload)) = input.packet(&params, next, &likely) else {
                    continue;
                };
                result = requester.receive(&params, &mut queue, &header, &mut payload).map(drop);
            }
            0..5 => queue.post(&mut input),
            5 => queue.verdict = input.pick(&[Ok(true), Ok(false), Err(Cause::LocalKey)]),
            6 => queue.now += Duration::from_micros(input.number(1).into()),
            _ => queue.now = queue.now.max(requester.deadline().unwrap_or_default()),
        }
        if result.is_ok() && input.pick(&[true, true, false]) {
            result = requester.send(&params, &mut queue);
            let is_idle =
                queue.started == 0 && (queue.requests.is_empty() || queue.verdict != Ok(true));
            assert!(
                result.is_err() || is_idle || requester.deadline() > Some(queue.now),
                "it is stuck"
            );
        }
        if result.is_err() {
            return assert!(!queue.requests.is_empty(), "an error is some request's");
        }
        assert_eq!(requester.is_busy(), queue.started > 0);
    }
}
