//! What must hold for any bytes from the network, for the fuzz target and a seeded test.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Ticket;
use crate::control::Inbox;
use crate::control::message::{MAX_MESSAGE, Reply, Request};

/// Panics if these bytes break a parser.
pub fn check(bytes: &[u8]) {
    messages::<Request>(bytes, |_| {});
    messages::<Reply>(bytes, |reply| {
        if let Reply::Grant(_, grant) = reply
            && grant.is_whole(grant.keys.len())
        {
            let last = grant.len.checked_sub(1);
            assert!(
                grant
                    .keys
                    .iter()
                    .all(|keys| last.is_none_or(|it| it >> keys.shift < keys.rkeys.len()))
            );
        }
    });
    if let Ok(ticket) = Ticket::from_bytes(&[b"avT\x01", bytes].concat()) {
        let again = Ticket::from_bytes(&ticket.to_bytes()).expect("a ticket's own bytes are read");
        assert_eq!((again.proof(), again.len()), (ticket.proof(), ticket.len()));
        let (local, mut segments) = ((0..ticket.len()).into(), Vec::new());
        let last = ticket.len().saturating_sub(100)..ticket.len();
        assert_eq!(
            ticket.paired_with(&local).walk(last, [4096; 2], 100, &mut segments),
            ticket.len()
        );
    }
}

/// The messages, and whether an error follows them, do not depend on how the input is cut.
fn messages<M: Serialize + DeserializeOwned>(bytes: &[u8], check: impl Fn(&M)) {
    let parse = |chunk: usize| {
        let (mut inbox, mut parsed) = (Inbox::default(), Vec::new());
        let is_whole = bytes.chunks(chunk).all(|chunk| {
            inbox.push(chunk);
            let mut next = std::iter::from_fn(|| inbox.next::<M>(MAX_MESSAGE).transpose());
            next.all(|message| {
                message
                    .inspect(&check)
                    .map(|it| parsed.push(crate::encode(&it, Vec::new())))
                    .is_ok()
            })
        });
        (parsed, is_whole)
    };
    let whole = parse(usize::MAX);
    assert_eq!(whole, parse(3));
    assert!(whole.0.concat().len() <= bytes.len(), "a message has grown");
}

#[test]
fn damaged_messages_and_tickets_break_no_parser() {
    use crate::control::message::{Direction, Grant, JobId, Keys};
    use crate::ticket::OwnerId;
    use crate::{Access, Layout};

    let owner = OwnerId { addresses: vec!["[::1]:7600".parse().unwrap()], incarnation: 7 };
    let layout = Layout::pieces([(4, 4), (0, 2)]).gather(8, [3, 1]).repeat(1 << 30, 64);
    let ticket =
        Ticket::new(owner, 1, Access::WRITE, layout).part(Layout::pages(5, [9, 2])).unwrap();
    let (job, ranges) = (JobId { proof: ticket.proof(), number: 3 }, vec![0..4, 9..1000]);
    let keys = vec![Keys { shift: 12, rkeys: vec![1, 2], distance: Default::default() }];
    let grant =
        Grant { memory: 1, address: 4096, len: 5000, is_on_gpu: false, wants_reports: true, keys };
    let frames = |body: Vec<u8>| [&(body.len() as u32).to_be_bytes()[..], &body].concat().repeat(2);
    let seeds = [
        ticket.to_bytes().split_off(4),
        frames(crate::encode(
            &Request::Report { job, direction: Direction::Read, ranges, is_last: true },
            Vec::new(),
        )),
        frames(crate::encode(&Reply::Grant(job.proof, grant), Vec::new())),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    for mut bytes in seeds.into_iter().cycle().take(9000) {
        for _ in 0..random.usize(..4) {
            let (at, byte) = (random.usize(..bytes.len()), random.u8(..));
            match random.u8(..4) {
                0 => drop(bytes.splice(at..at, [0xff; 9])),
                1 => bytes[at] = byte % 12,
                _ => bytes[at] = byte,
            }
        }
        check(&bytes);
    }
}
