//! As many messages in flight as the queues hold, in lists that go to the queue pairs in turn.

use std::iter;

use anyhow::Result;
use anyverbs::{RemoteMemory, SendList, SendRequest};

use super::case::Op;
use super::rig::{Rig, Role};
use super::spin::Spin;

const LIST: usize = 16;

impl Rig {
    pub(super) fn stream(&mut self, count: u64) -> Result<()> {
        match (self.role, self.case.op) {
            (Role::Leader, _) => self.produce(count),
            (Role::Follower, Op::Send) => self.consume(count),
            (Role::Follower, _) => Ok(()),
        }
    }

    #[inline(never)]
    fn produce(&mut self, count: u64) -> Result<()> {
        let (mut index, mut list) = (0, self.inline_list()?);
        for _ in 0..count / LIST as u64 {
            self.await_room(index, LIST)?;
            match &mut list {
                Some(list) => self.qps[index].post_list(list)?,
                None => self.post_anew(index, LIST)?,
            }
            index = if index + 1 < self.qps.len() { index + 1 } else { 0 };
        }
        let rest = count as usize % LIST;
        self.await_room(index, rest)?;
        self.post_anew(index, rest)?;
        self.await_sends()
    }

    /// Small SENDs and WRITEs go in a list that is built once.
    fn inline_list(&self) -> Result<Option<SendList>> {
        let is_listed = self.is_inline && matches!(self.case.op, Op::Send | Op::Write);
        let requests = inline_requests(self.case.op, &self.message, self.remote, LIST);
        Ok(is_listed.then(|| SendList::new(requests)).transpose()?)
    }

    #[inline(never)]
    fn post_anew(&mut self, index: usize, count: usize) -> Result<()> {
        let (qp, op, remote) = (&mut self.qps[index], self.case.op, self.remote);
        let sources = || iter::repeat_n(self.source.range(0..), count);
        Ok(match (op, self.is_inline) {
            (Op::Send | Op::Write | Op::Pages, true) => {
                qp.post_sends(inline_requests(op, &self.message, remote, count))
            }
            (Op::Send, false) => qp.post_sends(sources().map(SendRequest::send)),
            (Op::Write | Op::Pages, false) => {
                qp.post_sends(sources().map(|source| SendRequest::write(source, remote)))
            }
            (Op::Read, _) => {
                let targets = iter::repeat_n(self.landing.range(self.start..), count);
                qp.post_sends(targets.map(|target| SendRequest::read(target, remote)))
            }
            (Op::Atomic, _) => {
                let targets = self.results.drain(self.results.len() - count..);
                qp.post_sends(targets.map(|target| SendRequest::fetch_add(target, remote, 1)))
            }
        }?)
    }

    #[inline(never)]
    fn consume(&mut self, mut left: u64) -> Result<()> {
        let (mut spin, mut unposted) = (Spin::default(), 0);
        while left > 0 {
            let count @ 1.. = self.poll_messages(left)? else {
                spin.again()?;
                continue;
            };
            (left, unposted, spin) =
                (left.saturating_sub(count), unposted + count, Spin::default());
            if unposted >= LIST as u64 {
                for qp in &mut self.qps {
                    qp.repost_recvs()?;
                }
                unposted = 0;
            }
        }
        Ok(())
    }
}

/// SENDs or WRITEs, of which only the last is reported.
fn inline_requests(
    op: Op,
    message: &[u8],
    remote: RemoteMemory,
    count: usize,
) -> impl ExactSizeIterator<Item = SendRequest<'_>> {
    (0..count).map(move |at| {
        let request = match op {
            Op::Send => SendRequest::send(message),
            _ => SendRequest::write(message, remote),
        };
        request.quiet(at + 1 < count)
    })
}
