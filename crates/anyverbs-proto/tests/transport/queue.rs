//! The requester's side: a send queue that records what becomes of each request.

use std::time::Duration;

use anyverbs_proto::Cause;
use anyverbs_proto::packet::{Header, Operation};
use anyverbs_proto::transport::{Request, SendQueue};

use crate::link::Link;
use crate::work::Work;

pub(crate) struct Queue {
    pub(crate) link: Link,
    pub(crate) posted: Vec<Work>,
    /// What each completed request fetched.
    pub(crate) completed: Vec<Vec<u8>>,
    /// The request that fails its check.
    pub(crate) faulty: Option<usize>,
    fetched: Vec<u8>,
    started: usize,
}

impl Queue {
    pub(crate) fn new(link: Link) -> Self {
        let (posted, completed, fetched) = Default::default();
        Self { link, posted, completed, faulty: None, fetched, started: 0 }
    }
}

impl SendQueue for Queue {
    fn now(&mut self) -> Duration {
        self.link.now
    }

    fn request(&mut self, index: u32) -> Option<Request> {
        self.posted.get(self.completed.len() + index as usize).map(|work| work.request)
    }

    fn start(&mut self, index: u32) -> Result<bool, Cause> {
        let number = self.completed.len() + index as usize;
        assert_eq!(number, self.started, "requests start once each, in order");
        if self.faulty == Some(number) {
            return Err(Cause::LocalKey);
        }
        let request = self.posted[number].request;
        for earlier in &self.posted[self.completed.len()..number] {
            assert!(request.operation.is_some(), "a local request waits for all before it");
            let fetches = earlier.request.operation.is_some_and(Operation::fetches);
            assert!(!(request.is_fenced && fetches), "a fence waits for reads and atomics");
        }
        self.started += 1;
        Ok(true)
    }

    fn transmit(&mut self, header: &Header, index: u32, at: u32, len: u32) -> Result<(), Cause> {
        let data = &self.posted[self.completed.len() + index as usize].data;
        let payload = if len == 0 { &[] } else { &data[at as usize..][..len as usize] };
        self.link.send(header, payload);
        Ok(())
    }

    fn place(&mut self, bytes: &mut [u8], offset: u32) -> Result<(), Cause> {
        assert_eq!(offset as usize, self.fetched.len(), "responses are placed once, in order");
        self.fetched.extend(&*bytes);
        Ok(())
    }

    fn retire(&mut self) {
        assert!(self.completed.len() < self.started, "only what has started completes");
        self.completed.push(std::mem::take(&mut self.fetched));
    }
}
