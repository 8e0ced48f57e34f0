//! `soft0` grants as many objects as it advertises, refuses one more by name, and recovers.
//!
//! The limits are the process's, so this is a program of its own with a single test.
#![forbid(unsafe_code)]

use anyverbs::{Device, ErrorKind, Result};

/// `taken` objects of the kind exist already.
fn exhaust<T>(things: &str, limit: u32, taken: u32, make: impl Fn() -> Result<T>) {
    let mut made: Vec<_> = (taken..limit).map(|_| make().unwrap()).collect();
    let error = make().map(drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfResources, "{error}");
    assert!(error.to_string().ends_with(&format!("at most {limit} {things}")), "{error}");
    made.pop();
    make().unwrap();
}

#[test]
fn each_count_can_be_reached_but_not_passed() {
    let device = Device::open("soft0").unwrap();
    let (limits, pd) = (*device.limits(), device.alloc_pd().unwrap());
    let channel = device.create_channel().unwrap();
    exhaust("completion queues", limits.max_cq, 0, || {
        device.cq_builder(1).channel(&channel).build()
    });
    let cq = device.create_cq(1).unwrap();
    exhaust("queue pairs", limits.max_qp, 0, || pd.create_qp(&cq));
    let bytes = pd.alloc(8).unwrap().share();
    exhaust("memory regions", limits.max_mr, 1, || bytes.expose_for_reading());
}
