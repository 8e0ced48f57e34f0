//! Any bytes, given to the connection manager's parser, and what parses to a manager.

use std::time::{Duration, Instant};

use anyverbs_proto::cm::{Admission, Lookup, Mad, Manager, Reject, Reply, Request};

/// A step's first two bytes say what the program does and how much time passes.
const STEP: usize = 2 + 48;

fn parse(bytes: &[u8]) -> Option<Mad> {
    let mad = Mad::decode(bytes)?;
    let again = Mad::decode(&mad.encode()).expect("what parses can be sent");
    assert_eq!((again, again.destination()), (mad, mad.destination()));
    assert_eq!(
        mad.reply_if_unknown().and_then(|answer| answer.reply_if_unknown()),
        None,
        "such replies do not loop"
    );
    Some(mad)
}

/// A message of any kind, whose body repeats `bytes` and begins with small IDs.
fn message(kind: u8, bytes: &[u8]) -> Option<Mad> {
    let mut mad = vec![0; 24];
    mad.extend(bytes.iter().cycle().take(Mad::LEN - 24));
    mad[..4].copy_from_slice(&[1, 7, 2, 3]);
    mad[17] = 0x10 + kind % 9;
    for id in mad.get_mut(24..32)?.as_chunks_mut::<4>().0 {
        *id = [0, 0, 0, id[3] % 8];
    }
    parse(&mad)
}

pub(crate) fn check(bytes: &[u8]) {
    parse(bytes);
    let (mut now, mut last_id) = (Instant::now(), 0);
    let mut manager = Manager::new(move || {
        last_id += 1;
        last_id
    });
    for step in bytes.chunks(STEP) {
        let &[action, delay, ref rest @ ..] = step else { break };
        let id = u32::from(delay % 8);
        now += Duration::from_millis(delay.into()) * u32::from(delay);
        match action % 32 {
            kind @ 0..20 => {
                let fates = [Admission::Admit, Admission::Defer, Admission::Refuse(28)];
                let Some(mad) = message(kind, rest) else { break };
                manager.receive(now, action >> 7, &mad, || fates[usize::from(action >> 5) % 3]);
            }
            20 => _ = manager.connect(now, 0, Request::default(), 0),
            21 => _ = manager.look_up(now, 0, Lookup::default()),
            22 => _ = manager.accept(now, id, Reply::default(), 0),
            23 => _ = manager.answer(now, id, Default::default()),
            24 => _ = manager.establish(now, id),
            25 => _ = manager.notify(now, id),
            26 => _ = manager.reject(now, id, Reject::default()),
            27 => _ = manager.disconnect(now, id),
            28 => manager.close(now, id),
            29 => manager.peer_died(now, id),
            _ => manager.expire(now),
        }
        while let Some((_, mad)) = manager.next_message() {
            assert!(parse(&mad.encode()).is_some());
        }
    }
    // Each step made at most one exchange.
    (1..=bytes.len().div_ceil(STEP)).for_each(|id| manager.close(now, id as u32));
    let mut timers = std::iter::from_fn(|| manager.next_deadline().map(|due| manager.expire(due)));
    assert_eq!(timers.nth(100 * bytes.len()), None, "closed exchanges fall silent");
}
