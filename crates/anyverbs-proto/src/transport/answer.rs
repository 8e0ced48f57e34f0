//! The responder: answering requests, and their duplicates.

use super::responder::MAX_MESSAGE;
use super::{Refusal, Responder, Target, Terms};
use crate::Psn;
use crate::packet::{Header, Operation, Syndrome};

impl Responder {
    /// Answers a duplicate. One that can no longer be answered may be very old, and is no error.
    pub(super) fn repeat(&mut self, terms: &Terms, target: &mut impl Target, header: &Header) {
        match header.operation {
            Operation::Send | Operation::Write => self.ack_pending = true,
            Operation::Read
                if terms.packets(header.len) <= self.expected.since(header.psn).into()
                    && header.len <= MAX_MESSAGE =>
            {
                let _ = self.answer_read(terms, target, header);
            }
            Operation::Read => {}
            _ => {
                if let Some(&(_, before)) = self.atomics.iter().find(|(psn, _)| *psn == header.psn)
                {
                    self.answer_atomic(terms, target, header, before);
                }
            }
        }
    }

    /// A refusal comes with the number of the first response that was not sent.
    pub(super) fn answer_read(
        &self,
        terms: &Terms,
        target: &mut impl Target,
        request: &Header,
    ) -> Result<(), (Psn, Refusal)> {
        let total = terms.packets(request.len);
        (0..total).try_for_each(|packet| {
            let response = self.response(terms, Operation::ReadResponse, request.psn.plus(packet));
            let response =
                Header { is_first: packet == 0, is_last: packet + 1 == total, ..response };
            let offset = packet as u32 * terms.mtu;
            let len = (request.len - offset).min(terms.mtu);
            target.read(request, &response, offset, len).map_err(|refusal| (response.psn, refusal))
        })
    }

    pub(super) fn answer_atomic(
        &self,
        terms: &Terms,
        target: &mut impl Target,
        request: &Header,
        word: u64,
    ) {
        let operation = if request.operation == Operation::AtomicWrite {
            Operation::ReadResponse
        } else {
            Operation::AtomicAck
        };
        target.transmit(&Header { word, ..self.response(terms, operation, request.psn) });
    }

    /// Sends a NAK for the expected packet, which acknowledges all before it.
    pub(super) fn refuse(
        &mut self,
        terms: &Terms,
        target: &mut impl Target,
        syndrome: Syndrome,
        detail: u8,
    ) {
        (self.ack_pending, self.ahead) = (false, Some(0));
        target.transmit(&Header {
            syndrome,
            detail,
            ..self.response(terms, Operation::Ack, self.expected)
        });
    }

    pub(super) fn response(&self, terms: &Terms, operation: Operation, psn: Psn) -> Header {
        Header { syndrome: Syndrome::ACK, msn: self.msn, ..terms.header(operation, psn) }
    }
}
