//! What differs from one GPU to the next, and what the program must not notice.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use anyverbs_doubles::{Vendor, cuda_memset, current_gpu, fail_waits, flushes, malloc};
use anyverbs_memory::ErrorKind::{InvalidInput, NotFound, Unsupported};
use anyverbs_memory::Location::{Cuda, Hip, Host};
use anyverbs_memory::internal::Stream;
use anyverbs_memory::{Allocation, Allocator, Handle, HandleType, Location, Pool, Result};
use anyverbs_support::{SocketExt, open_descriptors};
use rustix::param::page_size;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::rig::*;

fn foreign(location: Location, pointer: *mut u8, len: usize) -> Result<Allocation> {
    // SAFETY: the memory is `malloc`'s, which is never freed, or outlives the result, and a longer range is refused.
    unsafe { Allocation::from_raw(location, pointer, len, ()) }
}

#[test]
fn contract_runs_on_both_allocators_of_both_vendors() {
    assert_eq!(Location::list(), [Host, Hip(0), Hip(1), Cuda(0), Cuda(1)]);
    assert_eq!((back_ends(HandleType::None).count(), back_ends(FD).count()), (9, 7));
}

#[test]
fn device_says_which_handle_types_it_has_and_refuses_the_others() {
    for (location, version) in [(Hip(1), (6, 3)), (Cuda(1), (12, 8))] {
        let info = location.query().unwrap();
        assert_eq!((&*info.name, info.runtime_version), ("Test double", Some(version)));
        assert_eq!(info.handle_types(Allocator::VirtualMemory), [HandleType::None, FD]);
        assert_eq!(info.handle_types(Allocator::StreamOrdered), [HandleType::None]);
        let pool = Pool::builder(location, MIB, FD).allocator(Allocator::StreamOrdered).build();
        refused(pool, Unsupported, "it has only [None]");
        refused(Pool::builder(location, MIB, FD).huge_pages(true).build(), InvalidInput, "host");
    }
}

#[test]
fn pool_is_copied_to_another_gpu_only_if_that_can_map_it() {
    let memory = |location| Pool::new(location, MIB, HandleType::None).unwrap().alloc(5).unwrap();
    for (vendor, gpu) in [(Vendor::Hip, Hip as fn(_) -> _), (Vendor::Cuda, Cuda)] {
        for allocator in [Allocator::VirtualMemory, Allocator::StreamOrdered] {
            let source = BackEnd { location: gpu(0), allocator }.pool(FD).alloc(5).unwrap();
            let target = memory(gpu(1));
            source.write_at(0, b"hello").unwrap();
            target.copy_from(&source, &[(0, 2, 3), (3, 0, 2)]).unwrap();
            assert_eq!(target.to_vec().unwrap(), b"lohel");
        }
        let raw = foreign(gpu(0), malloc(vendor, 0, 5), 5).unwrap();
        refused(memory(gpu(1)).copy_from(&raw, &[]), Unsupported, "only a pool's memory");
        refused(memory(Host).copy_from(&raw, &[]), Unsupported, "only one is a GPU");
    }
    refused(memory(Hip(0)).copy_from(&memory(Cuda(0)), &[]), Unsupported, "cannot reach");
    assert_eq!(Cuda(1).query().unwrap().pci_address.unwrap(), "ffff:9a:00.0");
}

#[test]
fn device_pointer_faults_when_the_cpu_touches_it() {
    if let Some(socket) = parent() {
        let location = Location::list()[socket.recv().unwrap() as usize];
        let memory = Pool::new(location, MIB, FD).unwrap().alloc(1).unwrap();
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        // SAFETY: none; the fault ends this process.
        unsafe { memory.as_ptr().read_volatile() };
        return;
    }
    for (number, signal) in [(0, None), (1, Some(libc::SIGSEGV)), (3, Some(libc::SIGSEGV))] {
        let mut peer = spawn_peer(&[]);
        peer.socket.send(number as u64).unwrap();
        assert_eq!(peer.wait().unwrap().signal(), signal);
    }
}

#[test]
fn threads_current_gpu_is_left_as_it_was() {
    for location in [Hip(1), Cuda(1)] {
        let memory = Pool::new(location, MIB, FD).unwrap().alloc(1).unwrap();
        memory.export().unwrap().import().unwrap().write_at(0, &[1]).unwrap();
        Pool::new(location, location.query().unwrap().size, FD).unwrap_err();
    }
    assert_eq!((current_gpu(Vendor::Hip), current_gpu(Vendor::Cuda)), (0, -1));
}

