//! A stream's flow control, without I/O.
//!
//! A message with bytes takes a credit, which stands for one of the peer's receives. Each message's
//! immediate returns the credits for the receives that have been posted again. An empty message is a
//! credit update or the FIN, takes no credit, and lands in one of [`SPARE_RECEIVES`].

/// An update returns at least this share of the credits, so at most this many are on their way.
const UPDATES: u16 = 4;
/// For the updates and the FIN.
pub(in crate::aio) const SPARE_RECEIVES: u32 = UPDATES as u32 + 1;

/// In an immediate, above the count of credits: no bytes follow.
const FIN: u32 = 1 << 16;

pub(super) struct Credits {
    total: u16,
    /// How many messages with bytes we may send, and how many the peer may.
    ours: u16,
    theirs: u16,
    /// The receives that have been posted again, of which the peer has not been told.
    owed: u16,
    pub(super) has_received_fin: bool,
}

impl Credits {
    pub(super) fn new(total: u16) -> Self {
        Self { total, ours: total, theirs: total, owed: 0, has_received_fin: false }
    }

    #[inline]
    pub(super) fn can_send(&self) -> bool {
        self.ours > 0
    }

    #[inline]
    pub(super) fn is_update_due(&self) -> bool {
        self.owed >= self.total.div_ceil(UPDATES) && !self.has_received_fin
    }

    /// The immediate of a message with bytes.
    #[inline]
    pub(super) fn send(&mut self) -> u32 {
        self.ours -= 1;
        self.update()
    }

    #[inline]
    pub(super) fn update(&mut self) -> u32 {
        self.theirs += self.owed;
        std::mem::take(&mut self.owed).into()
    }

    pub(super) fn fin(&mut self) -> u32 {
        self.update() | FIN
    }

    /// The receive of a message with bytes has been posted again.
    #[inline]
    pub(super) fn release(&mut self) {
        self.owed += 1;
    }

    /// Takes a message of `len` bytes, or says which rule it breaks.
    #[inline]
    pub(super) fn receive(&mut self, imm: u32, len: usize) -> Result<(), &'static str> {
        let (returned, is_fin) = (imm as u16, imm & FIN != 0);
        if imm >= 2 * FIN {
            return Err("a message has an unknown flag");
        } else if returned > self.total - self.ours {
            return Err("it returned more credits than it was given");
        } else if self.has_received_fin && (is_fin || len > 0) {
            return Err("it went on after its end of the stream");
        } else if len > 0 && self.theirs == 0 {
            return Err("it sent bytes without a credit");
        } else if len == 0 && imm == 0 {
            return Err("a message has neither bytes nor credits");
        }
        self.ours += returned;
        self.theirs -= u16::from(len > 0);
        self.has_received_fin |= is_fin;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    struct Side {
        credits: Credits,
        /// The messages that have taken a receive, and have not been polled.
        arrived: VecDeque<(u32, usize)>,
        unread: usize,
        has_sent_fin: bool,
    }

    /// Takes one step on `ours`, if that is possible.
    fn step([ours, theirs]: [&mut Side; 2], action: u8) {
        match action {
            0..30 if ours.credits.can_send() && !ours.has_sent_fin => {
                theirs.arrived.push_back((ours.credits.send(), 1));
            }
            30..60 if ours.credits.is_update_due() => {
                theirs.arrived.push_back((ours.credits.update(), 0))
            }
            60..90 if ours.unread > 0 => {
                ours.unread -= 1;
                ours.credits.release();
            }
            90..110 => {
                let Some((imm, len)) = ours.arrived.pop_front() else { return };
                ours.credits.receive(imm, len).unwrap();
                ours.unread += len;
            }
            110 if !std::mem::replace(&mut ours.has_sent_fin, true) => {
                theirs.arrived.push_back((ours.credits.fin(), 0));
            }
            _ => {}
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(17), ..Default::default() })]

        #[test]
        fn every_message_finds_a_receive_and_a_reader_frees_its_writer(
            total in 1..20_u16,
            steps in vec((any::<bool>(), 0..111_u8, 1..20_usize), 0..100),
        ) {
            let [mut a, mut b] = [(); 2].map(|()| Side {
                credits: Credits::new(total),
                arrived: VecDeque::new(),
                unread: 0,
                has_sent_fin: false,
            });
            for (is_a, action, times) in steps {
                for _ in 0..times {
                    step(if is_a { [&mut a, &mut b] } else { [&mut b, &mut a] }, action);
                    for side in [&a, &b] {
                        let receives = usize::from(total) + SPARE_RECEIVES as usize;
                        prop_assert!(side.arrived.len() + side.unread <= receives);
                    }
                }
            }
            // Only `b` reads.
            for _ in 0..50 {
                [90, 60, 30].into_iter().for_each(|action| step([&mut b, &mut a], action));
                step([&mut a, &mut b], 90);
            }
            prop_assert!(a.credits.can_send() || a.has_sent_fin);
        }

        #[test]
        fn no_peer_gets_past_its_credits(messages in vec((0..3 * FIN, any::<bool>(), 0..2_usize), 0..100)) {
            let (mut credits, mut held) = (Credits::new(8), 0);
            for (imm, is_plain, len) in messages {
                if credits.receive(if is_plain { 0 } else { imm }, len).is_ok() {
                    held += len;
                }
                prop_assert!(held <= 8 && credits.ours <= 8);
            }
        }
    }
}
