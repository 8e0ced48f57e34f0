//! Choosing the route of a long SEND from private memory.
//!
//! By rendezvous the kernel copies it once, from both ends. Through the ring it is copied twice,
//! without system calls. Which is faster depends on the processor, and on how far apart the two
//! processes run at the moment. So a connection times both, and uses the faster.

use crate::qp::now;
use crate::wq::SendWqe;

/// From this length on, a piece of private memory may go by rendezvous.
pub(super) const LONG_SEND: u32 = 256 << 10;
/// How many bytes one measurement covers.
const SAMPLE: u64 = 4 << 20;
/// Of this many samples, one tries the slower route.
const SAMPLES_PER_TRIAL: u64 = 32;

const RING: usize = 0;
const RENDEZVOUS: usize = 1;

#[derive(Default)]
pub(super) struct LongSends {
    routes: [Route; 2],
    /// The number of the present sample, its route, and how many of its bytes have been started.
    sample: u64,
    uses_ring: bool,
    started: u64,
    /// When the last timed SEND completed, in nanoseconds.
    last_end: u64,
}

#[derive(Clone, Copy, Default)]
struct Route {
    /// Nanoseconds per MiB in its last sample, or zero.
    cost: u64,
    nanoseconds: u64,
    bytes: u64,
}

impl LongSends {
    /// Returns whether a SEND is to go by rendezvous, and notes that and the time in its WQE.
    pub(super) fn begin(&mut self, wqe: &mut SendWqe) -> bool {
        if !wqe.has(SendWqe::TIMED) {
            wqe.flags |= SendWqe::TIMED as u8;
            wqe.operands = [self.choose(wqe.len) as u64, now().as_nanos() as u64];
        }
        wqe.operands[0] == RENDEZVOUS as u64
    }

    /// Notes that such a SEND has been acknowledged.
    #[cold]
    pub(super) fn end(&mut self, wqe: &SendWqe) {
        let [route, start] = wqe.operands;
        self.record(route as usize, wqe.len, (start, now().as_nanos() as u64));
    }

    fn choose(&mut self, len: u32) -> usize {
        if self.started >= SAMPLE {
            (self.sample, self.started) = (self.sample + 1, 0);
            let [ring, rendezvous] = self.routes.map(|route| route.cost);
            let is_ring_faster = ring != 0 && ring < rendezvous;
            self.uses_ring = is_ring_faster != (self.sample % SAMPLES_PER_TRIAL == 1);
        }
        self.started += u64::from(len);
        if self.uses_ring { RING } else { RENDEZVOUS }
    }

    fn record(&mut self, route: usize, len: u32, (start, end): (u64, u64)) {
        let route = &mut self.routes[route];
        // Time that it spent behind an earlier SEND is that one's.
        route.nanoseconds +=
            end.saturating_sub(start.max(std::mem::replace(&mut self.last_end, end)));
        route.bytes += u64::from(len);
        if route.bytes >= SAMPLE {
            let cost = route.nanoseconds.saturating_mul(1 << 10) / (route.bytes >> 10);
            *route = Route { cost: cost.max(1), ..Route::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 SENDs of 1 MiB take the ring, if one takes `costs` nanoseconds by route.
    fn ring_share(sends: &mut LongSends, costs: [u64; 2]) -> usize {
        let send = |_: &usize| {
            let (route, start) = (sends.choose(1 << 20), sends.last_end + 5);
            sends.record(route, 1 << 20, (start, start + costs[route]));
            route == RING
        };
        (0..1000).filter(send).count()
    }

    #[test]
    fn faster_route_takes_nearly_all_and_changes_when_the_speeds_do() {
        let mut sends = LongSends::default();
        assert!(ring_share(&mut sends, [40_000, 80_000]) > 950);
        assert!(ring_share(&mut sends, [200_000, 80_000]) < 50);
        assert!(ring_share(&mut sends, [40_000, 80_000]) > 800);
    }
}
