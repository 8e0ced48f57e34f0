//! The standard protocol, with a card or an older `soft0` at the other end.

use std::time::Duration;

use anyverbs_proto::Psn;
use anyverbs_proto::packet::Operation::*;
use anyverbs_proto::packet::{Header, Syndrome};

use crate::link::{Faults, once};
use crate::simulation::{MTU, STANDARD, Simulation};
use crate::work::{ADDRESSES, Random, mixture};

const LONG: u32 = 8 << 20;
const BIG_MTU: u32 = 4096;

/// A responder that has been asked for [`LONG`] bytes at once, and then sent a message.
fn long_read(remote_addr: u64) -> Simulation {
    let mut simulation = Simulation::standard(&[]);
    simulation.params.mtu = BIG_MTU;
    let params = simulation.params;
    let read = Header { len: LONG, remote_addr, ..params.header(Read, Psn::new(0)) };
    let send = Header { ack_request: true, ..params.header(Send, Psn::new(LONG / BIG_MTU)) };
    simulation.queue.link.send(&read, &[]);
    simulation.queue.link.send(&send, &[]);
    simulation
}

/// The most responses in any millisecond from `from` on, in MB/s.
fn peak_rate(simulation: &Simulation, from: Duration) -> usize {
    let times: Vec<_> =
        simulation.host.link.log.iter().map(|it| it.0).filter(|&at| at >= from).collect();
    let counts = times.chunk_by(|a, b| a.as_millis() == b.as_millis()).map(<[_]>::len);
    counts.max().unwrap() * BIG_MTU as usize / 1000
}

#[test]
fn nothing_but_standard_packets_is_sent() {
    let mut simulation = Simulation::new(STANDARD, Psn::new(0), 0);
    simulation.queue.posted = mixture(&mut Random::new(0), STANDARD.service, MTU, 200);
    simulation.set_faults(Faults { loss: 5, doubling: 5, reordering: 5 });
    simulation.params.total_timeout = None;
    simulation.deliver();
    assert!(simulation.links().iter().flat_map(|link| &link.log).all(|(_, it)| it.detail == 0));
}

#[test]
fn one_loss_draws_one_nak_and_needs_no_timeout() {
    let mut simulation = Simulation::standard(&[(Write, 100 * MTU)]);
    simulation.queue.link.drops = once(|request| request.psn.get() == 10);
    simulation.deliver();
    let naks = simulation.host.link.log.iter().filter(|(_, it)| !it.syndrome.is_ack());
    assert_eq!(naks.map(|(_, nak)| nak.psn).collect::<Vec<_>>(), [Psn::new(10)]);
    assert!(simulation.now < Duration::from_millis(1));
}

#[test]
fn a_read_is_asked_for_again_from_the_response_that_was_lost() {
    let mut simulation = Simulation::standard(&[(Read, 10 * MTU + 1)]);
    simulation.host.link.drops = once(|response| response.psn.get() == 4);
    simulation.deliver();
    let requests = simulation.queue.link.log.iter();
    let requests: Vec<_> = requests.map(|(_, it)| (it.psn.get(), it.remote_addr, it.len)).collect();
    assert_eq!(requests, [(0, 0, 10 * MTU + 1), (4, 4 * u64::from(MTU), 6 * MTU + 1)]);
}

#[test]
fn only_loss_that_goes_on_counts_as_heavy() {
    for (loss, is_heavy) in [(1, false), (40, true)] {
        let [mut write, mut read] =
            [Write, Read].map(|it| Simulation::standard(&[(it, 2000 * MTU)]));
        (write.queue.link.faults.loss, read.host.link.faults.loss) = (loss, loss);
        for simulation in [&mut write, &mut read] {
            simulation.params.total_timeout = None;
            simulation.deliver();
        }
        assert_eq!(write.requester.has_had_heavy_loss(), is_heavy, "{loss}%");
        assert_eq!(read.responder.unwrap().has_had_heavy_loss(), is_heavy, "{loss}%");
    }
}

#[test]
fn a_long_read_is_answered_in_slices_and_nothing_overtakes_it() {
    let mut simulation = long_read(0);
    assert_eq!(simulation.run(), Ok(()));
    let log = &simulation.host.link.log;
    assert!(log.iter().map(|(_, it)| it.psn.get()).eq(0..=LONG / BIG_MTU));
    assert_eq!((log.last().unwrap().1.operation, simulation.host.effects.len()), (Ack, 1));
    let rate = peak_rate(&simulation, Duration::from_millis(1));
    assert!((500..1500).contains(&rate), "{rate} MB/s");
}

#[test]
fn a_cnp_or_a_repeated_request_slows_a_long_read_down() {
    let rate = |interrupt: fn(&mut Simulation)| {
        let mut simulation = long_read(0);
        while simulation.now < Duration::from_millis(3) {
            assert_eq!(simulation.step(), Ok(true));
        }
        interrupt(&mut simulation);
        let count = simulation.host.link.log.len();
        let (_, start) = (simulation.step(), simulation.now);
        while simulation.now < start + Duration::from_millis(6) {
            assert_eq!(simulation.step(), Ok(true));
        }
        simulation.host.link.log.len() - count
    };
    let usual = rate(|_| ());
    let after_cnp = rate(|it| it.responder.as_mut().unwrap().take_cnp(it.now));
    let after_loss = rate(|it| {
        let again = Header { len: LONG - BIG_MTU, ..it.params.header(Read, Psn::new(1)) };
        it.queue.link.send(&again, &[]);
    });
    assert!(after_cnp.max(after_loss) < usual * 2 / 3, "{after_cnp} and {after_loss}, of {usual}");
}

#[test]
fn a_long_read_whose_memory_goes_away_ends_in_a_nak_for_the_first_response_missing() {
    let mut simulation = long_read(ADDRESSES - u64::from(LONG / 2));
    assert_eq!(simulation.run(), Ok(()));
    let (_, nak) = simulation.host.link.log.last().unwrap();
    assert_eq!((nak.syndrome, nak.psn.get()), (Syndrome::ACCESS, LONG / 2 / BIG_MTU));
    assert!(simulation.responder.is_none() && simulation.host.effects.is_empty());
}
