//! The SEND or WRITE that is arriving at a responder, and the rules for its packets.

use super::{Refusal, Target, TransportParams};
use crate::Cause;
use crate::packet::{Header, Operation};

pub(super) const MAX_MESSAGE: u32 = 1 << 31;

#[derive(Default)]
pub(super) struct Message {
    first: Header,
    /// How many of its bytes have come. Zero between messages.
    offset: u32,
}

impl Message {
    pub(super) fn is_arriving(&self) -> bool {
        self.offset > 0
    }

    /// Checks the next packet, and gives it to `target`.
    #[inline]
    pub(super) fn accept(
        &mut self,
        params: &TransportParams,
        target: &mut impl Target,
        header: &Header,
        payload: &mut [u8],
    ) -> Result<(), Refusal> {
        let first = if header.is_first { header } else { &self.first };
        let (len, is_write) = (payload.len() as u32, header.operation == Operation::Write);
        let end = self.offset.saturating_add(len);
        let fits = match (header.is_last, is_write) {
            (true, true) => len <= params.mtu && end == first.len,
            (true, false) => len <= params.mtu,
            (false, _) => len == params.mtu && (!is_write || end < first.len),
        };
        if !fits
            || end > MAX_MESSAGE
            || header.operation.fetches()
            || header.is_first == self.is_arriving()
            || (first.operation, first.srq_num) != (header.operation, header.srq_num)
        {
            return Err(Refusal::Fatal(Cause::BadRequest));
        }
        let Header { remote_addr, rkey, len, .. } = *first;
        target.accept(&Header { remote_addr, rkey, len, ..*header }, payload, self.offset)?;
        if header.is_first && !header.is_last {
            self.first = *header;
        }
        self.offset = if header.is_last { 0 } else { end };
        Ok(())
    }
}
