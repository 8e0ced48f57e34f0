//! Splitting, sharing, exposing and taking back registered memory.

use std::panic::{self, AssertUnwindSafe};

use anyverbs::*;

use crate::harness::*;

fn pd() -> ProtectionDomain {
    Device::open_best().unwrap().alloc_pd().unwrap()
}

#[test]
fn library_memory_is_zeroed_and_aligned_even_when_reused() {
    let pd = pd();
    for _ in 0..2 {
        let mut buffer = pd.alloc(5000).unwrap();
        assert_bytes(&buffer, &[0; 5000]);
        assert_eq!(buffer.as_ptr().addr() % 4096, 0);
        buffer.fill(0xff);
    }
}

#[test]
fn only_neighbouring_pieces_join() {
    each(|setup| {
        let [mut first, second, third] =
            setup.filled(b"abcdefgh").into_chunks(3).try_into().unwrap();
        assert_eq!([&first[..], &second, &third], [&b"abc"[..], b"def", b"gh"]);
        let (_, third) = first.unsplit(third).unwrap_err().into_parts();
        assert_refused(first.unsplit(setup.buffer(3)), ErrorKind::InvalidInput, &["follow"]);
        first.unsplit(second).unwrap();
        first.unsplit(third).unwrap();
        assert_eq!(&first[..], b"abcdefgh");
    });
}

#[test]
fn registered_vec_comes_back_once_it_is_one_piece() {
    let vec = vec![1_u8, 2, 3, 4];
    let address = vec.as_ptr();
    let mut buffer = pd().register(vec).unwrap();
    let mut rest = buffer.split_off(2);
    rest[0] = 9;
    let (error, buffer) = buffer.into_memory::<Vec<u8>>().unwrap_err().into_parts();
    assert_eq!(error.kind(), ErrorKind::Busy);
    drop(rest);
    let (error, buffer) = buffer.into_memory::<Box<[u8]>>().unwrap_err().into_parts();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    let vec: Vec<u8> = buffer.into_memory().unwrap();
    assert_eq!((vec.as_ptr(), &vec[..]), (address, &[1, 2, 9, 4][..]));
}

#[test]
fn shared_buffer_feeds_many_requests_and_unshares_after_them() {
    each(|setup| {
        let (mut a, mut b) = setup.pair_with(options(), |qp| qp.max_send_sge(2));
        let shared = setup.filled(b"abcdef").share();
        let swapped = SendRequest::send(vec![shared.slice(3..), shared.slice(..3)]);
        a.qp.post_sends([SendRequest::send(shared.slice(1..).slice(1..3)), swapped]).unwrap();
        let (error, shared) = shared.unshare().unwrap_err().into_parts();
        assert_eq!(error.kind(), ErrorKind::Busy);
        for expected in [&b"cd"[..], b"defabc"] {
            b.qp.post_recv(setup.buffer(8)).unwrap();
            assert_eq!(&b.next().into_buffer().unwrap()[..], expected);
        }
        assert_eq!([a.next().status(), a.next().status()], [Status::Success; 2]);
        assert_eq!(&shared.unshare().unwrap()[..], b"abcdef");
    });
}

#[test]
fn exposed_buffer_is_not_revoked_under_a_receive() {
    each(|setup| {
        let ((mut a, mut b), exposed) = (setup.pair(), setup.exposed(6));
        exposed.write_at(0, b"[    ]");
        b.qp.post_recv(exposed.range(1..5)).unwrap();
        let (error, exposed) = exposed.revoke().unwrap_err().into_parts();
        assert_eq!(error.kind(), ErrorKind::Busy);
        a.run(SendRequest::send(b"abc")).result().unwrap();
        assert_eq!(b.next().result().unwrap().len, 3);
        assert_eq!(&exposed.revoke().unwrap()[..], b"[abc ]");
    });
}

#[test]
fn index_outside_a_buffer_panics() {
    let pd = pd();
    let buffer = || pd.alloc(16).unwrap();
    let exposed = buffer().expose(Access::WRITE).unwrap();
    let misuses: [&dyn Fn(); _] = [
        &|| buffer().set_len(17),
        &|| drop(buffer().split_off(17)),
        &|| drop(buffer().into_chunks(0)),
        &|| drop(buffer().share().slice(8..).slice(..9)),
        &|| exposed.read_at(9, &mut [0; 8]),
        &|| exposed.write_at(usize::MAX, &[0; 2]),
        &|| _ = exposed.atomic_u64(16),
        &|| _ = exposed.atomic_u64(4),
        &|| drop(exposed.range(..=usize::MAX)),
    ];
    for (index, misuse) in misuses.into_iter().enumerate() {
        assert!(panic::catch_unwind(AssertUnwindSafe(misuse)).is_err(), "misuse {index} passed");
    }
}

#[test]
fn remote_memory_slices_only_within_itself() {
    let remote = RemoteMemory::new(100, 10, 7);
    assert_eq!(remote.slice(4..6).unwrap(), RemoteMemory::new(104, 2, 7));
    assert!(remote.slice(10..).unwrap().is_empty());
    assert_refused(remote.slice(4..11), ErrorKind::InvalidInput, &["4..11", "10 bytes"]);
}

#[test]
fn plain_data_is_registered_as_its_bytes_and_comes_back() {
    each(|Setup { pd, .. }| {
        let (mut floats, words) =
            (pd.register(vec![0.0_f32; 3]).unwrap(), Plain(vec![0x0102_u16; 3]));
        floats[4..8].copy_from_slice(&1.5_f32.to_ne_bytes());
        assert_eq!(floats.into_memory::<Vec<f32>>().unwrap(), [0.0, 1.5, 0.0]);
        assert_eq!(pd.register(words).unwrap()[..], 0x0102_u16.to_ne_bytes().repeat(3));
        assert_eq!(pd.register(vec![[0_u32; 2]; 3]).unwrap().len(), 24);
        assert_eq!(pd.register(bytes::BytesMut::from("text")).unwrap()[..], *b"text");
        // Integers of no stated type are bytes.
        assert_eq!(pd.register(vec![1; 3]).unwrap()[..], [1; 3]);
        assert_refused(pd.register(Plain(vec![(); 3])), ErrorKind::InvalidInput, &["length is 0"]);
    });
}

#[test]
fn writing_appends_up_to_the_capacity() {
    use std::io::Write;
    let mut buffer = Device::open_best().unwrap().alloc_pd().unwrap().alloc(8).unwrap();
    assert!(buffer.write_all(b"x").unwrap_err().to_string().contains("`clear`"));
    buffer.clear();
    write!(buffer, "{}-", 12).unwrap();
    assert_eq!(buffer.write_all(b"too long").unwrap_err().kind(), std::io::ErrorKind::WriteZero);
    assert_eq!([buffer.write(b"abcdefg").unwrap(), buffer.write(b"h").unwrap()], [5, 0]);
    assert_eq!(buffer[..], *b"12-abcde");
}

#[test]
fn unknown_access_bits_never_reach_the_device() {
    each(|setup| {
        let bits = sys::IBV_ACCESS_ZERO_BASED | sys::IBV_ACCESS_MW_BIND | 1 << 31;
        let exposed =
            setup.buffer(8).expose(Access::WRITE | Access::from_bits_retain(bits)).unwrap();
        let (mut a, _b) = setup.pair();
        a.run(SendRequest::write([1; 8], exposed.remote())).result().unwrap();
        assert_eq!(contents(&exposed), [1; 8]);
    });
}
