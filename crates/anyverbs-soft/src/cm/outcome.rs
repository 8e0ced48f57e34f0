//! What happens to an exchange, as an event of its id.

use anyverbs_proto::cm::{self, LookupReply, Message, Reject, Rejection};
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
        cm::Event::PortClosed => port_closed(id),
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
    let is_near = id.path.is_some_and(|path| id.nic().gids.is_local(path.dgid));
    let (peer, port) = (peer(id), id.nic().settings.udp_port);
    if is_near || id.stage == Stage::Passive {
        return format!("{peer} has died, or does not answer");
    }
    format!(
        "{peer} does not answer; check that a program listens there, and that \
             firewalls pass UDP port {port}"
    )
}

/// The event that the peer's connection manager would cause if it ran, and had no listener.
fn port_closed(id: &Id) -> Event {
    let (peer, port) = (peer(id), id.nic().settings.udp_port);
    let reason = format!(
        "nobody listens on {peer}: UDP port {port} is closed at that address, or a firewall rejects it"
    );
    let (kind, status) = match id.is_datagram() {
        true => (RDMA_CM_EVENT_UNREACHABLE, LookupReply::NO_LISTENER.into()),
        false => (RDMA_CM_EVENT_REJECTED, Reject::NO_LISTENER.into()),
    };
    Event::new(kind, Detail::None).failed(status, reason)
}

fn rejected(id: &Id, reject: &Reject) -> Event {
    let peer = peer(id);
    let reason = match reject.reason {
        Reject::NO_LISTENER => format!("nobody listens on {peer}"),
        code => format!("{peer} {}", Rejection(code)),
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
