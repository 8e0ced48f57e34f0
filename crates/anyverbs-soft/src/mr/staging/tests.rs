//! Staging, on a copier whose copies happen only when they are waited for.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Mutex;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::extensions::Stage;

const KEY: u32 = 7;

#[derive(Default)]
struct State {
    bytes: Vec<u8>,
    copies: usize,
    in_flight: usize,
    most_in_flight: usize,
    fails: bool,
}

struct Lazy(Mutex<State>);

struct LazyStage {
    device: Arc<Lazy>,
    bytes: Vec<u8>,
    /// And whether it writes.
    copy: Option<(Range<usize>, bool)>,
}

impl Copier for Lazy {
    fn stage(self: Arc<Self>, len: usize) -> io::Result<Box<dyn Stage>> {
        Ok(Box::new(LazyStage { device: self, bytes: vec![0xee; len], copy: None }))
    }
}

impl LazyStage {
    fn start(&mut self, range: Range<usize>, writes: bool) -> io::Result<()> {
        assert!(self.copy.replace((range, writes)).is_none(), "a copy is in progress");
        let state = &mut *self.device.0.lock().unwrap();
        (state.copies, state.in_flight) = (state.copies + 1, state.in_flight + 1);
        state.most_in_flight = state.most_in_flight.max(state.in_flight);
        Ok(())
    }
}

// SAFETY: the vector is the stage's own, and is never resized.
unsafe impl Stage for LazyStage {
    fn bytes(&mut self) -> NonNull<[u8]> {
        self.bytes.as_mut_slice().into()
    }

    fn start_read(&mut self, offset: usize, len: usize) -> io::Result<()> {
        self.start(offset..offset + len, false)
    }

    fn start_write(&mut self, offset: usize, len: usize) -> io::Result<()> {
        self.start(offset..offset + len, true)
    }

    fn wait(&mut self) -> io::Result<()> {
        let ((range, writes), mut state) =
            (self.copy.take().unwrap(), self.device.0.lock().unwrap());
        state.in_flight -= 1;
        let staged = &mut self.bytes[..range.len()];
        match writes {
            _ if state.fails => return Err(io::Error::other("the device is lost")),
            true => state.bytes[range].copy_from_slice(staged),
            false => staged.copy_from_slice(&state.bytes[range]),
        }
        Ok(())
    }
}

fn device(len: usize) -> Arc<Lazy> {
    Arc::new(Lazy(Mutex::new(State { bytes: vec![0; len], ..State::default() })))
}

fn staged(device: &Arc<Lazy>, rest: Range<usize>) -> StagedRange {
    StagedRange { key: KEY, copier: device.clone(), rest }
}

fn write(
    staging: &mut Staging,
    to: StagedRange,
    bytes: &mut [u8],
    is_last: bool,
) -> io::Result<()> {
    let (len, source) = (bytes.len(), Span::of_bytes(bytes));
    let fill =
        |span: Span, at| source.get(at as usize, span.len()).map(|it| span.copy_from(it)).ok_or(());
    staging.write(Role::Responder, to, (len, is_last), fill).map(Result::unwrap)
}

fn read(staging: &mut Staging, from: StagedRange, bytes: &mut [u8], is_first: bool) -> usize {
    let (len, target) = (bytes.len(), Span::of_bytes(bytes));
    let take = |span: Span| {
        target.copy_from(span);
        span.len()
    };
    staging.read(Role::Requester, from, (len, is_first), take).unwrap()
}

fn pattern(len: usize) -> Vec<u8> {
    (1..=251).collect::<Vec<u8>>().repeat(len.div_ceil(251))[..len].to_vec()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 48, ..Default::default() })]

    #[test]
    fn message_takes_one_copy_a_batch_whatever_its_fragments(
        len in 1..4 * BATCH,
        fragment in prop_oneof![1000..5000_usize, 1000..2 * BATCH],
        spare in 0..2_usize,
    ) {
        let (device, mut staging, mut sent) = (device(len + 4), Staging::default(), pattern(len));
        for (index, part) in sent.chunks_mut(fragment).enumerate() {
            let (at, end) = (index * fragment, index * fragment + part.len());
            write(&mut staging, staged(&device, 3 + at..3 + len + spare), part, end == len).unwrap();
        }
        prop_assert!(device.0.lock().unwrap().bytes == [&[0; 3], &sent[..], &[0]].concat());

        let (mut back, mut done) = (vec![0; len], 0);
        while done < len {
            let part = &mut back[done..len.min(done + fragment)];
            done += read(&mut staging, staged(&device, 3 + done..3 + len), part, done == 0);
        }
        prop_assert!(back == sent);
        let (state, batches) = (device.0.lock().unwrap(), len.div_ceil(BATCH));
        prop_assert_eq!((state.copies, state.in_flight), (2 * batches, 0));
        prop_assert_eq!(state.most_in_flight, batches.min(2));
    }
}

#[test]
fn new_message_reads_nothing_that_was_read_ahead() {
    let (device, mut staging, mut byte) = (device(8), Staging::default(), [9]);
    read(&mut staging, staged(&device, 0..8), &mut byte, true);
    device.0.lock().unwrap().bytes[1] = 5;
    read(&mut staging, staged(&device, 1..8), &mut byte, true);
    assert_eq!(byte, [5]);
}

#[test]
fn leaving_a_region_flushes_what_was_gathered_and_ends_every_copy() {
    let (device, mut staging, mut sent) =
        (device(3 * BATCH), Staging::default(), pattern(BATCH + 5));
    write(&mut staging, staged(&device, 0..3 * BATCH), &mut sent, false).unwrap();
    read(&mut staging, staged(&device, 0..3 * BATCH), &mut [0], true);
    assert_eq!(device.0.lock().unwrap().in_flight, 2);
    staging.leave(KEY);
    let state = device.0.lock().unwrap();
    assert!(state.in_flight == 0 && state.bytes.starts_with(&sent));
}

#[test]
fn message_that_ends_with_no_bytes_flushes_the_earlier_ones() {
    let (device, mut staging) = (device(4), Staging::default());
    write(&mut staging, staged(&device, 0..4), &mut [1; 2], false).unwrap();
    staging.flush(Role::Responder).unwrap();
    assert_eq!(device.0.lock().unwrap().bytes, [1, 1, 0, 0]);
}

#[test]
fn copy_that_fails_after_its_fragment_was_taken_fails_the_message() {
    let (device, mut staging) = (device(8), Staging::default());
    write(&mut staging, staged(&device, 0..8), &mut [1; 4], false).unwrap();
    device.0.lock().unwrap().fails = true;
    staging.leave(KEY);
    device.0.lock().unwrap().fails = false;
    write(&mut staging, staged(&device, 4..8), &mut [1; 4], true).unwrap_err();
}
