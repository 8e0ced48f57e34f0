//! What happens to an exchange, as an event of its id.

use anyverbs_proto::cm::{self, LookupReply, Message, Reject, Reply};
use anyverbs_sys::*;

use super::id::Stage;
use super::{Detail, Event, Id, Parameters, State};

impl State {
    pub(super) fn report(&mut self, exchange: u32, outcome: cm::Event) {
        let id = self.owners.get(&exchange).and_then(|key| self.ids.all.get_mut(key));
        let Some(id) = id else { return };
        // No duplicate of its request matters any more.
        id.mad_sockets.clear();
        let plain = |kind| Event::new(kind, Detail::None);
        let event = match outcome {
            cm::Event::Answered(mad) => match &mad.message {
                Message::Reply(reply) => id.on_reply(reply, mad.modifier),
                Message::Reject(reject) => id.on_reject(reject),
                Message::LookupReply(reply) => id.on_lookup_reply(reply),
                _ => return,
            },
            cm::Event::Established => plain(RDMA_CM_EVENT_ESTABLISHED),
            cm::Event::Unreachable => {
                plain(RDMA_CM_EVENT_UNREACHABLE).failed(-libc::ETIMEDOUT, id.no_answer_reason())
            }
            cm::Event::Disconnected { timed_out: false } => plain(RDMA_CM_EVENT_DISCONNECTED),
            cm::Event::Disconnected { .. } => plain(RDMA_CM_EVENT_DISCONNECTED)
                .failed(-libc::ETIMEDOUT, format!("{} did not confirm it", id.peer())),
            cm::Event::TimeWaitOver => plain(RDMA_CM_EVENT_TIMEWAIT_EXIT),
        };
        id.post(event);
    }
}

impl Id {
    fn peer(&self) -> String {
        self.remote.map(|remote| remote.to_string()).unwrap_or_default()
    }

    fn no_answer_reason(&self) -> String {
        let is_near = self.path.is_some_and(|path| self.nic.gids.is_local(path.dgid));
        let (peer, port) = (self.peer(), self.nic.settings.udp_port);
        if is_near || self.stage == Stage::Passive {
            return format!("{peer} has died, or does not answer");
        }
        format!(
            "{peer} does not answer; check that a program listens there, and that \
             firewalls pass UDP port {port}"
        )
    }

    fn on_reply(&mut self, reply: &Reply, options: u32) -> Event {
        let vendor_id =
            u32::from_be_bytes([0, reply.vendor_high, reply.vendor_middle, reply.vendor_low]);
        self.remote_ece = ibv_ece { vendor_id, options, comp_mask: 0 };
        let received = Parameters {
            private_data: reply.private_data.into(),
            responder_resources: reply.initiator_depth,
            initiator_depth: reply.responder_resources,
            flow_control: reply.flow_control,
            retry_count: 0,
            rnr_retry_count: reply.rnr_retry_count,
            srq: reply.srq,
            qp_num: if self.qp_type == IBV_QPT_XRC_SEND { reply.xrc_qp_num } else { reply.qp_num },
        };
        self.negotiated.on_received(&received, reply.psn);
        Event::new(RDMA_CM_EVENT_CONNECT_RESPONSE, Detail::Connection(received))
    }

    fn on_reject(&self, reject: &Reject) -> Event {
        let peer = self.peer();
        let reason = match reject.reason {
            Reject::NO_LISTENER => format!("nobody listens on {peer}"),
            Reject::NO_RESOURCES => {
                format!("{peer} is out of resources; if it uses soft0, raise its `ulimit -n`")
            }
            Reject::CONSUMER => format!("{peer} rejected the connection"),
            Reject::TIMEOUT | Reject::INVALID_ID => format!("{peer} has given up waiting"),
            Reject::STALE => {
                format!("{peer} had an older connection to this queue pair; try again")
            }
            Reject::INVALID_MTU => {
                format!("the link of {peer} has a smaller MTU than ours; give both the same")
            }
            code => format!("{peer} rejected the connection for reason {code}"),
        };
        let detail = Detail::Connection(Parameters::of_data(&reject.private_data));
        Event::new(RDMA_CM_EVENT_REJECTED, detail).failed(reject.reason.into(), reason)
    }

    fn on_lookup_reply(&self, reply: &LookupReply) -> Event {
        let ah_attr = self.chosen_path().map(|path| path.ah_attr()).unwrap_or_default();
        let (qp_num, qkey, private_data) = (reply.qp_num, reply.qkey, reply.private_data.into());
        let detail = Detail::Datagram { ah_attr, qp_num, qkey, private_data };
        let reason = match reply.status {
            0 => return Event::new(RDMA_CM_EVENT_ESTABLISHED, detail),
            LookupReply::NO_LISTENER => format!("nobody listens on {}", self.peer()),
            _ => format!("{} rejected the request", self.peer()),
        };
        Event::new(RDMA_CM_EVENT_UNREACHABLE, detail).failed(reply.status.into(), reason)
    }
}
