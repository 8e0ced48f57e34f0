//! A queue pair sends only once it is connected.
use anyverbs::*;

fn send(qp: &mut QueuePair<marker::Rc, marker::Pending>) {
    qp.post_send(SendRequest::send(b"early"));
}

fn main() {}
