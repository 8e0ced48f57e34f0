//! Two real processes: this test executable, and a second run of it.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;

use anyverbs::*;
use anyverbs_support::{Child, connect_to_parent};

use crate::harness::*;

const SIZES: [usize; 3] = [8, 3000, 200_000];
const ROOM: usize = 200_000;

fn connect_over(setup: &Setup, stream: &UnixStream) -> Side {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let cq = setup.cq();
    Side { qp: setup.pd.create_qp(&cq).unwrap().connect_via_with(stream, &options()).unwrap(), cq }
}

#[test]
fn every_operation_works_between_two_processes() {
    in_two_processes(initiate, respond);
}

#[test]
fn datagram_from_another_process_is_answered() {
    let plain = Setup::new(Api::Auto, Way::Direct, false);
    if plain.lacks_type(QpType::Ud) {
        return;
    }
    // Datagrams can be lost as a process leaves the shared port, so both stay on it throughout.
    let _stay = plain.device.is_soft().then(|| Setup::new(Api::Auto, Way::Udp, false).socket());
    let ask = |setup: &Setup, mut stream: &UnixStream| {
        let (mut side, server) = (setup.socket(), Address::read_from(stream).unwrap());
        side.qp.post_recv(setup.buffer(8)).unwrap();
        side.qp
            .post_send(SendRequest::send_to(b"echo", &setup.pd.create_ah(&server).unwrap()))
            .unwrap();
        let mut both = [side.next(), side.next()].into_iter();
        let answer = both.find(|it| it.operation() == Operation::Receive).unwrap();
        assert_eq!(answer.result().unwrap().sender.unwrap().qp_num, server.qp_num);
        assert_bytes(&answer.into_buffer().unwrap(), b"echo");
        stream.write_all(&[0]).unwrap();
    };
    in_two_processes(ask, |setup, mut stream| {
        let mut side = setup.socket();
        side.qp.post_recv(setup.buffer(8)).unwrap();
        stream.write_all(&side.qp.address().to_bytes()).unwrap();
        let question = side.next();
        let back = setup.pd.create_ah(&question.result().unwrap().sender.unwrap()).unwrap();
        side.run(SendRequest::send_to(question.into_buffer().unwrap(), &back)).result().unwrap();
        stream.read_exact(&mut [0]).unwrap();
    });
}

/// Runs `here` in this process and `there` in another, in every configuration.
fn in_two_processes(here: fn(&Setup, &UnixStream), there: fn(&Setup, &UnixStream)) {
    if role().is_some() {
        let stream = connect_to_parent().unwrap();
        return each(|setup| there(setup, &stream));
    }
    let child = Child::rerun("responder", &[]).unwrap();
    each(|setup| here(setup, &child.socket));
    child.join().unwrap();
}

fn initiate(setup: &Setup, mut stream: &UnixStream) {
    let mut side = connect_over(setup, stream);
    let [data, counter] = [(); 2].map(|()| RemoteMemory::read_from(stream).unwrap());
    for len in SIZES {
        let source = |seed| setup.filled(&pattern(len, seed));
        side.run(SendRequest::send(source(1))).result().unwrap();
        side.run(SendRequest::send_with_imm(source(2), 2)).result().unwrap();
        side.run(SendRequest::write(source(3), data)).result().unwrap();
        let read = side.run(SendRequest::read(setup.buffer(len), data));
        assert_bytes(&read.into_buffer().unwrap(), &pattern(len, 3));
        side.qp.post_recv(setup.buffer(len)).unwrap();
        side.run(SendRequest::write_with_imm(source(4), data, 4)).result().unwrap();
        stream.write_all(&[0]).unwrap();
        assert_bytes(&side.next().into_buffer().unwrap(), &pattern(len, 4));
    }
    if !setup.lacks_atomics() {
        assert_eq!(word(side.run(SendRequest::fetch_add(setup.buffer(8), counter, 5))), 0);
        assert_eq!(word(side.run(SendRequest::compare_swap(setup.buffer(8), counter, 5, 9))), 5);
    }
    stream.write_all(&[0]).unwrap();
    stream.read_exact(&mut [0]).unwrap();
}

/// Blocks on the stream, so the device must take every request without this thread's help.
fn respond(setup: &Setup, mut stream: &UnixStream) {
    let mut side = connect_over(setup, stream);
    let (data, counter) = (setup.exposed(ROOM), setup.exposed(8));
    stream.write_all(&[data.remote().to_bytes(), counter.remote().to_bytes()].concat()).unwrap();
    for len in SIZES {
        side.qp.post_recvs([ROOM, ROOM, 0].map(|len| setup.buffer(len))).unwrap();
        stream.read_exact(&mut [0]).unwrap();
        for (seed, imm) in [(1, None), (2, Some(2))] {
            let received = side.next();
            assert_eq!(received.result().unwrap().imm, imm);
            assert_bytes(&received.into_buffer().unwrap(), &pattern(len, seed));
        }
        let written = side.next().result().unwrap();
        assert_eq!((written.len, written.imm), (len, Some(4)));
        side.run(SendRequest::send(data.range(..len))).result().unwrap();
    }
    stream.read_exact(&mut [0]).unwrap();
    let expected = if setup.device.limits().atomics { 9 } else { 0 };
    assert_eq!(counter.atomic_u64(0).load(Ordering::SeqCst), expected);
    stream.write_all(&[0]).unwrap();
}

#[test]
fn connecting_over_a_closed_stream_fails() {
    let setup = Setup::new(Api::Auto, Way::Direct, false);
    let (stream, theirs) = UnixStream::pair().unwrap();
    theirs.shutdown(std::net::Shutdown::Write).unwrap();
    let connected = setup.pd.create_qp(&setup.cq()).unwrap().connect_via_with(stream, &options());
    assert_refused(connected, ErrorKind::Other, &["read an endpoint"]);
}
