//! Many exchanges at once: on a bad network, in a flood, and with nonsense from the peer.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyverbs_proto::cm::*;

use crate::network::{CLIENT, Network, Random, SERVER, manager};

#[test]
fn connections_run_their_course_despite_loss_duplication_and_reordering() {
    const COUNT: u32 = 10;
    for seed in 0..40 {
        let net = &mut Network::new(seed);
        (net.loss, net.duplication, net.jitter) = (20, 20, 700);
        for qp_num in 0..COUNT {
            net.connect(qp_num);
        }
        let mut stories = HashMap::<_, String>::new();
        for _ in 0..400 {
            net.run(100);
            for (id, mad) in std::mem::take(&mut net.arrivals) {
                net.accept(id, mad.sender() >> 8).unwrap();
            }
            for side in [CLIENT, SERVER] {
                while let Some((id, event)) = net.sides[side].next_event() {
                    let step = react(&mut net.sides[side], net.now, id, &event);
                    stories.entry((side, id)).or_default().push(step);
                }
            }
        }
        assert_eq!(stories.len(), 2 * COUNT as usize, "seed {seed}");
        assert!(stories.values().all(|story| story == "cdt"), "seed {seed}: {stories:?}");
        assert_eq!(net.sides.each_ref().map(Manager::next_deadline), [None, None]);
    }
}

/// Plays a program that connects and then, on one side or both, disconnects at once.
fn react(side: &mut Manager<usize>, now: Instant, id: u32, event: &Event) -> char {
    match event {
        Event::Answered(_) => {
            side.establish(now, id).unwrap();
            if id.is_multiple_of(2) {
                side.disconnect(now, id).unwrap();
            }
            'c'
        }
        Event::Established => side.disconnect(now, id).map_or('!', |()| 'c'),
        Event::Disconnected { timed_out: false } => side.disconnect(now, id).map_or('!', |()| 'd'),
        Event::TimeWaitOver => 't',
        _ => '!',
    }
}

#[test]
fn flood_of_requests_takes_bounded_memory() {
    let (mut server, now) = (manager(0), Instant::now());
    let request = |local_id| {
        let message = Request { local_id, qp_num: local_id, ..<_>::default() }.into();
        Mad { transaction: 0, modifier: 0, message }
    };
    for local_id in 1..30_000 {
        let fates = [Admission::Admit, Admission::Defer, Admission::Refuse(Reject::NO_LISTENER)];
        let fate = fates[local_id as usize % 3];
        if let Some(id) = server.receive(now, CLIENT, &request(local_id), || fate) {
            server.close(now, id);
        }
        assert_eq!(server.next_message().is_some(), fate != Admission::Defer);
    }
    assert_eq!((server.footprint(), server.next_deadline()), (4096, None));
    server.receive(now + Duration::from_secs(600), CLIENT, &request(1), || Admission::Defer);
    assert_eq!(server.footprint(), 0);
}

#[test]
fn nonsense_leaves_nothing_behind() {
    for seed in 0..200 {
        let (mut random, mut next_id) = (Random(seed), 0);
        let mut side = Manager::new(move || {
            next_id += 1;
            next_id
        });
        let (mut now, mut ids) = (Instant::now(), 0);
        for _ in 0..100 {
            let mut below = |limit: u32| random.next() % limit;
            let (id, mut bytes) = (below(ids + 2), [0; Mad::LEN]);
            bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
            [bytes[17], bytes[27], bytes[31]] = [16 + below(9), below(4), id].map(|it| it as u8);
            let mad = Mad::decode(&bytes).unwrap();
            ids = side.receive(now, 0, &mad, || Admission::Admit).unwrap_or(ids);
            now += Duration::from_millis(below(900).into());
            match below(9) {
                0 => ids = side.connect(now, 0, Request::default(), 0),
                1 => drop(side.accept(now, id, Reply::default(), 0)),
                2 => drop(side.establish(now, id)),
                3 => drop(side.disconnect(now, id)),
                4 => side.close(now, id),
                5 => side.peer_died(now, id),
                _ => side.expire(now),
            }
        }
        (1..=ids).for_each(|id| side.close(now, id));
        while let Some(deadline) = side.next_deadline() {
            side.expire(deadline);
        }
        let stray = Mad { transaction: 0, modifier: 0, message: Ready::default().into() };
        side.receive(now + Duration::from_secs(600), 0, &stray, || Admission::Admit);
        assert_eq!(side.footprint(), 0, "seed {seed}");
    }
}
