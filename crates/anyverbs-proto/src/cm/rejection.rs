//! The reasons for a rejection, in words.

use std::fmt;

/// The reason in a REJ. It is shown as what the peer did, as in "the peer {rejection}".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejection(pub u16);

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The numbers are the InfiniBand specification's.
        f.write_str(match self.0 {
            1 => "has no queue pair to spare",
            2 => "has no end-to-end context to spare",
            3 => "is out of resources; if it uses soft0, raise its `ulimit -n`",
            4 | 6 => "has given up waiting",
            5 => "does not support this kind of request",
            7 => "knows no such connection",
            8 => "has no listener on that port",
            9 => "refused the transport; both ends need queue pairs of matching types",
            10 => "had an older connection to this queue pair; try again",
            11 => "has no such reliable datagram channel",
            12 => "refused the GID; check that no address is translated on the way",
            13 => "refused the LID",
            14 => "refused the service level",
            15 => "refused the traffic class",
            16 => "refused the hop limit",
            17 => "refused the packet rate",
            18 => "refused the alternate path's GID",
            19 => "refused the alternate path's LID",
            20 => "refused the alternate path's service level",
            21 => "refused the alternate path's traffic class",
            22 => "refused the alternate path's hop limit",
            23 => "refused the alternate path's packet rate",
            24 => "redirected the request to another connection manager, which is not supported",
            25 => "redirected the request to another port, which is not supported",
            26 => "refused the MTU, which is too large for its link; give both links the same",
            27 => "cannot serve as many READs and atomics at once as were asked for",
            28 => "rejected the connection",
            29 => "refused the RNR retry count",
            30 => "has another connection with the same communication ID; try again",
            31 => "does not support this version of the connection manager",
            32 => "refused the flow label",
            33 => "refused the alternate path's flow label",
            35 => "does not support the vendor's options (ECE)",
            code => return write!(f, "rejected the connection for the unknown reason {code}"),
        })
    }
}
