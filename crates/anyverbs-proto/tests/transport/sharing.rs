//! Many connections to one peer, which share a controller and a slow link.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyverbs_proto::packet::Operation::{self, *};
use anyverbs_proto::transport::{Congestion, TransportParams};
use anyverbs_proto::{Cause, Psn};

use crate::simulation::{MTU, PARAMS, STANDARD, Simulation, TOTAL_TIMEOUT};

/// The link holds 20 ms of these packets, which is fewer than there are connections.
const PACKET_TIME: Duration = Duration::from_micros(200);
const QUEUE: u32 = 100;
const CONNECTIONS: usize = 128;
const TICK: Duration = Duration::from_millis(2);

/// When and how a connection has ended.
type End = (Duration, Result<(), Cause>);

struct Crowd {
    congestion: Arc<Congestion>,
    /// Each with the time of its next step.
    all: Vec<(Simulation, Duration, Option<End>)>,
    now: Duration,
}

impl Crowd {
    /// Each connection has posted two requests of `packets`.
    fn new(params: TransportParams, operation: Operation, packets: u32) -> Self {
        let congestion = Congestion::new(MTU, 1 << 20);
        let directions = [(); 2].map(|()| Rc::new(Cell::new(Duration::ZERO)));
        let connect = |seed| {
            let mut simulation = Simulation::sharing(&congestion, params, Psn::new(0), seed);
            for (link, busy_until) in simulation.links().into_iter().zip(&directions) {
                (link.packet_time, link.buffer) = (PACKET_TIME, QUEUE);
                link.busy_until = Rc::clone(busy_until);
            }
            (0..2).for_each(|_| simulation.post(operation, packets * MTU));
            (simulation, Duration::ZERO, None)
        };
        let all = (0..CONNECTIONS as u64).map(connect).collect();
        Self { congestion, all, now: Duration::ZERO }
    }

    fn step(&mut self, index: usize) {
        let (simulation, due, end) = &mut self.all[index];
        simulation.now = self.now;
        let outcome = simulation.step();
        *due =
            (self.now + TICK).min(if outcome == Ok(true) { simulation.now } else { Duration::MAX });
        if outcome.is_err() || simulation.queue.completed.len() == simulation.queue.posted.len() {
            (*due, *end) = (Duration::MAX, Some((self.now, outcome.map(drop))));
            // As a queue pair does, it gives up its share.
            simulation.requester.change_path(&Congestion::new(MTU, 0));
        }
    }

    fn run(&mut self) -> Vec<End> {
        while let Some(index) = (0..CONNECTIONS).min_by_key(|&index| self.all[index].1)
            && self.all[index].2.is_none()
        {
            self.now = self.all[index].1;
            self.step(index);
            while let Some(next) = self.congestion.next_in_turn() {
                self.step(next as usize);
            }
        }
        self.all.iter().filter_map(|(.., end)| *end).collect()
    }
}

#[test]
fn none_dies_on_a_slow_link_and_together_they_fill_it() {
    for (params, least_share) in [(PARAMS, 0.95), (STANDARD, 0.85)] {
        for (operation, packets) in [(Write, 40), (Read, 40), (Send, 1)] {
            let mut crowd = Crowd::new(params, operation, packets);
            for (simulation, ..) in &mut crowd.all {
                (2 * packets..80).for_each(|_| simulation.post(operation, MTU));
            }
            assert!(crowd.run().iter().all(|(_, outcome)| outcome.is_ok()), "{operation:?}");
            assert!(
                crowd.now > 3 * TOTAL_TIMEOUT,
                "some must wait for longer than they may be silent"
            );
            let share = (PACKET_TIME * 80 * CONNECTIONS as u32).div_duration_f64(crowd.now);
            assert!(share > least_share, "{operation:?} of {packets}: {share}");
            crowd.all.iter().for_each(|(simulation, ..)| simulation.check());
        }
    }
}

#[test]
fn a_short_message_does_not_wait_for_the_long_ones_of_others() {
    let mut crowd = Crowd::new(PARAMS, Send, 1);
    crowd.all[..4].iter_mut().for_each(|(simulation, ..)| simulation.post(Write, 2000 * MTU));
    let ends = crowd.run();
    let latest = ends[4..].iter().map(|(at, _)| *at).max().unwrap();
    assert!(latest < crowd.now / 5, "{latest:?} of {:?}", crowd.now);
}

#[test]
fn connections_that_get_no_answer_do_not_stop_the_others() {
    let mut crowd = Crowd::new(PARAMS, Write, 10);
    for (simulation, ..) in &mut crowd.all[..CONNECTIONS - 8] {
        simulation.responder = None;
    }
    for (index, (at, outcome)) in crowd.run().into_iter().enumerate() {
        let expected = if index < CONNECTIONS - 8 { Err(Cause::PeerFellSilent) } else { Ok(()) };
        assert!(outcome == expected && at < 2 * TOTAL_TIMEOUT, "{index}: {outcome:?} at {at:?}");
    }
}

#[test]
fn all_give_up_together_on_a_peer_that_is_gone() {
    let mut crowd = Crowd::new(PARAMS, Write, 300);
    crowd.all.iter_mut().for_each(|(simulation, ..)| simulation.responder = None);
    for (at, outcome) in crowd.run() {
        assert_eq!(outcome, Err(Cause::NoAnswer));
        assert!((TOTAL_TIMEOUT..TOTAL_TIMEOUT * 11 / 10).contains(&at), "{at:?}");
    }
}