#[test]
fn importer_finds_the_gpu_under_another_index_or_says_that_it_is_hidden() {
    if let Some(socket) = parent() {
        let imported = Handle::recv(&socket).unwrap().import();
        return match Location::list().len() {
            5 => assert!(matches!(imported.unwrap().location(), Hip(1) | Cuda(1))),
            _ => refused(imported, NotFound, "_VISIBLE_DEVICES"),
        };
    }
    for back_end in back_ends(FD).filter(|it| matches!(it.location, Hip(0) | Cuda(0))) {
        let pool = back_end.pool(FD);
        for visible in ["1,0", "1"] {
            let peer = spawn_peer(&[("DOUBLE_GPUS", visible)]);
            pool.export().unwrap().send(&peer.socket).unwrap();
            peer.join().unwrap();
        }
    }
}

#[test]
fn flush_reaches_only_a_gpu_that_needs_it() {
    alone(&[], || {
        for (location, needed) in [(Host, false), (Cuda(1), false), (Cuda(0), true)] {
            let memory = Pool::new(location, MIB, FD).unwrap().alloc(1).unwrap();
            memory.flush().unwrap();
            assert_eq!((memory.needs_flush(), flushes()), (needed, needed.into()));
        }
    });
}

#[test]
fn flush_on_hip_is_needed_and_refused() {
    let memory = Pool::new(Hip(0), MIB, FD).unwrap().alloc(1).unwrap();
    assert!(memory.needs_flush());
    refused(memory.flush(), Unsupported, "HIP has no flush");
}

#[test]
fn programs_memset_on_foreign_cuda_memory_has_landed_when_it_returns() {
    let pointer = cuda_memset(malloc(Vendor::Cuda, 0, 8), 1, 8);
    let memory = foreign(Cuda(0), pointer, 8).unwrap();
    assert_eq!(memory.to_vec().unwrap(), [1; 8]);
    cuda_memset(pointer, 2, 8);
    assert_eq!(memory.to_vec().unwrap(), [2; 8]);
}

fn dma_buf_of(memory: &Allocation) -> File {
    memory.dma_buf().unwrap().0.try_clone_to_owned().unwrap().into()
}

#[test]
fn cuda_dma_buf_holds_only_the_pages_of_its_range() {
    let (pool, page) = (Pool::new(Cuda(0), 64 * MIB, FD).unwrap(), page_size());
    let (_before, memory) = (pool.alloc(MIB), pool.alloc(MIB).unwrap());
    let len = |memory: &Allocation| dma_buf_of(memory).metadata().unwrap().len() as usize;
    assert_eq!(len(&memory), MIB);
    assert_eq!(len(&memory.slice(page - 1..page + 1).unwrap()), 2 * page);
}

#[test]
fn dma_buf_is_closed_with_the_clone_that_opened_it() {
    alone(&[], || {
        for location in [Hip(0), Cuda(0)] {
            let memory = Pool::new(location, MIB, FD).unwrap().alloc(1).unwrap();
            memory.export().unwrap();
            let (before, clone) = (open_descriptors(), memory.clone());
            clone.dma_buf().unwrap();
            drop(clone);
            assert_eq!(open_descriptors(), before);
        }
    });
}

#[test]
fn variable_has_cuda_map_a_dma_buf_through_pcie() {
    const VARIABLE: &str = "ANYVERBS_DMA_BUF_PCIE";
    if parent().is_none() {
        let run = |value| spawn_peer(&[(VARIABLE, value)]).join().unwrap();
        return ["", "0", "1", "perhaps"].into_iter().for_each(run);
    }
    let (memory, mut flags) = (Pool::new(Cuda(0), MIB, FD).unwrap().alloc(1).unwrap(), [0; 8]);
    match &*std::env::var(VARIABLE).unwrap() {
        "perhaps" => refused(memory.dma_buf(), InvalidInput, "must be 1 or 0"),
        value => {
            dma_buf_of(&memory).read_exact_at(&mut flags, 8).unwrap();
            assert_eq!(u64::from_ne_bytes(flags), u64::from(value == "1"));
        }
    }
}

