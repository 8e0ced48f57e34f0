//! UC, and the credits that it and UD get from a `soft0`.

use std::time::Duration;

use anyverbs_proto::Psn;
use anyverbs_proto::packet::Operation::*;
use anyverbs_proto::packet::{Header, Service};
use anyverbs_proto::transport::{Congestion, Credits, Receipts, Requester, TransportParams};

use crate::delivery::{anything, seeds};
use crate::link::Faults;
use crate::simulation::{MTU, PARAMS, Simulation};

const UC: TransportParams = TransportParams { service: Service::Uc, ..PARAMS };
const WINDOW: u32 = 40;
const LONGEST_WAIT: Duration = Duration::from_millis(250);

#[test]
fn uc_delivers_whole_messages_or_none_and_in_order_unless_packets_are_not() {
    for seed in seeds() {
        let mut simulation = anything(Service::Uc, seed);
        let Faults { doubling, reordering, .. } = simulation.queue.link.faults;
        assert_eq!(simulation.run(), Ok(()));
        assert_eq!(simulation.queue.completed.len(), simulation.queue.posted.len());
        assert!(simulation.host.link.log.is_empty(), "nothing is acknowledged");
        let (sent, effects) = (simulation.ideal().1, &simulation.host.effects);
        assert!(!effects.is_empty() && effects.iter().all(|effect| sent.contains(effect)));
        let mut rest = sent.iter();
        assert!(
            doubling + reordering > 0 || effects.iter().all(|effect| rest.any(|it| it == effect))
        );
    }
}

#[test]
fn uc_delivers_everything_on_a_clean_link() {
    let mut simulation = anything(Service::Uc, 0);
    (simulation.host.unready, simulation.host.busy_percent) = (0, 0);
    simulation.set_faults(Faults::default());
    simulation.deliver();
}

#[test]
fn uc_needs_no_agreement_on_the_first_psn() {
    for expected in [1, 100, Psn::MAX, 0x80_0000] {
        let mut simulation = Simulation::of(&[(Send, 3 * MTU), (Write, 1)]);
        simulation.params = UC;
        simulation.expect(expected);
        simulation.deliver();
    }
}

#[test]
fn a_uc_sender_that_starts_again_at_its_first_psn_is_heard() {
    let mut simulation = Simulation::new(UC, Psn::new(7), 0);
    for _ in 0..3 {
        simulation.requester = Requester::new(&Congestion::new(MTU, 0), 0, Psn::new(7));
        simulation.post(Send, 8);
        simulation.post(Send, 3 * MTU);
        simulation.deliver();
    }
}

#[test]
fn uc_without_credits_waits_once_and_then_keeps_to_its_rate() {
    let mut simulation = Simulation::new(TransportParams { mtu: 4096, ..UC }, Psn::new(0), 0);
    simulation.post(Send, 2000 * 4096);
    simulation.deliver();
    let (before, after) = simulation.queue.link.log.split_at(Credits::MAX_WINDOW as usize);
    assert!(before.iter().all(|(at, _)| *at < Duration::from_millis(2)));
    for (count, (at, _)) in after.iter().enumerate() {
        let allowed =
            (*at - LONGEST_WAIT + Duration::from_millis(2)).as_secs_f64() * 500e6 / 4096.0;
        assert!(count as f64 <= allowed, "packet {count} left at {at:?}");
    }
    assert!(simulation.now < LONGEST_WAIT + Duration::from_millis(20));
}

/// Sends from `psn` on for as long as it may, and returns the PSNs.
fn burst(credits: &mut Credits, psn: u32, now: Duration) -> Vec<Psn> {
    let send = |psn| credits.may_send(now).then(|| credits.note_sent(psn)).map(|()| psn);
    (psn..psn + 1000).map(Psn::new).map_while(send).collect()
}

fn read(receipts: &mut Receipts, psns: &[Psn]) -> Option<Header> {
    psns.iter().for_each(|&psn| receipts.note(&Header { psn, ..Header::default() }));
    receipts.is_due().then(|| receipts.take_credit(1, 2, 0xffff))
}

#[test]
fn a_credit_lets_as_many_go_as_it_covers_even_if_some_were_lost() {
    let (mut credits, mut receipts) = (Credits::new(1024, WINDOW * 1024), Receipts::default());
    let first = burst(&mut credits, Psn::MAX - 9, Duration::ZERO);
    assert_eq!((first.len() as u32, credits.deadline()), (WINDOW, Some(LONGEST_WAIT)));
    assert_eq!(read(&mut receipts, &first[..10]), None);
    credits.take(&read(&mut receipts, &first[14..20]).unwrap());
    assert_eq!(burst(&mut credits, 30, LONGEST_WAIT).len(), 20);
}

#[test]
fn a_sender_gives_up_on_a_stopped_receiver_until_that_is_heard_again() {
    let (mut credits, mut receipts) = (Credits::new(1024, WINDOW * 1024), Receipts::default());
    let first = burst(&mut credits, 0, Duration::ZERO);
    assert!(burst(&mut credits, WINDOW, LONGEST_WAIT / 2).is_empty());
    assert_eq!(burst(&mut credits, WINDOW, LONGEST_WAIT).len(), 1000);
    assert!(credits.are_unknown_to_receiver());
    credits.take(&read(&mut receipts, &first).unwrap());
    assert_eq!(burst(&mut credits, 2000, LONGEST_WAIT).len() as u32, WINDOW);
}

#[test]
fn uc_does_not_wait_for_the_credits_of_a_known_card() {
    let mut simulation = Simulation::new(UC, Psn::new(0), 0);
    simulation.requester.do_without_credits();
    simulation.post(Send, 2000 * MTU);
    simulation.deliver();
    assert!(simulation.now < LONGEST_WAIT / 10);
}
