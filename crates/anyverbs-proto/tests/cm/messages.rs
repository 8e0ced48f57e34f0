//! The messages' bytes.

use std::net::IpAddr;

use anyverbs_proto::cm::*;
use proptest::prelude::*;

/// What follows the UDP header in each packet of a capture between two Soft-RoCE hosts.
fn captured() -> Vec<&'static [u8]> {
    let mut rest = &include_bytes!("../data/rxe-traffic.pcap")[24..];
    let mut packets = Vec::new();
    while let Some((header, tail)) = rest.split_first_chunk::<16>() {
        let length = u32::from_le_bytes(header[8..12].try_into().unwrap());
        let frame;
        (frame, rest) = tail.split_at(length as usize);
        packets.push(&frame[if frame[12..14] == [8, 0] { 42 } else { 62 }..]);
    }
    packets
}

fn mad_in(packet: &[u8]) -> Option<&[u8]> {
    (packet[5..8] == [0, 0, 1]).then(|| &packet[20..packet.len() - 4])
}

fn captured_mads() -> Vec<Mad> {
    captured().into_iter().filter_map(mad_in).map(|bytes| Mad::decode(bytes).unwrap()).collect()
}

#[test]
fn captured_messages_encode_back_to_their_bytes() {
    let originals: Vec<_> = captured().into_iter().filter_map(mad_in).collect();
    assert_eq!(originals.len(), 5);
    for (mad, original) in captured_mads().iter().zip(originals) {
        assert_eq!(mad.encode(), original, "{mad:?}");
    }
}

#[test]
fn captured_request_names_its_listener_and_path() {
    let mad = captured_mads()[0];
    let Message::Request(request) = mad.message else { panic!("{mad:?}") };
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    let header = IpHeader {
        source: ip("198.51.100.3"),
        source_port: 54548,
        destination: ip("198.51.100.2"),
    };
    assert_eq!(
        mad.destination(),
        Destination::Listener(Service { space: 0x106, port: 7174 }, header)
    );
    assert_eq!(header.encode(), request.private_data[..IpHeader::LEN]);
    assert_eq!(request.remote_gid.to_canonical(), header.destination);
    assert_eq!((request.qp_num, request.mtu, request.retry_count), (0x13, 3, 7));
    assert_eq!((request.max_retries, request.hop_limit, request.ack_timeout), (15, 64, 19));
}

#[test]
fn requester_starts_at_the_psn_of_the_reply() {
    let Message::Reply(reply) = captured_mads()[1].message else { panic!() };
    let mut data = captured().into_iter().skip_while(|packet| mad_in(packet).is_none());
    let first = data.find(|packet| mad_in(packet).is_none()).unwrap();
    assert_eq!(first[9..12], reply.psn.to_be_bytes()[1..]);
}

#[test]
fn other_lengths_classes_and_attributes_are_not_messages() {
    let bytes = captured_mads()[0].encode();
    assert_eq!(Mad::decode(&bytes[..255]), None);
    assert_eq!(Mad::decode(&[&bytes[..], &[0]].concat()), None);
    for at in [0, 1, 2, 3, 16, 17] {
        let mut changed = bytes;
        changed[at] ^= 0x40;
        assert_eq!(Mad::decode(&changed), None, "byte {at}");
    }
}

proptest! {
    #[test]
    fn any_message_survives_encoding(attribute in 0x10..=0x18_u8, mut bytes: [u8; 256]) {
        bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
        bytes[16..18].copy_from_slice(&[0, attribute]);
        let mad = Mad::decode(&bytes).unwrap();
        let again = Mad::decode(&mad.encode()).unwrap();
        prop_assert_eq!((again, again.destination()), (mad, mad.destination()));
    }
}
