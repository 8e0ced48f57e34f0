//! Choosing a chain of requests for a send queue.

use anyverbs_sys::*;

use super::{Chooser, LONGEST_CHAIN, MAIN};
use crate::qp::QKEY;
use crate::sequences::model::Model;
use crate::sequences::step::*;

/// A message of this length is one packet on any path.
const PACKET: usize = 256;
const VERBS: [Verb; 10] = {
    use Verb::*;
    [Send, Send, SendWithImm, Write, Write, WriteWithImm, Read, Read, FetchAdd, CompareSwap]
};

impl Chooser {
    pub(super) fn send(&mut self, model: &mut Model, end: usize) -> Step {
        let is_datagram = model.setup.qp_type == IBV_QPT_UD;
        let to = if is_datagram && self.one_in(4) { end ^ 3 } else { end ^ 1 };
        let own = &model.ends[end];
        // Nothing says which of two datagrams to different ends gets a shared receive first.
        let to = own.sends.front().map_or(to, |held| held.to);
        let is_held = own.state == IBV_QPS_SQD || !own.sends.is_empty();
        // A queue that moves may free slots during the call.
        let depth = if is_held { LONGEST_CHAIN } else { model.cap.max_send_wr as usize };
        let count = self.rng.usize(1..=LONGEST_CHAIN.min(depth));
        let mut receives = if is_held { 0 } else { model.receives(to).len() };

        let mut chain: Vec<Request> = Vec::new();
        while chain.len() < count {
            let mut request = self.request(model, end, to, chain.len());
            let may_wait = request.verb.takes_receive() && receives == 0;
            self.disambiguate(model, end, &mut request, is_held || may_wait);
            let earlier = model.ends[end].sends.iter().chain(&chain);
            if earlier.into_iter().any(|earlier| needs_fence(model, end, earlier, &request)) {
                request.flags |= IBV_SEND_FENCE;
            }
            let is_refused = model.refusal_reason(end, &request, chain.len()).is_some();
            // Only a later completion shows that an unsignaled request is done.
            if let Some(last) = chain.last_mut().filter(|_| !is_refused && !may_wait)
                && self.rng.bool()
            {
                last.flags &= !IBV_SEND_SIGNALED;
            }
            receives = receives.saturating_sub(request.verb.takes_receive().into());
            chain.push(request);
            if is_refused {
                break;
            }
        }
        Step::Send { end, chain }
    }

    /// A request that is malformed only if it finds room behind `ahead` more in its chain.
    fn request(&mut self, model: &Model, end: usize, to: usize, ahead: usize) -> Request {
        let (qp_type, cap) = (model.setup.qp_type, model.cap);
        let error = model.ends[end].sends.is_empty().then(|| self.rng.u8(..150));
        let error = error.filter(|_| ahead < cap.max_send_wr as usize).unwrap_or(u8::MAX);
        let suitable = VERBS.into_iter().filter(|verb| error == 0 || verb.suits(qp_type));
        let verb = self.rng.choice(suitable.collect::<Vec<_>>()).expect("a SEND always suits");
        let (region, entries) = (self.region(), self.entries());
        let (len, entries) = match error {
            _ if verb.is_atomic() => (8, 1),
            1 if !verb.fetches() => (cap.max_inline_data as usize + 1, 1),
            2..5 if qp_type == IBV_QPT_UD => (model.port_mtu + 1, entries),
            _ if qp_type == IBV_QPT_UD => (self.length().min(model.port_mtu), entries),
            _ => (self.length(), entries),
        };
        let is_too_long = qp_type == IBV_QPT_UD && len > model.port_mtu;
        let region = if is_too_long { MAIN } else { region };
        let mut list = self.list(verb.fetches().then_some(end % 2), region, len, entries);
        if error == 5 {
            let piece = Piece { region, at: 0, len: 1 };
            list = vec![piece; cap.max_send_sge as usize + 1];
        }
        let fits = len <= cap.max_inline_data as usize && self.one_in(3);
        let is_inline = !verb.fetches() && (error == 1 || fits);

        // Few places, so that requests often meet.
        let room = self.layout.window.saturating_sub(len);
        let at =
            if self.rng.bool() { self.rng.usize(..=room.min(24)) } else { self.rng.usize(..=room) };
        let at = if verb.is_atomic() && !self.one_in(20) { at & !7 } else { at };
        let target = Piece { region: self.region(), at: end / 2 * self.layout.window + at, len };
        let mut operands = [self.rng.u64(..), self.rng.u64(..)];
        if verb == Verb::CompareSwap && self.rng.bool() {
            let word = model.sides[to % 2].memory[target.at..].first_chunk();
            operands[0] = u64::from_ne_bytes(*word.expect("a window is longer than a word"));
        }
        self.last_id += 1;
        Request {
            id: self.last_id,
            verb,
            flags: IBV_SEND_SIGNALED | if is_inline { IBV_SEND_INLINE } else { 0 },
            list,
            to,
            target,
            operands,
            qkey: QKEY + u32::from(self.one_in(20)),
        }
    }

    /// Removes an error wherever devices may find it at different moments, to different effect.
    fn disambiguate(&mut self, model: &Model, end: usize, request: &mut Request, may_wait: bool) {
        let fails_at_target = !model.errors(request).is_empty();
        // Its key may be checked before or after a receive is taken.
        if request.verb == Verb::WriteWithImm
            && fails_at_target
            && (may_wait || model.setup.has_srq)
        {
            request.verb = Verb::Write;
        }
        // A fetch's list may be checked before it leaves, or when the answer comes.
        let is_answered = matches!(model.ends[request.to].state, IBV_QPS_RTR | IBV_QPS_RTS);
        let is_moot = request.verb.fetches() && (fails_at_target || may_wait || !is_answered);
        // The first packets of a long message may leave before the error is found.
        let is_partial = request.list.iter().any(|piece| piece.region == super::NARROW)
            && (request.target.len > PACKET || request.verb.fetches());
        if !model.sides[end % 2].allows_list_of(request) && (is_moot || is_partial) {
            request.list.iter_mut().for_each(|piece| piece.region = MAIN);
        }
    }
}

/// Whether `later` could take effect before the fetch `earlier` has, and be seen to.
fn needs_fence(model: &Model, end: usize, earlier: &Request, later: &Request) -> bool {
    let (read, written) = (earlier.target.bytes(), later.target.bytes());
    let overlaps = read.start < written.end && written.start < read.end;
    let changes = later.verb.access() & !IBV_ACCESS_REMOTE_READ != 0;
    (earlier.verb == Verb::Read && changes && overlaps)
        || (earlier.verb.fetches() && !model.sides[end % 2].allows_list_of(earlier))
}
