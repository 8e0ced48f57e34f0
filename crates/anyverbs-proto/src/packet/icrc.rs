//! The invariant CRC, which ends a packet and also covers its IP and UDP headers.
//!
//! A UDP socket neither sets nor shows the IPv4 identification, which the CRC covers. A sender has
//! to predict it, and a receiver to guess it or solve for it.

use std::net::{IpAddr, SocketAddr};

use super::header::ICRC_LEN;

/// The addresses that a packet travels between. Both are of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The sender's socket.
    pub source: SocketAddr,
    /// The receiver's socket.
    pub destination: SocketAddr,
}

impl Envelope {
    /// As [`Icrc::seal`], for one packet.
    pub fn seal(&self, packet: &mut [u8], id: u16) {
        Icrc::new(*self).seal(packet, id);
    }

    /// As [`Icrc::verify`], for one packet.
    pub fn verify(&self, packet: &[u8], guess: u16) -> Option<u16> {
        Icrc::new(*self).verify(packet, guess)
    }

    /// The CRC of the IP and UDP headers of a packet of `len` bytes, with the identification 0. What
    /// routers and switches may change counts as ones.
    fn crc(&self, len: usize) -> u32 {
        const UDP: u8 = 17;
        let udp_len = (len + 8) as u16;
        let (mut prefix, mut len) = ([0xff; 8 + 40 + 8], 8);
        let mut put = |bytes: &[u8]| {
            prefix[len..][..bytes.len()].copy_from_slice(bytes);
            len += bytes.len();
        };
        if self.source.is_ipv4() {
            let [len_high, len_low] = udp_len.wrapping_add(20).to_be_bytes();
            put(&[0x45, 0xff, len_high, len_low, 0, 0, 0x40, 0, 0xff, UDP, 0xff, 0xff]);
        } else {
            let [len_high, len_low] = udp_len.to_be_bytes();
            put(&[0x6f, 0xff, 0xff, 0xff, len_high, len_low, UDP, 0xff]);
        }
        for socket in [self.source, self.destination] {
            match socket.ip() {
                IpAddr::V4(address) => put(&address.octets()),
                IpAddr::V6(address) => put(&address.octets()),
            }
        }
        for number in [self.source.port(), self.destination.port(), udp_len, 0xffff] {
            put(&number.to_be_bytes());
        }
        crc32fast::hash(&prefix[..len])
    }
}

/// Makes and checks the ICRCs of the packets in one envelope.
///
/// A CRC is linear. So the headers' part is computed once for each length, and the identification
/// and the base header's masked byte only correct the value from which a packet's own bytes start.
pub struct Icrc {
    envelope: Envelope,
    /// The latest packet's length, and the CRC of its IP and UDP headers.
    headers: (usize, u32),
}

impl Icrc {
    /// For packets in `envelope`.
    pub fn new(envelope: Envelope) -> Self {
        Self { envelope, headers: (0, 0) }
    }

    /// Changes over to the packets in `envelope`.
    #[inline]
    pub fn set_envelope(&mut self, envelope: Envelope) {
        if self.envelope != envelope {
            *self = Self::new(envelope);
        }
    }

    /// Fills in the last four bytes of a packet that will leave with this IPv4 identification and
    /// "don't fragment" set.
    #[inline]
    pub fn seal(&mut self, packet: &mut [u8], id: u16) {
        if let Some((covered, icrc)) = packet.split_last_chunk_mut() {
            *icrc = self.crc(covered, id).to_le_bytes();
        }
    }

    /// The IPv4 identification for which a packet's CRC holds, or zero on IPv6. A right `guess`
    /// saves time. One corrupt packet in 65,536 has some identification, so trust few of them if
    /// you can.
    #[inline]
    pub fn verify(&mut self, packet: &[u8], guess: u16) -> Option<u16> {
        let (covered, icrc) =
            packet.split_last_chunk().filter(|(covered, _)| covered.len() >= 12)?;
        let is_ipv6 = self.envelope.source.is_ipv6();
        match self.crc(covered, guess) ^ u32::from_le_bytes(*icrc) {
            0 if is_ipv6 => Some(0),
            0 => Some(guess),
            _ if is_ipv6 => None,
            difference => {
                // Running the CRC backwards to the identification shows what differed.
                let word = rewind(difference, ID_TO_PACKET + covered.len());
                u16::try_from(word).ok().map(|differing| guess ^ differing.swap_bytes())
            }
        }
    }

    #[inline]
    fn crc(&mut self, covered: &[u8], id: u16) -> u32 {
        let len = covered.len() + ICRC_LEN;
        if self.headers.0 != len {
            self.headers = (len, self.envelope.crc(len));
        }
        let [id_high, id_low] =
            if self.envelope.source.is_ipv4() { id.to_be_bytes() } else { [0; 2] };
        let unmasked = !covered.get(MASKED).unwrap_or(&0xff);
        let start = self.headers.1
            ^ ID_HIGH[usize::from(id_high)]
            ^ ID_LOW[usize::from(id_low)]
            ^ MASK[usize::from(unmasked)];
        let mut crc = crc32fast::Hasher::new_with_initial(start);
        crc.update(covered);
        crc.finalize()
    }
}

/// The bytes from the IPv4 identification to the base header.
const ID_TO_PACKET: usize = 16 + 8;
/// The byte of the base header that counts as ones.
const MASKED: usize = 4;

static ID_HIGH: [u32; 256] = effects(power(X, 8 * ID_TO_PACKET));
static ID_LOW: [u32; 256] = effects(power(X, 8 * (ID_TO_PACKET - 1)));
static MASK: [u32; 256] = effects(power(INVERSE_OF_X, 8 * MASKED));

/// What each value of a byte does to the register, once `factor` has moved it to the base header.
const fn effects(factor: u32) -> [u32; 256] {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < 256 {
        table[byte] = multiply(byte as u32, factor);
        byte += 1;
    }
    table
}

/// CRC-32's polynomial without its highest term. The top bit stands for 1.
const POLYNOMIAL: u32 = 0xedb8_8320;
const X: u32 = 1 << 30;
const INVERSE_OF_X: u32 = POLYNOMIAL << 1 | 1;

/// The register that `bytes` zero bytes would turn into `register`.
fn rewind(register: u32, bytes: usize) -> u32 {
    multiply(register, power(INVERSE_OF_X, 8 * bytes))
}

const fn power(mut base: u32, mut exponent: usize) -> u32 {
    let mut product = 1 << 31;
    while exponent > 0 {
        if exponent & 1 != 0 {
            product = multiply(product, base);
        }
        (base, exponent) = (multiply(base, base), exponent >> 1);
    }
    product
}

const fn multiply(left: u32, mut right: u32) -> u32 {
    let (mut product, mut bit) = (0, 32);
    while bit > 0 {
        bit -= 1;
        product ^= (left >> bit & 1) * right;
        right = (right >> 1) ^ ((right & 1) * POLYNOMIAL);
    }
    product
}
