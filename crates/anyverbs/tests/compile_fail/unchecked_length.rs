//! A failed request has no length, so the result comes first.
use anyverbs::*;

fn length(completion: Completion) -> usize {
    completion.len
}

fn main() {}
