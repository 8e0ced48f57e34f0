//! Runtimes that are missing, old, new, or short of memory.

use anyverbs_doubles::{Vendor, fail_call, live_objects};
use anyverbs_memory::ErrorKind::{NotFound, OutOfResources, Unsupported};
use anyverbs_memory::internal::Stream;
use anyverbs_memory::{Allocator, Handle, HandleType, Location, Pool, Result};
use anyverbs_support::open_descriptors;

use crate::rig::*;

#[test]
fn missing_or_wrong_library_is_named_with_the_way_out() {
    let libraries = [("ANYVERBS_LIBAMDHIP64", "libno-such.so"), ("ANYVERBS_LIBCUDA", "libc.so.6")];
    alone(&libraries, || {
        let pool = |location| Pool::new(location, MIB, FD);
        refused(pool(Location::Hip(0)), NotFound, "no HIP runtime (libno-such.so: cannot open");
        refused(pool(Location::Hip(0)), NotFound, "install ROCm, or set ANYVERBS_LIBAMDHIP64");
        refused(pool(Location::Cuda(0)), NotFound, "libc.so.6 is not the CUDA runtime");
        assert_eq!(Location::list(), [Location::Host]);
    });
}

#[test]
fn runtime_without_a_gpu_finds_no_device() {
    alone(&[("DOUBLE_GPUS", "")], || {
        refused(Location::Hip(0).query(), NotFound, "the HIP runtime finds no device");
        refused(Location::Cuda(0).query(), NotFound, "the CUDA runtime finds no device");
    });
}

#[test]
fn hip_that_never_frees_a_pool_is_too_old() {
    alone(&[("DOUBLE_HIP", "60241134")], || {
        refused(Location::Hip(0).query(), Unsupported, "HIP is at 6.2, but 6.3 is needed");
    });
}

#[test]
fn import_suits_hip_on_both_sides_of_7_1() {
    if let Some(socket) = parent() {
        return Handle::recv(&socket).unwrap().import().unwrap().write_at(0, b"yes").unwrap();
    }
    for version in ["70051831", "70125424"] {
        let memory = Pool::new(Location::Hip(0), MIB, FD).unwrap().alloc(3).unwrap();
        let peer = spawn_peer(&[("DOUBLE_HIP", version)]);
        memory.export().unwrap().send(&peer.socket).unwrap();
        peer.join().unwrap();
        assert_eq!(memory.to_vec().unwrap(), b"yes");
    }
}

#[test]
fn pool_that_does_not_fit_names_the_call_that_failed() {
    for (location, words) in [
        (Location::Hip(0), "hipMemCreate failed with hipErrorOutOfMemory"),
        (Location::Cuda(0), "cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY"),
    ] {
        refused(Pool::new(location, location.query().unwrap().size, FD), OutOfResources, words);
    }
}

/// Has each call that `work` makes fail in turn, and checks that nothing is left behind.
fn fails_cleanly(work: impl Fn() -> Result<()>) {
    let held = || (live_objects(Vendor::Hip), live_objects(Vendor::Cuda), open_descriptors());
    // A GPU keeps its context and one stream.
    work().unwrap();
    let before = held();
    for nth in 1.. {
        fail_call(nth);
        let result = work();
        assert_eq!(held(), before, "after call {nth}: {result:?}");
        if fail_call(0) {
            return assert!(result.is_ok() && nth > 2);
        }
        assert!(result.unwrap_err().to_string().contains("failed with"));
    }
}

#[test]
fn failure_at_any_step_leaks_nothing() {
    each_step_fails_cleanly(&[]);
}

#[test]
fn descriptors_that_hip_7_14_closes_are_closed_once() {
    each_step_fails_cleanly(&[("DOUBLE_HIP", "71460850")]);
}

fn each_step_fails_cleanly(variables: &[(&str, &str)]) {
    alone(variables, || {
        for back_end in back_ends(FD).filter(|it| it.location != Location::Host) {
            let (location, is_virtual) =
                (back_end.location, back_end.allocator == Allocator::VirtualMemory);
            fails_cleanly(|| {
                let memory = back_end.try_pool(MIB, FD)?.alloc(100)?;
                memory.write_at(0, b"some")?;
                let mut stream = Stream::new(location, 100)?;
                stream.download(&memory, 0, 0..50)?;
                stream.upload(50..100, &memory, 0)?;
                if is_virtual && location.query()?.dma_buf {
                    memory.dma_buf()?;
                    memory.export()?;
                }
                Ok(())
            });
            let pool = back_end.pool(FD);
            fails_cleanly(|| pool.export()?.import()?.read_at(0, &mut [0; 8]));
        }
    });
}

#[test]
fn stream_ordered_pool_is_kept_only_once_exported() {
    alone(&[], || {
        let back_end = BackEnd { location: Location::Cuda(0), allocator: Allocator::StreamOrdered };
        drop(back_end.pool(HandleType::None));
        let before = live_objects(Vendor::Cuda);
        drop(back_end.pool(FD));
        assert_eq!(live_objects(Vendor::Cuda), before);
        back_end.pool(FD).export().unwrap();
        assert!(live_objects(Vendor::Cuda) > before);
    });
}

#[test]
fn stream_ordered_pool_of_no_handle_type_has_a_dma_buf_on_newer_hip() {
    alone(&[("DOUBLE_HIP", "70125424")], || {
        let back_end = BackEnd { location: Location::Hip(0), allocator: Allocator::StreamOrdered };
        let memory = back_end.pool(HandleType::None).alloc(1).unwrap();
        memory.dma_buf().unwrap();
        refused(memory.export(), Unsupported, "handle type is None");
    });
}

#[test]
fn stream_ordered_import_that_older_hip_would_map_for_another_gpu_is_refused() {
    if let Some(socket) = parent() {
        let imported = Handle::recv(&socket).unwrap().import();
        return match Location::Hip(0).query().unwrap().runtime_version {
            Some((7, 14)) => assert_eq!(imported.unwrap().to_vec().unwrap(), b"yes"),
            _ => refused(imported, Unsupported, "put it first in HIP_VISIBLE_DEVICES"),
        };
    }
    let back_end = BackEnd { location: Location::Hip(0), allocator: Allocator::StreamOrdered };
    let memory = back_end.pool(FD).alloc(3).unwrap();
    memory.write_at(0, b"yes").unwrap();
    for version in ["70125424", "71460850"] {
        let peer =
            spawn_peer(&[("DOUBLE_HIP", version), ("DOUBLE_GPUS", "1,0"), ("DOUBLE_PEERS", "0")]);
        memory.export().unwrap().send(&peer.socket).unwrap();
        peer.join().unwrap();
    }
}
