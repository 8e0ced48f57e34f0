//! Tickets' encoding, and tickets that the owner did not issue.

use crate::harness::*;

/// Version 1, for 3 of the 24 bytes of a lease at 127.0.0.1:7600. Every later release must read it.
const STORED: &str = "61765401 01007f000001b03b 2a 05 000102030405060708090a0b0c0d0e0f 02 \
                      64 010004 02 0108020901 0003e807 \
                      01 00 010203 00";

#[test]
fn version_1_is_read_and_written_unchanged() {
    let ticket: Ticket = STORED.parse().unwrap();
    assert_eq!(
        (ticket.address().to_string(), ticket.access(), ticket.len()),
        ("127.0.0.1:7600".into(), Access::WRITE, 3)
    );
    assert_eq!(ticket.to_string(), STORED.replace(' ', ""));
    assert!(ticket.part(0..24).is_ok() && ticket.part(0..25).is_err());
    assert!(!format!("{ticket:?}").contains("secret"));
}

#[test]
fn ticket_travels_as_bytes_as_typed_text_and_through_serde() {
    let engine = Way::Direct.engine();
    let (source, target) = (holding(&engine, b"abcd"), zeroed(&engine, 8));
    let lease = target.lease(Layout::pages(2, [3, 0]), Access::WRITE).unwrap();
    let (ticket, json) = (lease.ticket(), serde_json::to_string(&lease.ticket()).unwrap());
    assert_eq!(json, format!("\"{ticket}\""));
    let copies = [
        Ticket::from_bytes(&ticket.to_bytes()).unwrap(),
        format!("\u{feff} {}\r\n", ticket.to_string().to_uppercase()).parse().unwrap(),
        serde_json::from_str(&json).unwrap(),
        postcard::from_bytes(&postcard::to_stdvec(&ticket).unwrap()).unwrap(),
    ];
    copies.iter().try_for_each(|copy| engine.write(&source, copy).wait()).unwrap();
    assert_holds(&target, b"cd\0\0\0\0ab");
}

#[test]
fn damaged_encoding_is_explained() {
    let bytes = STORED.parse::<Ticket>().unwrap().to_bytes();
    let refuse =
        |bytes: &[u8], words| refused(Ticket::from_bytes(bytes), ErrorKind::InvalidInput, words);
    (4..bytes.len()).for_each(|len| _ = refuse(&bytes[..len], "cut short"));
    refuse(&[&bytes[..], b"xy"].concat(), "2 bytes too many");
    refuse(b"avE\x01", "does not begin with \"avT\"");
    refuse(b"avT\x02", "version 2, but this release reads only version 1");
    refuse(&[b"avT\x01\0", &bytes[12..]].concat(), "0 addresses");
    refused("0x12".parse::<Ticket>(), ErrorKind::InvalidInput, "not hexadecimal");
}

#[test]
fn ticket_with_any_byte_changed_moves_nothing() {
    let (owner, holder) = (Way::Direct.engine(), Way::Direct.engine());
    let (source, target) = (holding(&holder, &[1; 4096]), zeroed(&owner, 4096));
    let leases =
        [0, 1].map(|it| target.lease(Layout::pages(16, [it + 4, 9]), Access::WRITE).unwrap());
    let (bytes, mut kinds) = (leases[0].ticket().to_bytes(), Vec::new());
    for is_connected in [false, true] {
        for (index, bit) in (0..bytes.len()).flat_map(|index| [(index, 1), (index, 2)]) {
            let mut forged = bytes.clone();
            forged[index] ^= bit;
            // Another address would be someone else's.
            let forged = Ticket::from_bytes(&forged)
                .ok()
                .filter(|it| Some(it.address()) == owner.local_addr());
            let write =
                |it: Ticket| holder.write(source.view(0..it.len()), &it).wait().unwrap_err().kind();
            kinds.extend(forged.map(write));
        }
        assert_eq!(owner.explain().holders.len(), usize::from(is_connected));
        holder.connect(&leases[0].ticket()).wait().unwrap();
    }
    assert!([ErrorKind::Forged, ErrorKind::Stale].iter().all(|kind| kinds.contains(kind)));
    assert_holds(&target, &[0; 4096]);
}
