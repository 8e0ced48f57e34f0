//! The sizes that each side of a stream offers in its private data. `docs/formats.md` has the bytes.

use std::ops::RangeInclusive;

use anyverbs_proto::limits::Checker;

use crate::encoding::{Encoded, Reader, from_padded, to_bytes};
use crate::{Error, ErrorKind, Result};

pub(in crate::aio) const WINDOWS: RangeInclusive<u64> = 16 << 10..=64 << 20;
const MESSAGE_SIZES: RangeInclusive<u32> = 1 << 10..=64 << 10;
/// Enough that the writer has more to send while a credit update travels.
const USUAL_CREDITS: u32 = 16;

/// A side has receives for `credits` messages of `message_size` bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::aio) struct Offer {
    pub(in crate::aio) message_size: u32,
    pub(in crate::aio) credits: u16,
}

impl Offer {
    /// `window` is one of [`WINDOWS`].
    pub(in crate::aio) fn for_window(window: usize) -> Self {
        let message_size = (window as u32 / USUAL_CREDITS).min(*MESSAGE_SIZES.end());
        Self { message_size, credits: (window as u32 / message_size) as u16 }
    }

    pub(in crate::aio) fn to_bytes(self) -> Vec<u8> {
        to_bytes(&self)
    }

    /// What both directions use. It never exceeds our offer, whatever the peer says.
    pub(in crate::aio) fn agree(self, action: &str, private_data: &[u8]) -> Result<Self> {
        let refusal = |reason| Error::new(ErrorKind::Protocol, action, reason);
        if !Self::begins(private_data) {
            return Err(refusal("the peer is not an `aio::Stream`".into()));
        }
        let theirs: Self = from_padded(private_data).map_err(|error| refusal(error.to_string()))?;
        Ok(Self {
            message_size: self.message_size.min(theirs.message_size),
            credits: self.credits.min(theirs.credits),
        })
    }

    /// Whether these bytes begin as an offer of some version does.
    pub(in crate::aio) fn begins(private_data: &[u8]) -> bool {
        private_data.starts_with(&[b'a', b'v', Self::KIND])
    }
}

impl Encoded for Offer {
    const NAME: &str = "the peer's handshake";
    const KIND: u8 = b'S';

    fn encode(&self) -> Vec<u8> {
        [&self.message_size.to_be_bytes()[..], &self.credits.to_be_bytes()].concat()
    }

    fn decode(body: &mut Reader) -> Result<Self, String> {
        let (message_size, credits) =
            (u32::from_be_bytes(body.take()?), u16::from_be_bytes(body.take()?));
        let (check, least) = (Checker("a stream"), *MESSAGE_SIZES.start());
        check
            .within("the message size", message_size, least.into()..=u32::MAX.into())
            .and_then(|()| check.within("the number of credits", credits, 1..=u16::MAX.into()))
            .map_err(|reason| reason.to_string())?;
        Ok(Self { message_size, credits })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn bytes_of_version_1_stay_as_they_are() {
        let offer = Offer::for_window(512 << 10);
        assert_eq!(offer.to_bytes(), b"avS\x01\x06\0\0\x80\0\0\x10");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(18), ..Default::default() })]

        #[test]
        fn no_peer_gets_more_than_our_offer_or_less_than_works(window in WINDOWS, body: [u8; 6]) {
            let ours = Offer::for_window(window as usize);
            prop_assert!(u64::from(ours.message_size) * u64::from(ours.credits) <= window);
            prop_assert_eq!(ours.agree("test", &ours.to_bytes()).unwrap(), ours);
            if let Ok(agreed) = ours.agree("test", &[&b"avS\x01\x06"[..], &body, &[0; 9]].concat()) {
                prop_assert!((1024..=ours.message_size).contains(&agreed.message_size));
                prop_assert!((1..=ours.credits).contains(&agreed.credits));
            }
        }
    }
}
