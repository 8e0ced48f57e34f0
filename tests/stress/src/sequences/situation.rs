//! The situations that sequences get into, and those in which Soft-RoCE leaves the model.

macro_rules! situations {
    ($($name:ident,)*) => {
        /// A full run must meet every one, so that no rule of the model goes untried.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(super) enum Situation {
            $($name,)*
        }

        impl Situation {
            pub(super) const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

situations! {
    Delivered,
    Written,
    Read,
    Swapped,
    NotSwapped,
    Added,
    Empty,
    BadTransition,
    SendBeforeReady,
    ReceiveInReset,
    BadOpcode,
    TooManyEntries,
    InlineTooLong,
    SendQueueFull,
    ReceiveQueueFull,
    SendAfterError,
    ReceiveAfterError,
    Flushed,
    Draining,
    Resumed,
    Recovered,
    BadSource,
    BadLanding,
    BadTarget,
    ForbiddenByQp,
    MisalignedPost,
    Misaligned,
    ImmediateRefused,
    DatagramTooLong,
    WrongQkey,
    ShortReceive,
    BadReceive,
    WaitsForReceive,
    WaitsForPeer,
    PeerCameLate,
    RnrRetriesExceeded,
    RetriesExceeded,
    Dropped,
    FollowsCutMessage,
    FencedBehindFetch,
}

impl Situation {
    /// What Soft-RoCE, in Linux 6.1 with rdma-core 44, does instead of what the model says.
    pub(super) fn on_soft_roce(self) -> Option<&'static str> {
        Some(match self {
            Self::SendBeforeReady => "queues a send that it should refuse",
            Self::ReceiveAfterError => "does not flush a receive that is posted after the error",
            Self::Draining => "stops begun requests in SQD, or refuses Reset until they end",
            Self::Resumed => "does not resume held sends at RTS",
            Self::BadSource => "reports a bad local key as an operation error",
            Self::ShortReceive => "reports a short receive as an operation error",
            Self::BadReceive => "reports a receive's bad key as an operation error",
            Self::ReceiveInReset => "refuses a receive in Reset without setting bad_wr",
            Self::BadOpcode => "accepts an opcode that the queue pair's type lacks",
            Self::SendAfterError => "does not flush a send that is posted after the error",
            Self::MisalignedPost => "refuses a misaligned atomic when it is posted",
            Self::ImmediateRefused => "fails a receive for a refused WRITE with immediate",
            Self::DatagramTooLong => "completes a datagram above the MTU with success",
            Self::FollowsCutMessage => "loses UC messages after one whose last packet it dropped",
            Self::FencedBehindFetch => "never starts a request that is fenced behind a fetch",
            _ => return None,
        })
    }
}
