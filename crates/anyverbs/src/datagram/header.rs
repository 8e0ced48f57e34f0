//! The global routing header, which a device writes before each datagram that it receives.
#![allow(unsafe_code)]

use std::net::Ipv4Addr;

use crate::cq::DatagramHeader;
use crate::raw::{Origin, Wc};
use crate::{Device, Gid, LinkLayer};

pub(crate) const LEN: usize = 40;

/// If a datagram's receive succeeded, leaves the header out of its length and says how it came.
pub(crate) fn strip(header: &[u8], wc: &mut Wc, device: &Device) -> Option<DatagramHeader> {
    // SAFETY: only a datagram's receive has a header.
    let Origin { qp_num, lid, service_level, path_bits, has_header } =
        unsafe { wc.strip(LEN as u32) }?;
    let header = header.first_chunk()?;
    Some(match device.port().link_layer {
        LinkLayer::Ethernet => {
            DatagramHeader { qp_num, ..ipv4(header).unwrap_or_else(|| ipv6(header)) }
        }
        LinkLayer::InfiniBand => {
            let global = if has_header { ipv6(header) } else { DatagramHeader::BLANK };
            DatagramHeader { qp_num, lid, service_level, path_bits, ..global }
        }
    })
}

/// InfiniBand's header has this form too.
fn ipv6(header: &[u8; LEN]) -> DatagramHeader {
    let first = u32::from_be_bytes(std::array::from_fn(|at| header[at]));
    DatagramHeader {
        gid: std::array::from_fn(|at| header[8 + at]).into(),
        is_global: true,
        traffic_class: (first >> 20) as u8,
        hop_limit: header[7],
        flow_label: first & 0xf_ffff,
        ..DatagramHeader::BLANK
    }
}

fn ipv4(header: &[u8; LEN]) -> Option<DatagramHeader> {
    let (gid, ip) = (ipv4_source(header)?, &header[LEN / 2..]);
    Some(DatagramHeader {
        gid,
        is_global: true,
        traffic_class: ip[1],
        hop_limit: ip[8],
        ..DatagramHeader::BLANK
    })
}

/// Over IPv4 the second half is an IP header and the first is undefined, so it may look like IPv6.
/// The checksum then decides.
fn ipv4_source(header: &[u8; LEN]) -> Option<Gid> {
    let ip = &header[LEN / 2..];
    let words = ip.as_chunks().0.iter().map(|word| u32::from(u16::from_be_bytes(*word)));
    let is_ipv4 = ip[0] == 0x45 && (header[0] >> 4 != 6 || words.sum::<u32>() % 0xffff == 0);
    is_ipv4.then(|| Ipv4Addr::new(ip[12], ip[13], ip[14], ip[15]).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksum_tells_ipv4_behind_stale_bytes_from_ipv6() {
        let mut header = [0x60; LEN];
        let ip = hex::decode("45000073000040004011b861c0a80001c0a800c7").unwrap();
        header[LEN / 2..].copy_from_slice(&ip);
        assert_eq!(ipv4_source(&header), Some(Ipv4Addr::new(192, 168, 0, 1).into()));
        header[LEN - 1] ^= 1;
        assert_eq!(ipv4_source(&header), None);
    }
}
