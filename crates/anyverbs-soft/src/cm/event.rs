//! What an id tells the program.
//!
//! An event waits in its id, and the id's channel holds only a token for it. So an id can change
//! channels, or have none until the program has taken the request that made it.

use std::net::Ipv6Addr;
use std::sync::Arc;

use anyverbs_sys::*;

use super::{Id, Key, State};
use crate::nic::EventQueue;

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

impl Id {
    pub(crate) fn post(&mut self, event: Event) {
        self.pending.push_back(event);
        self.channel.iter().for_each(|channel| channel.push(&self.source, self.key));
    }

    pub(super) fn announce(&mut self, kind: rdma_cm_event_type) {
        self.post(Event::new(kind, Detail::None));
    }

    /// Has the events, those that wait included, go to `channel` and name the C structure `handle`.
    pub(crate) fn attach<C>(&mut self, channel: Channel, handle: *mut C) {
        self.channel.take().inspect(|old| old.purge(&self.source));
        self.source.attach(handle);
        self.pending.iter().for_each(|_| channel.push(&self.source, self.key));
        self.channel = Some(channel);
    }
}

impl State {
    /// The event for a token, unless it has been cancelled meanwhile.
    pub(crate) fn take_event(&mut self, key: Key) -> Option<Event> {
        self.ids.all.get_mut(&key)?.pending.pop_front()
    }
}
