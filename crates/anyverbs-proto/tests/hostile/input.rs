//! Turning arbitrary bytes into terms and packets, most of them near to what is expected.

use std::time::Duration;

use anyverbs_proto::Psn;
use anyverbs_proto::packet::{Extra, Header, Operation, Service, Syndrome};
use anyverbs_proto::transport::TransportParams;

/// Gives zeros once it is used up.
pub(crate) struct Input<'a>(pub(crate) &'a [u8]);

impl Input<'_> {
    pub(crate) fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// `usual`, something near it, a bound, or anything.
    pub(crate) fn number(&mut self, usual: u32) -> u32 {
        match self.byte() {
            step @ 0..120 => usual.wrapping_add(step.into()),
            step @ 120..240 => usual.wrapping_sub(u32::from(step) - 119),
            240..248 => self.pick(&[0, 1 << 23, 1 << 31, (1 << 31) + 1, u32::MAX]),
            _ => u32::from_le_bytes([(); 4].map(|()| self.byte())),
        }
    }

    pub(crate) fn psn(&mut self, usual: Psn) -> Psn {
        Psn::new(self.number(usual.get()))
    }

    pub(crate) fn len(&mut self, mtu: u32) -> u32 {
        let usual = self.pick(&[mtu, 8, 0, 2 * mtu, 5 * mtu, 100 * mtu]);
        self.number(usual)
    }

    pub(crate) fn params(&mut self) -> TransportParams {
        let timeout = Duration::from_micros(self.pick(&[67_000, 8, 8_796_093_022]));
        TransportParams {
            service: self.pick(&[Service::Rc, Service::Xrc, Service::Uc]),
            dest_qp: 0x4011,
            pkey: 0xffff,
            is_migrated: true,
            offers_extensions: self.pick(&[true, false]),
            is_paced: false,
            mtu: self.pick(&[256, 4096]),
            max_rd_atomic: self.pick(&[16, 1, 0, 255]),
            min_rnr_timer: 1,
            rnr_retry: self.pick(&[7, 0, 2]),
            total_timeout: self.pick(&[None, Some(timeout * 8), Some(timeout)]),
            timeout,
        }
    }

    /// A packet that the parser would pass, and its payload.
    pub(crate) fn packet(
        &mut self,
        params: &TransportParams,
        psn: Psn,
        likely: &[Operation],
    ) -> Option<(Header, Vec<u8>)> {
        let (is_first, is_last) =
            self.pick(&[(true, true), (true, false), (false, false), (false, true)]);
        let header = Header {
            service: params.service,
            operation: self.pick(likely),
            is_first,
            is_last,
            ack_request: self.pick(&[true, false]),
            psn: self.psn(psn),
            len: self.len(params.mtu),
            srq_num: self.pick(&[1, 2]),
            rkey: self.byte().into(),
            detail: [Header::EXTENDED, 0, self.byte()][usize::from(self.byte() % 3)],
            syndrome: [Syndrome::ACK, Syndrome::SEQUENCE, Syndrome(self.byte())]
                [usize::from(self.byte() % 3)],
            extra: self.pick(&[
                Extra::None,
                Extra::None,
                Extra::Immediate(1),
                Extra::Invalidate(1),
            ]),
            ..Header::default()
        };
        let header = through_the_wire(&header, 0)?;
        let payload = match header.operation {
            _ if through_the_wire(&header, 4).is_none() => Vec::new(),
            // The offsets of a SACK.
            Operation::Ack => {
                (0..self.byte() % 7).flat_map(|_| (self.number(1) as u16).to_be_bytes()).collect()
            }
            _ => vec![0; self.len(params.mtu) as usize % 0x4000],
        };
        Some((header, payload))
    }
}

/// What a receiver would make of `header` with `len` bytes of payload.
pub(crate) fn through_the_wire(header: &Header, len: u32) -> Option<Header> {
    let mut packet = vec![0; header.packet_len(len as usize)];
    header.encode(len as usize, &mut packet);
    Some(Header::decode(&packet).ok()?.0)
}
