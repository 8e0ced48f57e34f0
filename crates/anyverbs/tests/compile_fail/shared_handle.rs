//! Posting and polling need the handle to themselves.
use anyverbs::*;

fn post(qp: &QueuePair) {
    let _ = qp.post_send(SendRequest::send(b"race"));
}

fn poll(cq: &CompletionQueue) {
    let _ = cq.poll();
}

fn main() {}