#[test]
fn dma_buf_holds_the_memory_at_its_offset() {
    for (vendor, location) in [(Vendor::Hip, Hip(0)), (Vendor::Cuda, Cuda(0))] {
        let pool = Pool::new(location, MIB, FD).unwrap();
        let (_before, pooled) = (pool.alloc(1), pool.alloc(9000).unwrap());
        let imported = pooled.export().unwrap().import().unwrap();
        let unaligned = foreign(location, malloc(vendor, 0, 20_000).wrapping_add(5000), 9000);
        for (seed, memory) in (0..).zip([pooled, imported, unaligned.unwrap()]) {
            let memory = memory.slice(10..).unwrap();
            memory.write_at(0, &pattern(seed, 8)).unwrap();
            let (fd, offset) = memory.dma_buf().unwrap();
            let (file, mut bytes) = (File::from(fd.try_clone_to_owned().unwrap()), [0; 8]);
            assert!(file.metadata().unwrap().len() >= offset + memory.len() as u64);
            if vendor == Vendor::Hip {
                file.read_exact_at(&mut bytes, offset).unwrap();
                assert_eq!(bytes[..], pattern(seed, 8));
            } else {
                file.read_exact_at(&mut bytes, 0).unwrap();
                assert_eq!(u64::from_ne_bytes(bytes) + offset, memory.as_ptr().addr() as u64);
            }
        }
    }
}

#[test]
fn memory_without_a_dma_buf_says_what_would_give_one() {
    let memory = |location, allocator| BackEnd { location, allocator }.pool(FD).alloc(1).unwrap();
    refused(
        memory(Cuda(1), Allocator::VirtualMemory).dma_buf(),
        Unsupported,
        "open kernel modules",
    );
    refused(
        memory(Cuda(0), Allocator::StreamOrdered).dma_buf(),
        Unsupported,
        "allocator VirtualMemory",
    );
    memory(Hip(0), Allocator::StreamOrdered).dma_buf().unwrap();
    let mapped = memory(Hip(0), Allocator::VirtualMemory);
    refused(foreign(Hip(0), mapped.as_ptr(), 1).unwrap().dma_buf(), Unsupported, "from hipMalloc");
}

#[test]
fn foreign_range_on_another_gpu_or_past_its_memory_is_refused() {
    for (vendor, location) in [(Vendor::Hip, Hip(0)), (Vendor::Cuda, Cuda(0))] {
        refused(foreign(location, malloc(vendor, 1, 64), 64), InvalidInput, "is on GPU 1");
        refused(foreign(location, malloc(vendor, 0, 64), 65), InvalidInput, "last byte is not");
    }
}

#[test]
fn copy_whose_wait_fails_leaves_the_slice_alone_and_holds_the_memory_until_it_is_done() {
    alone(&[], || {
        for (vendor, location) in [(Vendor::Hip, Hip(0)), (Vendor::Cuda, Cuda(0))] {
            let (pool, mut bytes) = (Pool::new(location, MIB, FD).unwrap(), [0; 8]);
            let [read, written, streamed] = [(); 3].map(|()| pool.alloc(8).unwrap());
            read.write_at(0, &[7; 8]).unwrap();
            let mut stream = Stream::new(location, 8).unwrap();
            stream.upload(0..8, &streamed, 0).unwrap();

            fail_waits(vendor, true);
            read.read_at(0, &mut bytes).unwrap_err();
            written.write_at(0, &[1; 8]).unwrap_err();
            drop((stream, read, written, streamed));
            assert_eq!(pool.capacity() - pool.available(), 3 * 4096);

            fail_waits(vendor, false);
            let start = Instant::now();
            while pool.available() < pool.capacity() {
                assert!(start.elapsed() < Duration::from_secs(30), "the memory is never released");
                std::thread::sleep(Duration::from_millis(1));
            }
            assert_eq!(std::hint::black_box(bytes), [0; 8]);
        }
    });
}

#[test]
fn copy_of_several_parts_arrives_whole() {
    let memory = Pool::new(Cuda(0), 10 * MIB, FD).unwrap().alloc(10 * MIB).unwrap();
    let bytes = pattern(1, 4093).repeat(9 * MIB / 4093);
    memory.write_at(5, &bytes).unwrap();
    assert!(memory.slice(5..5 + bytes.len()).unwrap().to_vec().unwrap() == bytes);
}
