//! Endpoints and memory descriptors keep their stable forms, and reject anything else.

use std::net::Ipv4Addr;

use anyverbs::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use crate::addresses::assert_padded;
use crate::harness::assert_refused;

// Version 1 is in users' files and on their wires: these strings never change.
const ENDPOINT: &str = "617645011d02041001020012345600abcdef00000000000000000000ffffc0000201";
const ADDRESS: &str = "617641011a0102001234560123456700000000000000000000ffffc0000201";
const MEMORY: &str = "61764d011401020304050607080000000000001000deadbeef";

fn endpoint() -> Endpoint {
    let gid = Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped().octets().into();
    let mut endpoint = Endpoint::new(gid, 0x12_3456, 0xab_cdef);
    (endpoint.lid, endpoint.mtu, endpoint.max_dest_rd_atomic) = (0x0102, Mtu::Bytes2048, 16);
    endpoint
}

fn memory() -> RemoteMemory {
    RemoteMemory::new(0x0102_0304_0506_0708, 4096, 0xdead_beef)
}

fn for_all<S: Strategy>(values: S, check: impl Fn(S::Value)) {
    let config = Config { cases: 200, failure_persistence: None, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let outcome = runner.run(&values, |value| {
        check(value);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn version_1_is_written_and_read_as_it_always_was() {
    assert_eq!((endpoint().to_string(), memory().to_string()), (ENDPOINT.into(), MEMORY.into()));
    assert_eq!((ENDPOINT.parse().unwrap(), MEMORY.parse().unwrap()), (endpoint(), memory()));
    assert_eq!(hex::encode(endpoint().to_bytes()), ENDPOINT);
    assert_eq!(hex::encode(memory().to_bytes()), MEMORY);
}

#[test]
fn datagram_address_is_written_and_read_as_it_always_was() {
    let mut address = Address::new(endpoint().gid, 0x12_3456, 0x0123_4567);
    address.lid = 0x0102;
    assert_eq!((address.to_string(), ADDRESS.parse().unwrap()), (ADDRESS.into(), address));
    let beyond = ADDRESS.replacen("00123456", "01000000", 1).parse::<Address>();
    assert_refused(beyond, ErrorKind::InvalidInput, &["a datagram address", "qp_num is 16777216"]);
}

#[test]
fn transport_is_the_first_byte_of_an_endpoints_body() {
    let with = |byte| ENDPOINT.replacen("1d02", &format!("1d{byte:02x}"), 1);
    for (qp_type, byte) in [(QpType::Uc, 3), (QpType::XrcSend, 9), (QpType::XrcRecv, 10)] {
        let mut endpoint = endpoint();
        endpoint.qp_type = qp_type;
        assert_eq!((endpoint.to_string(), with(byte).parse().unwrap()), (with(byte), endpoint));
    }
    assert_refused(with(7).parse::<Endpoint>(), ErrorKind::InvalidInput, &["transport is 7"]);
}

#[test]
fn json_holds_the_text() {
    let json = serde_json::to_string(&(endpoint(), memory())).unwrap();
    assert_eq!(json, format!("[\"{ENDPOINT}\",\"{MEMORY}\"]"));
    assert_eq!((endpoint(), memory()), serde_json::from_str(&json).unwrap());
    let error = serde_json::from_str::<Endpoint>("\"6176\"").unwrap_err();
    assert!(error.to_string().contains("cut short"), "{error}");
}

#[test]
fn text_survives_editors_and_shells() {
    let upper = ENDPOINT.to_uppercase();
    for text in [format!(" \t{ENDPOINT}\n"), format!("\u{feff}{ENDPOINT}\r\n"), upper] {
        assert_eq!(text.parse::<Endpoint>().unwrap(), endpoint(), "{text:?}");
    }
}

#[test]
fn reading_from_a_stream_takes_one_value_and_no_more() {
    let bytes = [endpoint().to_bytes(), memory().to_bytes(), b"rest".to_vec()].concat();
    let mut stream = &bytes[..];
    assert_eq!(Endpoint::read_from(&mut stream).unwrap(), endpoint());
    assert_eq!(RemoteMemory::read_from(&mut stream).unwrap(), memory());
    assert_eq!(stream, b"rest");
}

#[test]
fn wrong_kind_version_or_length_is_named() {
    for (text, words) in [
        (MEMORY.to_owned(), "begins with \"avM\""),
        (ENDPOINT.replacen("4501", "4502", 1), "version 2"),
        (format!("{ENDPOINT}00"), "35 bytes"),
        ("héllo".to_owned(), "not hexadecimal"),
        (String::new(), "cut short"),
    ] {
        assert_refused(text.parse::<Endpoint>(), ErrorKind::InvalidInput, &["an endpoint", words]);
    }
}

#[test]
fn zeros_may_follow_a_value_but_nothing_else() {
    let mut padded = memory().to_bytes();
    padded.resize(196, 0);
    assert_eq!(RemoteMemory::from_bytes(&padded).unwrap(), memory());
    padded[195] = 1;
    assert_refused(
        RemoteMemory::from_bytes(&padded),
        ErrorKind::InvalidInput,
        &["196 bytes", "25"],
    );
}

#[test]
fn every_truncation_is_refused() {
    let (endpoint, memory) = (endpoint().to_bytes(), memory().to_bytes());
    for cut in (0..endpoint.len()).map(|len| &endpoint[..len]) {
        assert!(Endpoint::from_bytes(cut).is_err() && Endpoint::read_from(cut).is_err());
    }
    for cut in (0..memory.len()).map(|len| &memory[..len]) {
        assert!(RemoteMemory::from_bytes(cut).is_err() && RemoteMemory::read_from(cut).is_err());
    }
}

#[test]
fn any_value_round_trips() {
    let values = (any::<([u8; 16], u64, u64, u32)>(), 0..1_u32 << 24, 0..1_u32 << 24);
    for_all(values, |((gid, addr, len, rkey), qp_num, psn)| {
        let endpoint = Endpoint::new(gid.into(), qp_num, psn);
        assert_eq!(Endpoint::from_bytes(&endpoint.to_bytes()).unwrap(), endpoint);
        let memory = RemoteMemory::new(addr, len, rkey);
        assert_eq!(memory.to_string().parse::<RemoteMemory>().unwrap(), memory);
    });
}

#[test]
fn damaged_bytes_are_refused_or_mean_exactly_what_they_say() {
    for_all((vec(any::<u8>(), 0..6), 0..34_usize, 0..6_usize), |(garbage, at, cut)| {
        let damage = |mut bytes: Vec<u8>| {
            bytes.splice(at.min(bytes.len())..(at + cut).min(bytes.len()), garbage.clone());
            bytes
        };
        let bytes = damage(endpoint().to_bytes());
        Endpoint::from_bytes(&bytes).iter().for_each(|it| assert_padded(&bytes, &it.to_bytes()));
        let bytes = damage(memory().to_bytes());
        RemoteMemory::from_bytes(&bytes)
            .iter()
            .for_each(|it| assert_padded(&bytes, &it.to_bytes()));
    });
}
