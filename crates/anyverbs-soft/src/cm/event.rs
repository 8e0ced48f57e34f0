//! What an id tells the program.
//!
//! An event waits in its id, and the id's channel holds only a token for it. So an id can change
//! channels, or have none until the program has taken the request that made it.

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::sync::Arc;

use anyverbs_sys::*;

use super::Key;
use crate::nic::{EventQueue, Source};

pub(crate) type Channel = Arc<EventQueue<Key>>;

/// `rdma_conn_param`, with its data.
#[derive(Clone, Default)]
pub(crate) struct Parameters {
    pub(crate) private_data: Vec<u8>,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) flow_control: bool,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
    pub(crate) srq: bool,
    pub(crate) qp_num: u32,
}

impl Parameters {
    pub(super) fn of_data(private_data: &[u8]) -> Self {
        Self { private_data: private_data.into(), ..Self::default() }
    }
}

pub(crate) enum Detail {
    None,
    Connection(Parameters),
    /// A new id, which is the program's once it has taken the event.
    Request(Key, Parameters),
    Datagram {
        ah_attr: ibv_ah_attr,
        qp_num: u32,
        qkey: u32,
        private_data: Vec<u8>,
    },
    Group {
        ah_attr: ibv_ah_attr,
        group: Ipv6Addr,
        context: usize,
    },
    Argument(u64),
}

pub(crate) struct Event {
    pub(crate) kind: rdma_cm_event_type,
    /// A negative errno, or the peer's reason.
    pub(crate) status: i32,
    pub(crate) detail: Detail,
    /// Why it is a failure.
    pub(crate) reason: Option<Box<str>>,
}

impl Event {
    pub(crate) fn new(kind: rdma_cm_event_type, detail: Detail) -> Self {
        Self { kind, status: 0, detail, reason: None }
    }

    pub(crate) fn failed(self, status: i32, reason: impl Into<Box<str>>) -> Self {
        Self { status, reason: Some(reason.into()), ..self }
    }
}

/// An id's events that the program has yet to take. Its channel has one token for each.
pub(crate) struct Events {
    key: Key,
    source: Arc<Source>,
    channel: Option<Channel>,
    pending: VecDeque<Event>,
}

impl Events {
    pub(super) fn new(key: Key) -> Self {
        Self { key, source: Arc::default(), channel: None, pending: VecDeque::new() }
    }

    pub(crate) fn source(&self) -> &Arc<Source> {
        &self.source
    }

    pub(super) fn pending(&self) -> &VecDeque<Event> {
        &self.pending
    }

    pub(crate) fn push(&mut self, event: Event) {
        self.pending.push_back(event);
        self.channel.iter().for_each(|channel| channel.push(&self.source, self.key));
    }

    /// The event for a token, unless it has been cancelled meanwhile.
    pub(crate) fn pop(&mut self) -> Option<Event> {
        self.pending.pop_front()
    }

    /// Has the events, pending ones included, go to `channel` and name the C structure `handle`.
    pub(crate) fn attach<C>(&mut self, channel: Channel, handle: *mut C) {
        self.detach();
        self.source.attach(handle);
        self.pending.iter().for_each(|_| channel.push(&self.source, self.key));
        self.channel = Some(channel);
    }

    fn detach(&mut self) -> Option<Channel> {
        self.channel.take().inspect(|channel| channel.purge(&self.source))
    }

    /// Removes events with their tokens, so that the channel does not stay readable for them.
    pub(super) fn cancel(&mut self, is_cancelled: impl Fn(&Event) -> bool) {
        self.pending.retain(|event| !is_cancelled(event));
        if let Some(channel) = self.detach() {
            self.attach(channel, self.source.handle::<()>());
        }
    }

    /// Removes all tokens, and returns the events.
    pub(super) fn close(mut self) -> VecDeque<Event> {
        self.detach();
        self.pending
    }
}
