//! An id's options, and events of the program's own.

use std::ffi::{c_int, c_void};

use anyverbs_proto::timer::MAX_CODE;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::id::{Handle, call};
use crate::abi::boundary::{array, input, output};
use crate::cm::{Detail, Event, Id};
use crate::error::{Error, Result, known_bits};
use crate::limits::CHECK;

fn sized<const N: usize>(value: &[u8]) -> Result<[u8; N]> {
    value
        .try_into()
        .map_err(|_| Error::invalid(format_args!("optlen is {}, but must be {N}", value.len())))
}

fn apply(id: &mut Id, option: (u32, u32), value: &[u8]) -> Result<()> {
    let (byte, switch) =
        (|| sized(value).map(|[byte]| byte), || sized(value).map(|int| int != [0; 4]));
    match option {
        (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => id.options.tos = Some(byte()?),
        (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => id.set_reuses_address(switch()?)?,
        (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => id.set_family_only(switch()?)?,
        (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) if id.is_datagram() => {
            return Err(Error::invalid("datagrams are not acknowledged, and so have no timeout"));
        }
        (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
            CHECK.at_most("the timeout", byte()?, MAX_CODE)?;
            id.options.ack_timeout = Some(byte()?);
        }
        (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => {
            return Err(Error::unsupported("InfiniBand paths"));
        }
        (level, name) => {
            return Err(Error::new(
                Errno::NOSYS,
                format_args!("level {level} has no option {name}"),
            ));
        }
    }
    Ok(())
}

pub(super) unsafe extern "C" fn set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    optname: c_int,
    optval: *mut c_void,
    optlen: usize,
) -> c_int {
    // SAFETY: the program passes a live `id` and `optlen` bytes of `optval`, or null.
    unsafe {
        call("set the id's option", id, |id| {
            CHECK.at_most("optlen", optlen as u64, 4096_u32)?;
            let value = array("optval", optval.cast(), optlen)?;
            id.with(|id| apply(id, (level.cast_unsigned(), optname.cast_unsigned()), value))
        })
    }
}

fn check_no_qp(id: Handle) -> Result<()> {
    id.qp().map_or(Ok(()), |_| Err(Error::invalid("they are for an id without a queue pair")))
}

pub(super) unsafe extern "C" fn set_local_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the program passes a live `id` and a readable `ece`, or null.
    unsafe {
        call("set the ECE options", id, |id| {
            let ece = *input("ece", ece)?;
            check_no_qp(id)?;
            known_bits("comp_mask", ece.comp_mask, 0)?;
            CHECK.within("vendor_id", ece.vendor_id, 1..=0xff_ffff)?;
            id.cm(|cm| cm.id(id.key).map(|id| id.negotiated.local_ece = ece))
        })
    }
}

pub(super) unsafe extern "C" fn get_remote_ece(id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    // SAFETY: the program passes a live `id` and a writable `ece`, or null.
    unsafe {
        call("get the peer's ECE options", id, |id| {
            check_no_qp(id)?;
            output("ece", ece, id.with(|id| Ok(id.negotiated.remote_ece))?)
        })
    }
}

pub(super) unsafe extern "C" fn write_cm_event(
    id: *mut rdma_cm_id,
    kind: rdma_cm_event_type,
    status: c_int,
    arg: u64,
) -> c_int {
    // SAFETY: the program passes a live `id`, or null.
    unsafe {
        call("write an event", id, |id| {
            if ![RDMA_CM_EVENT_USER, RDMA_CM_EVENT_INTERNAL].contains(&kind) {
                return Err(Error::invalid(format_args!(
                    "event is {}, not RDMA_CM_EVENT_USER",
                    kind.0
                )));
            }
            let event = Event { status, ..Event::new(kind, Detail::Argument(arg)) };
            id.cm(|cm| cm.id(id.key).map(|id| id.events.push(event)))
        })
    }
}
