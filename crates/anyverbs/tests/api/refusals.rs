//! When the device refuses a verb, memory is neither handed out nor lost.

use anyverbs::pools::{HandleType, Location, Pool};
use anyverbs::*;

use crate::harness::*;

/// More refusals than a drop tries at once.
const SEVERAL: u64 = 4;

/// Runs `test` on a `soft0` whose posting and polling can fail too.
pub(crate) fn each_fallible(test: impl Fn(&Setup)) {
    if is_card("it has no faults") {
        return;
    }
    let never = Fault::call("ibv_resize_cq", 1, libc::EIO);
    for (api, way) in [(Api::Classic, Way::Direct), (Api::Extended, Way::Udp)] {
        println!("{api:?}, {way:?}");
        test(&Setup::on(DeviceOptions::new().faults([never.clone()]), api, way, false));
    }
}

pub(crate) fn refuse(setup: &Setup, verb: &str, calls: impl IntoIterator<Item = u64>) {
    for nth in calls {
        setup.device.inject(Fault::call(verb, nth, libc::EIO)).unwrap();
    }
}

/// Waits until no other piece of the region is left.
#[track_caller]
pub(crate) fn assert_released(witness: Buffer) {
    let mut witness = Some(witness);
    eventually(|| {
        let taken = witness.take()?.into_memory::<Vec<u8>>();
        taken.map_err(|refused| witness = Some(refused.into_parts().1)).ok()
    });
}

#[test]
fn pool_gets_its_memory_back_after_a_refused_deregistration() {
    each_fallible(|setup| {
        let pool = Pool::new(Location::Host, 4096, HandleType::None).unwrap();
        let memory = setup.pd.register_allocation(&pool.alloc(1).unwrap(), Access::WRITE).unwrap();
        refuse(setup, "ibv_dereg_mr", 1..=SEVERAL);
        let (error, memory) = memory.deregister().unwrap_err().into_parts();
        assert_eq!(error.raw_os_error(), Some(libc::EIO));
        let remote = memory.remote();
        drop(memory);
        eventually(|| (pool.available() == pool.capacity()).then_some(()));
        // It came back only once the key was dead.
        let (mut a, _b) = setup.pair();
        assert_eq!(a.run(SendRequest::write(b"x", remote)).status(), Status::RemoteAccess);
    });
}

#[test]
fn exposed_buffer_is_released_after_a_refused_revocation() {
    each_fallible(|setup| {
        let mut witness = setup.pd.register(vec![0_u8; 16]).unwrap();
        let exposed = witness.split_off(8).expose(Access::WRITE).unwrap();
        refuse(setup, "ibv_dereg_mr", 1..=SEVERAL);
        let (_, exposed) = exposed.revoke().unwrap_err().into_parts();
        let remote = exposed.remote();
        drop(exposed);
        assert_released(witness);
        let (mut a, _b) = setup.pair();
        assert_eq!(a.run(SendRequest::write(b"x", remote)).status(), Status::RemoteAccess);
    });
}

#[test]
fn receives_are_released_after_their_queue_is_refused_destruction() {
    each_fallible(|setup| {
        let mut witness = setup.pd.register(vec![0_u8; 24]).unwrap();
        let mut srq = setup.pd.srq_builder::<marker::Rc>(1).build().unwrap();
        srq.post_recv(witness.split_off(16)).unwrap();
        let mut datagrams = setup.pd.qp_builder_for::<marker::Ud>(&setup.cq()).build().unwrap();
        datagrams.post_recv(witness.split_off(8)).unwrap();
        let (mut qp, cq) = setup.pending(|it| it);
        qp.post_recv(witness.split_off(4)).unwrap();
        refuse(setup, "ibv_destroy_qp", 1..=2 * SEVERAL);
        refuse(setup, "ibv_destroy_srq", 1..=SEVERAL);
        refuse(setup, "ibv_destroy_cq", 1..=SEVERAL);
        drop((qp, cq, datagrams, srq));
        assert_released(witness);
    });
}
