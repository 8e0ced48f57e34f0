//! The layouts of the messages. What RoCE never uses, such as the alternate path, is left zero.
#![allow(missing_docs, reason = "the fields have the specification's names")]

use std::net::Ipv6Addr;

use super::field::{Body, Field, messages};

messages! {
    /// REQ: asks for a connection.
    Request {
        local_id: u32 = 0, 0; 32,
        vendor_id: u32 = 5, 0; 24,
        service_id: u64 = 8, 0; 64,
        guid: u64 = 16, 0; 64,
        qp_num: u32 = 32, 0; 24,
        responder_resources: u8 = 35, 0; 8,
        initiator_depth: u8 = 39, 0; 8,
        remote_response_timeout: u8 = 43, 0; 5,
        /// 0 for RC, 1 for UC, and 3 for whatever `extended_transport` says.
        transport: u8 = 43, 5; 2,
        flow_control: bool = 43, 7; 1,
        /// The PSN that the sender expects first.
        psn: u32 = 44, 0; 24,
        local_response_timeout: u8 = 47, 0; 5,
        retry_count: u8 = 47, 5; 3,
        pkey: u16 = 48, 0; 16,
        mtu: u8 = 50, 0; 4,
        /// How often the other side is to retry when the sender has no receive.
        rnr_retry_count: u8 = 50, 5; 3,
        max_retries: u8 = 51, 0; 4,
        srq: bool = 51, 4; 1,
        /// 1 for XRC.
        extended_transport: u8 = 51, 5; 3,
        local_lid: u16 = 52, 0; 16,
        remote_lid: u16 = 54, 0; 16,
        local_gid: Ipv6Addr = 56, 0; 128,
        remote_gid: Ipv6Addr = 72, 0; 128,
        flow_label: u32 = 88, 0; 20,
        rate: u8 = 91, 2; 6,
        traffic_class: u8 = 92, 0; 8,
        hop_limit: u8 = 93, 0; 8,
        sl: u8 = 94, 0; 4,
        subnet_local: bool = 94, 4; 1,
        ack_timeout: u8 = 95, 0; 5,
        private_data: [u8; 92] = 140, 0; 736,
    }

    /// MRA: a message has come, and its answer will take longer.
    Mra {
        local_id: u32 = 0, 0; 32,
        remote_id: u32 = 4, 0; 32,
        /// 0 for a request, 1 for a reply.
        subject: u8 = 8, 0; 2,
        service_timeout: u8 = 9, 0; 5,
    }

    /// REJ: refuses a request or a reply, or withdraws one.
    Reject {
        local_id: u32 = 0, 0; 32,
        remote_id: u32 = 4, 0; 32,
        /// 0 for a request, 1 for a reply, 2 for neither.
        subject: u8 = 8, 0; 2,
        info_length: u8 = 9, 0; 7,
        reason: u16 = 10, 0; 16,
        info: [u8; 72] = 12, 0; 576,
        private_data: [u8; 148] = 84, 0; 1184,
    }

    /// REP: accepts a request.
    Reply {
        local_id: u32 = 0, 0; 32,
        remote_id: u32 = 4, 0; 32,
        qp_num: u32 = 12, 0; 24,
        vendor_high: u8 = 15, 0; 8,
        /// Where an XRC target's number goes instead.
        xrc_qp_num: u32 = 16, 0; 24,
        vendor_middle: u8 = 19, 0; 8,
        /// The PSN that the sender expects first.
        psn: u32 = 20, 0; 24,
        vendor_low: u8 = 23, 0; 8,
        responder_resources: u8 = 24, 0; 8,
        initiator_depth: u8 = 25, 0; 8,
        target_ack_delay: u8 = 26, 0; 5,
        failover: u8 = 26, 5; 2,
        flow_control: bool = 26, 7; 1,
        rnr_retry_count: u8 = 27, 0; 3,
        srq: bool = 27, 3; 1,
        guid: u64 = 28, 0; 64,
        private_data: [u8; 196] = 36, 0; 1568,
    }

    /// RTU: confirms a reply.
    Ready {
        local_id: u32 = 0, 0; 32,
        remote_id: u32 = 4, 0; 32,
    }

    /// DREQ: ends a connection.
    DisconnectRequest {
        local_id: u32 = 0, 0; 32,
        remote_id: u32 = 4, 0; 32,
        remote_qp_num: u32 = 8, 0; 24,
    }

    /// DREP: confirms the end.
    DisconnectReply {
        local_id: u32 = 0, 0; 32,
        remote_id: u32 = 4, 0; 32,
    }

    /// SIDR_REQ: asks which datagram queue pair offers a service.
    Lookup {
        local_id: u32 = 0, 0; 32,
        pkey: u16 = 4, 0; 16,
        service_id: u64 = 8, 0; 64,
        private_data: [u8; 216] = 16, 0; 1728,
    }

    /// SIDR_REP: answers a lookup.
    LookupReply {
        remote_id: u32 = 0, 0; 32,
        status: u8 = 4, 0; 8,
        vendor_high: u16 = 6, 0; 16,
        qp_num: u32 = 8, 0; 24,
        vendor_low: u8 = 11, 0; 8,
        service_id: u64 = 12, 0; 64,
        qkey: u32 = 20, 0; 32,
        private_data: [u8; 136] = 96, 0; 1088,
    }
}

/// The reasons that this side gives.
impl Reject {
    pub const NO_RESOURCES: u16 = 3;
    pub const TIMEOUT: u16 = 4;
    pub const INVALID_ID: u16 = 6;
    pub const NO_LISTENER: u16 = 8;
    pub const INVALID_TRANSPORT: u16 = 9;
    pub const STALE: u16 = 10;
    pub const INVALID_GID: u16 = 12;
    pub const INVALID_MTU: u16 = 26;
    pub const CONSUMER: u16 = 28;
    pub const VENDOR_OPTION: u16 = 35;
}

/// The statuses other than success.
impl LookupReply {
    pub const NO_LISTENER: u8 = 1;
    pub const REJECTED: u8 = 2;
}
