//! A packet's first byte: a service, an operation, and a place in a message.

/// The transport service of a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Service {
    /// Reliable connection.
    #[default]
    Rc = 0,
    /// Unreliable connection.
    Uc = 1,
    /// Unreliable datagram.
    Ud = 3,
    /// Extended reliable connection.
    Xrc = 5,
}

/// What a packet asks for, or answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Operation {
    /// Part of a message for a receive.
    #[default]
    Send,
    /// Part of a WRITE.
    Write,
    /// A request for bytes.
    Read,
    /// A compare-and-swap.
    CompareSwap,
    /// A fetch-and-add.
    FetchAdd,
    /// A WRITE of one word, all at once.
    AtomicWrite,
    /// Part of the answer to a READ, or the whole empty answer to an atomic WRITE.
    ReadResponse,
    /// An acknowledgement, positive or negative.
    Ack,
    /// The answer to a compare-and-swap or a fetch-and-add.
    AtomicAck,
    /// A congestion notification packet (CNP): packets of ours have arrived with an ECN mark. It is
    /// the same for every service.
    Cnp,
}

impl Operation {
    /// Whether it goes from a responder to a requester.
    pub fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse | Self::Ack | Self::AtomicAck | Self::Cnp)
    }

    /// Whether it is a request that only its own response completes.
    pub fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::CompareSwap | Self::FetchAdd | Self::AtomicWrite)
    }
}

/// The word that may end a message's headers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Plain,
    Immediate,
    Invalidate,
}

/// An operation, whether the packet is the first and the last of its message, and its ending.
pub(super) type Shape = (Operation, bool, bool, Ending);

const SHAPES: [(u8, Shape); 24] = {
    use Ending::*;
    use Operation::*;
    [
        (0, (Send, true, false, Plain)),
        (1, (Send, false, false, Plain)),
        (2, (Send, false, true, Plain)),
        (3, (Send, false, true, Immediate)),
        (4, (Send, true, true, Plain)),
        (5, (Send, true, true, Immediate)),
        (6, (Write, true, false, Plain)),
        (7, (Write, false, false, Plain)),
        (8, (Write, false, true, Plain)),
        (9, (Write, false, true, Immediate)),
        (10, (Write, true, true, Plain)),
        (11, (Write, true, true, Immediate)),
        (12, (Read, true, true, Plain)),
        (13, (ReadResponse, true, false, Plain)),
        (14, (ReadResponse, false, false, Plain)),
        (15, (ReadResponse, false, true, Plain)),
        (16, (ReadResponse, true, true, Plain)),
        (17, (Ack, true, true, Plain)),
        (18, (AtomicAck, true, true, Plain)),
        (19, (CompareSwap, true, true, Plain)),
        (20, (FetchAdd, true, true, Plain)),
        (22, (Send, false, true, Invalidate)),
        (23, (Send, true, true, Invalidate)),
        (29, (AtomicWrite, true, true, Plain)),
    ]
};

/// A code that no operation has, so that a header of no possible shape is dropped by its receiver.
const RESERVED: u8 = 31;
const CNP: u8 = 0x81;

/// [`SHAPES`] as a table by code, and as one by [`index`].
const TABLES: ([Option<Shape>; 32], [u8; 256]) = {
    let (mut shapes, mut codes, mut next) = ([None; 32], [RESERVED; 256], 0);
    while next < SHAPES.len() {
        let (code, shape) = SHAPES[next];
        (shapes[code as usize], codes[index(shape)]) = (Some(shape), code);
        next += 1;
    }
    (shapes, codes)
};
static BY_CODE: [Option<Shape>; 32] = TABLES.0;
static BY_SHAPE: [u8; 256] = TABLES.1;

const fn index((operation, is_first, is_last, ending): Shape) -> usize {
    (operation as usize) << 4 | (is_first as usize) << 3 | (is_last as usize) << 2 | ending as usize
}

#[inline]
pub(super) fn encode(service: Service, shape: Shape) -> u8 {
    if shape.0 == Operation::Cnp { CNP } else { (service as u8) << 5 | BY_SHAPE[index(shape)] }
}

#[inline]
pub(super) fn decode(opcode: u8) -> Option<(Service, Shape)> {
    if opcode == CNP {
        return Some((Service::default(), (Operation::Cnp, true, true, Ending::Plain)));
    }
    let (code, shape) = (opcode & 31, BY_CODE[usize::from(opcode & 31)]?);
    let service = match opcode >> 5 {
        0 => Service::Rc,
        // The standard has no UC SEND with invalidate, but the verbs do.
        1 if matches!(shape.0, Operation::Send | Operation::Write) => Service::Uc,
        3 if matches!(code, 4 | 5) => Service::Ud,
        5 => Service::Xrc,
        _ => return None,
    };
    Some((service, shape))
}
