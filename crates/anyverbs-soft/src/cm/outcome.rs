//! What happens to an exchange, as an event of its id.

use anyverbs_proto::cm::{self, LookupReply, Message, Reject};
use anyverbs_sys::*;

use super::id::Stage;
use super::{Detail, Event, Id, Parameters};

pub(super) fn report(id: &mut Id, outcome: cm::Event) {
    // No duplicate of its request matters any more.
    id.mad_sockets.clear();
    let plain = |kind| Event::new(kind, Detail::None);
    let event = match outcome {
        cm::Event::Answered(mad) => match &mad.message {
            Message::Reply(reply) => {
                let received = id.negotiated.on_reply(id.qp_type, reply, mad.modifier);
                Event::new(RDMA_CM_EVENT_CONNECT_RESPONSE, Detail::Connection(received))
            }
            Message::Reject(reject) => rejected(id, reject),
            Message::LookupReply(reply) => looked_up(id, reply),
            _ => return,
        },
        cm::Event::Established => plain(RDMA_CM_EVENT_ESTABLISHED),
        cm::Event::Unreachable => {
            plain(RDMA_CM_EVENT_UNREACHABLE).failed(-libc::ETIMEDOUT, no_answer_reason(id))
        }
        cm::Event::Disconnected { timed_out: false } => plain(RDMA_CM_EVENT_DISCONNECTED),
        cm::Event::Disconnected { .. } => plain(RDMA_CM_EVENT_DISCONNECTED)
            .failed(-libc::ETIMEDOUT, format!("{} did not confirm it", peer(id))),
        cm::Event::TimeWaitOver => plain(RDMA_CM_EVENT_TIMEWAIT_EXIT),
    };
    id.events.push(event);
}

fn peer(id: &Id) -> String {
    id.remote.map(|remote| remote.to_string()).unwrap_or_default()
}

fn no_answer_reason(id: &Id) -> String {
    let is_near = id.path.is_some_and(|path| id.nic.gids.is_local(path.dgid));
    let (peer, port) = (peer(id), id.nic.settings.udp_port);
    if is_near || id.stage == Stage::Passive {
        return format!("{peer} has died, or does not answer");
    }
    format!(
        "{peer} does not answer; check that a program listens there, and that \
             firewalls pass UDP port {port}"
    )
}

fn rejected(id: &Id, reject: &Reject) -> Event {
    let peer = peer(id);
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

fn looked_up(id: &Id, reply: &LookupReply) -> Event {
    let ah_attr = id.chosen_path().map(|path| path.ah_attr()).unwrap_or_default();
    let (qp_num, qkey, private_data) = (reply.qp_num, reply.qkey, reply.private_data.into());
    let detail = Detail::Datagram { ah_attr, qp_num, qkey, private_data };
    let reason = match reply.status {
        0 => return Event::new(RDMA_CM_EVENT_ESTABLISHED, detail),
        LookupReply::NO_LISTENER => format!("nobody listens on {}", peer(id)),
        _ => format!("{} rejected the request", peer(id)),
    };
    Event::new(RDMA_CM_EVENT_UNREACHABLE, detail).failed(reply.status.into(), reason)
}
