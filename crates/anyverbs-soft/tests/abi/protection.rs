//! Keys, domains and access flags.

use std::ptr::null_mut;

use anyverbs_sys::*;
use libc::{EFAULT, EINVAL};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::rig::*;

const ONE_SIDED: [(ibv_wr_opcode, u32); 3] = [
    (IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE),
    (IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ),
    (IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC),
];

fn foreign_mr(rig: &Rig, len: usize, byte: u8) -> Mr {
    let pd = object(verb!(ibv_alloc_pd(rig.context))).unwrap();
    Mr::register(pd, rig.allocate(len, byte), len, ALL).unwrap()
}

#[test]
fn bad_local_entry_fails_the_request_and_spares_the_peer() {
    on_every_path(|rig| {
        let good = rig.mr(8, 1).sge();
        let bad = [
            ibv_sge { lkey: 0, ..good },
            ibv_sge { lkey: good.lkey ^ 1, ..good },
            ibv_sge { addr: good.addr + 1, ..good },
            ibv_sge { addr: u64::MAX - 3, ..good },
            foreign_mr(rig, 8, 1).sge(),
        ];
        for opcode in [IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ] {
            for sge in bad {
                let ((a, b), target) = (rig.pair(), rig.mr(8, 0));
                b.recv(2, &[target.sge()]).unwrap();
                a.post(unsignaled(aimed(1, opcode, target.remote())), &[sge]).unwrap();
                a.cq().expect(&[(1, IBV_WC_LOC_PROT_ERR)]);
                b.cq().expect(&[]);
                assert_eq!((a.query().qp_state, b.query().qp_state), (IBV_QPS_ERR, IBV_QPS_RTS));
                assert_eq!(target.bytes(), [0; 8]);
            }
        }
    });
}

#[test]
fn read_into_a_region_without_local_write_fails() {
    on_every_path(|rig| {
        let ((a, _), source) = (rig.pair(), rig.mr(8, 1));
        let target = Mr::register(rig.pd, rig.allocate(8, 0), 8, 0).unwrap();
        a.post(aimed(1, IBV_WR_RDMA_READ, source.remote()), &[target.sge()]).unwrap();
        a.cq().expect(&[(1, IBV_WC_LOC_PROT_ERR)]);
        assert_eq!(target.bytes(), [0; 8]);
    });
}

#[test]
fn remote_region_must_be_in_the_peers_domain_and_allow_the_operation() {
    on_every_path(|rig| {
        for (opcode, access) in ONE_SIDED {
            let closed = Mr::register(rig.pd, rig.allocate(8, 0), 8, ALL & !access).unwrap();
            for remote in [foreign_mr(rig, 8, 0), closed] {
                let ((a, b), local) = (rig.pair(), rig.mr(8, 1));
                a.post(aimed(1, opcode, remote.remote()), &[local.sge()]).unwrap();
                a.cq().expect(&[(1, IBV_WC_REM_ACCESS_ERR)]);
                assert_eq!(rig.event(), (IBV_EVENT_QP_ACCESS_ERR, b.0.addr()));
                assert_eq!((local.bytes(), remote.bytes()), (vec![1; 8], vec![0; 8]));
            }
        }
    });
}

#[test]
fn queue_pair_access_flags_gate_each_operation() {
    on_every_path(|rig| {
        for (opcode, access) in ONE_SIDED {
            let ((a, b), local, remote) = (rig.pair(), rig.mr(8, 1), rig.mr(8, 0));
            let allow = |qp_access_flags| {
                let attr = ibv_qp_attr { qp_access_flags, ..Default::default() };
                b.modify(IBV_QPS_RTS, attr, IBV_QP_ACCESS_FLAGS).unwrap();
            };
            allow(access);
            a.post(aimed(1, opcode, rig.mr(8, 0).remote()), &[rig.mr(8, 1).sge()]).unwrap();
            a.cq().expect(&[(1, IBV_WC_SUCCESS)]);
            allow(REMOTE & !access);
            a.post(aimed(2, opcode, remote.remote()), &[local.sge()]).unwrap();
            a.cq().expect(&[(2, IBV_WC_REM_INV_REQ_ERR)]);
            assert_eq!((local.bytes(), remote.bytes()), (vec![1; 8], vec![0; 8]));
        }
    });
}

