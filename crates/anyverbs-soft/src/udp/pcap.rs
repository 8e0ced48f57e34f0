//! The process's packets, as a file that Wireshark reads.

use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use anyverbs_proto::Grh;
use anyverbs_proto::packet::{Envelope, PORT};
use rustix::fs::Access;
use zerocopy::IntoBytes;

use crate::error::{Error, Result, say};
use crate::os::fork::PerProcess;
use crate::os::udp::IpFields;
use crate::os::unpoisoned;
use crate::udp::gid;

/// Nanosecond times, version 2.4, no zone, whole packets, and each begins with its IP header.
const FILE_HEADER: [u32; 6] = [0xa1b2_3c4d, u32::from_ne_bytes(VERSION), 0, 0, 1 << 16, 101];
const VERSION: [u8; 4] = zerocopy::transmute!([2_u16, 4]);
/// What a host sets if the program does not.
const USUAL_HOP_LIMIT: u8 = 64;

static TRACE: PerProcess<OnceLock<Trace>> = PerProcess::new();

pub(crate) struct Trace {
    path: PathBuf,
    /// Made at the first packet, and given up at the first failure.
    file: OnceLock<Mutex<Option<File>>>,
}

impl Trace {
    /// Traces all of the process's packets from now on. The first path that is given counts.
    pub(crate) fn start(path: &Path) -> Result<()> {
        let path = std::path::absolute(path)?;
        let folder = path.parent().filter(|_| !path.is_dir()).ok_or(rustix::io::Errno::ISDIR);
        let access = folder.and_then(|folder| rustix::fs::access(folder, Access::WRITE_OK));
        access.map_err(|errno| {
            Error::new(errno, format_args!("pcap is {path:?}, which cannot be written: {errno}"))
        })?;
        TRACE.get().get_or_init(|| Self { path, file: OnceLock::new() });
        Ok(())
    }

    #[inline]
    pub(crate) fn current() -> Option<&'static Self> {
        TRACE.get().get()
    }

    /// Takes the name that was given, or if a file has it, that name with the process's id.
    fn create(&self) -> io::Result<File> {
        let mut file = File::create_new(&self.path).or_else(|error| {
            let extension = self.path.extension().unwrap_or("pcap".as_ref()).display();
            let path = self.path.with_extension(format!("{}.{extension}", std::process::id()));
            let is_taken = error.kind() == io::ErrorKind::AlreadyExists;
            let file = if is_taken { File::create_new(&path) } else { Err(error) };
            file.inspect(|_| say(format_args!("{:?} exists, so packets go to {path:?}", self.path)))
        })?;
        file.write_all(FILE_HEADER.as_bytes()).map(|()| file)
    }

    /// Adds a packet whose IPv4 identification is `id`. It is written at once, so a crash keeps it.
    pub(crate) fn record(&self, envelope: Envelope, ip_fields: IpFields, id: u16, packet: &[u8]) {
        let complain =
            |error: &io::Error| say(format_args!("cannot write {:?}: {error}", self.path));
        let file = self.file.get_or_init(|| self.create().inspect_err(complain).ok().into());
        let address = |address: SocketAddr| gid(address.ip());
        let route = Grh {
            source: address(envelope.source),
            destination: address(envelope.destination),
            traffic_class: ip_fields.traffic_class,
            flow_label: 0,
            hop_limit: if ip_fields.hop_limit == 0 { USUAL_HOP_LIMIT } else { ip_fields.hop_limit },
        };
        let len = (packet.len() as u16).saturating_add(8);
        let ip = &route.encode_ip(len, id)[if route.ipv4().is_some() { 20 } else { 0 }..];
        // Wireshark knows RoCE by its port, whichever one is in use.
        let udp = [envelope.source.port(), PORT, len, 0].map(u16::to_be);
        let total = (ip.len() + 8 + packet.len()) as u32;
        let mut file = unpoisoned(file.lock());
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let header = [now.as_secs() as u32, now.subsec_nanos(), total, total];
        let record = [header.as_bytes(), ip, udp.as_bytes(), packet].concat();
        file.take_if(|file| file.write_all(&record).inspect_err(complain).is_err());
    }
}
