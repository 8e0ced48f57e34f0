//! The stable form in which addresses and memory descriptors travel and are stored.
//!
//! It is the bytes `av`, a letter for the kind, the version, the length of the body, and the body
//! in network byte order. As text it is those bytes in hexadecimal. `docs/formats.md` has the
//! bodies.

use std::io::Read;

use anyverbs_proto::Psn;

use crate::{Error, Result};

const MAGIC: [u8; 2] = *b"av";
const VERSION: u8 = 1;
const HEADER: usize = 5;

pub(crate) trait Encoded: Sized {
    /// What the value is called in messages.
    const NAME: &str;
    const KIND: u8;

    fn encode(&self) -> Vec<u8>;
    fn decode(body: &mut Reader) -> Result<Self, String>;
}

/// The bytes that are still to be decoded.
pub(crate) struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    pub(crate) fn take<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let (taken, rest) = self.0.split_first_chunk().ok_or("it is cut short")?;
        self.0 = rest;
        Ok(*taken)
    }

    /// Takes four bytes that hold a queue pair number or a PSN.
    pub(crate) fn take_24_bits(&mut self, field: &str) -> Result<u32, String> {
        match u32::from_be_bytes(self.take()?) {
            value @ ..=Psn::MAX => Ok(value),
            value => Err(format!("its {field} is {value}, but can be at most {}", Psn::MAX)),
        }
    }
}

fn invalid<T: Encoded>(reason: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("decode {}", T::NAME), reason)
}

/// Checks a header, and returns the length of the body.
fn check_header<T: Encoded>([a, v, kind, version, len]: [u8; HEADER]) -> Result<usize, String> {
    if [a, v, kind] != [MAGIC[0], MAGIC[1], T::KIND] {
        let (found, kind) = ([a, v, kind], T::KIND as char);
        Err(format!("it begins with \"{}\", not \"av{kind}\"", found.escape_ascii()))
    } else if version != VERSION {
        Err(format!("it is of version {version}, but this release reads only version {VERSION}"))
    } else {
        Ok(len.into())
    }
}

pub(crate) fn to_bytes<T: Encoded>(value: &T) -> Vec<u8> {
    let body = value.encode();
    [&MAGIC[..], &[T::KIND, VERSION, body.len() as u8], &body].concat()
}

/// The connection manager pads private data with zeros.
pub(crate) fn from_padded<T: Encoded>(bytes: &[u8]) -> Result<T> {
    let len = bytes.get(HEADER - 1).map_or(0, |&body| HEADER + usize::from(body));
    match bytes.split_at_checked(len) {
        Some((value, padding)) if len > 0 && padding.iter().all(|&it| it == 0) => from_bytes(value),
        _ => from_bytes(bytes),
    }
}

fn from_bytes<T: Encoded>(bytes: &[u8]) -> Result<T> {
    let decode = |mut reader: Reader| {
        let len = check_header::<T>(reader.take()?)?;
        if len != reader.0.len() {
            return Err(format!(
                "it has {} bytes, but its header says {}",
                bytes.len(),
                HEADER + len
            ));
        }
        let value = T::decode(&mut reader)?;
        if reader.0.is_empty() {
            Ok(value)
        } else {
            Err(format!("it has {} bytes too many", reader.0.len()))
        }
    };
    decode(Reader(bytes)).map_err(invalid::<T>)
}

/// Editors and shells add white space and byte order marks, so those are ignored.
pub(crate) fn from_text<T: Encoded>(text: &str) -> Result<T> {
    let digits = text.trim_start_matches('\u{feff}').trim();
    from_bytes(
        &hex::decode(digits)
            .map_err(|error| invalid::<T>(format_args!("it is not hexadecimal ({error})")))?,
    )
}

pub(crate) fn read_from<T: Encoded>(mut reader: impl Read) -> Result<T> {
    let failed = |error| Error::io(format_args!("read {}", T::NAME), error);
    let mut header = [0; HEADER];
    reader.read_exact(&mut header).map_err(failed)?;
    let mut bytes = header.to_vec();
    bytes.resize(HEADER + check_header::<T>(header).map_err(invalid::<T>)?, 0);
    reader.read_exact(&mut bytes[HEADER..]).map_err(failed)?;
    from_bytes(&bytes)
}

/// Gives an [`Encoded`] type its public conversions.
macro_rules! encodable {
    ($type:ty) => {
        impl $type {
            /// The stable encoding, which says its own length.
            pub fn to_bytes(&self) -> Vec<u8> {
                $crate::encoding::to_bytes(self)
            }

            /// Decodes what [`to_bytes`](Self::to_bytes) made, in this release or an earlier one.
            /// Zeros may follow it, as they do in private data.
            pub fn from_bytes(bytes: &[u8]) -> $crate::Result<Self> {
                $crate::encoding::from_padded(bytes)
            }

            /// Reads one encoded value from a stream, and no byte more.
            pub fn read_from(reader: impl std::io::Read) -> $crate::Result<Self> {
                $crate::encoding::read_from(reader)
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&hex::encode(self.to_bytes()))
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                $crate::encoding::from_text(text)
            }
        }

        /// The text in a format that people read, and the bytes in any other.
        #[cfg(feature = "serde")]
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(self)
                } else {
                    self.to_bytes().serialize(serializer)
                }
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let decoded = if deserializer.is_human_readable() {
                    String::deserialize(deserializer)?.parse()
                } else {
                    Self::from_bytes(&Vec::deserialize(deserializer)?)
                };
                decoded.map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use encodable;