#[test]
fn receive_into_a_deregistered_region_fails_both_sides() {
    on_every_path(|rig| {
        for len in [8, 100_000] {
            let ((a, b), source, start) = (rig.pair(), rig.mr(len, 1), rig.allocate(len, 0));
            let [target, witness] =
                [ALL, 0].map(|it| Mr::register(rig.pd, start, len, it).unwrap());
            // A first message, so that the queue pair has seen the key work.
            b.recv(1, &[target.sge()]).unwrap();
            a.post(unsignaled(request(1, IBV_WR_SEND)), &[rig.mr(len, 0).sge()]).unwrap();
            b.cq().expect(&[(1, IBV_WC_SUCCESS)]);

            b.recv(2, &[target.sge()]).unwrap();
            b.recv(3, &[]).unwrap();
            status(verb!(ibv_dereg_mr(target.0))).unwrap();
            a.post(request(4, IBV_WR_SEND), &[source.sge()]).unwrap();
            b.cq().expect(&[(2, IBV_WC_LOC_PROT_ERR), (3, IBV_WC_WR_FLUSH_ERR)]);
            a.cq().expect(&[(4, IBV_WC_REM_OP_ERR)]);
            assert!(witness.bytes() == vec![0; len]);
        }
    });
}

#[test]
fn send_whose_region_is_deregistered_while_it_waits_fails() {
    on_every_path(|rig| {
        let ((a, b), source, target) = (rig.pair(), rig.mr(4 << 20, 1), rig.mr(4 << 20, 0));
        a.post(request(1, IBV_WR_SEND), &[source.sge()]).unwrap();
        status(verb!(ibv_dereg_mr(source.0))).unwrap();
        b.recv(2, &[target.sge()]).unwrap();
        a.cq().expect(&[(1, IBV_WC_LOC_PROT_ERR)]);
        b.cq().expect(&[]);
    });
}

#[test]
fn region_with_an_iova_is_addressed_by_it_alone() {
    on_every_path(|rig| {
        let at = |iova, byte| {
            let start = rig.allocate(16, byte).cast();
            Mr(object(verb!(ibv_reg_mr_iova2(rig.pd, start, 16, iova, ALL))).unwrap())
        };
        for iova in [0, 0x7000_0000_0000_1000] {
            let ((a, _), local, remote) = (rig.pair(), at(0x5000, 1), at(iova, 0));
            let (list, rkey) =
                ([ibv_sge { addr: 0x5008, length: 8, ..local.sge() }], remote.remote().1);
            a.post(aimed(1, IBV_WR_RDMA_WRITE, (iova + 8, rkey)), &list).unwrap();
            a.post(aimed(2, IBV_WR_ATOMIC_FETCH_AND_ADD, (iova, rkey)), &list).unwrap();
            a.post(aimed(3, IBV_WR_RDMA_WRITE, remote.remote()), &list).unwrap();
            a.cq().expect(&[(1, IBV_WC_SUCCESS), (2, IBV_WC_SUCCESS), (3, IBV_WC_REM_ACCESS_ERR)]);
            assert_eq!(remote.bytes(), [1_u64.to_ne_bytes(), [1; 8]].concat());
            assert_eq!(local.bytes(), [[1; 8], [0; 8]].concat());
        }
    });
}

#[test]
fn memory_that_is_unmapped_or_protected_cannot_be_registered() {
    let (rig, page) = (Rig::new(), rustix::param::page_size());
    // SAFETY: the mapping is new, and only its own second page is protected.
    let start = unsafe {
        let start = mm::mmap_anonymous(null_mut(), 2 * page, ProtFlags::READ, MapFlags::PRIVATE);
        let start = start.unwrap().cast::<u8>();
        mm::mprotect(start.add(page).cast(), page, MprotectFlags::empty()).unwrap();
        start
    };
    let register = |start, len, access| Mr::register(rig.pd, start, len, access);
    // A hole made with munmap could be filled by another test. The lowest pages never are.
    register(std::ptr::without_provenance_mut(page), 8, 0).unwrap_err().assert(EFAULT, "mapped");
    register(start, page + 1, 0).unwrap_err().assert(EFAULT, "readable");
    register(start, page, ALL).unwrap_err().assert(EFAULT, "writable");
    register(start, page, IBV_ACCESS_REMOTE_READ).unwrap();
}

#[test]
fn remote_write_access_needs_local_write_access() {
    let rig = Rig::new();
    for access in [IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_ATOMIC] {
        let refusal = Mr::register(rig.pd, rig.allocate(8, 0), 8, access).unwrap_err();
        refusal.assert(EINVAL, "local write");
    }
}
