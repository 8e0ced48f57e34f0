//! A host whose addresses and links change, in a network namespace of the test's own.

use std::net::Ipv4Addr;
use std::process::Command;

use anyverbs::*;

use crate::harness::*;

const OWN: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const NEXT: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);

fn ip(arguments: &str) -> bool {
    let mut command = Command::new("ip");
    command.args(arguments.split(' ')).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command.status().is_ok_and(|status| status.success())
}

/// Runs `test` with a device on `wire`, a link at whose other end nobody answers.
fn on_own_link(test: impl FnOnce(&Device)) {
    in_empty_network(|| {
        if !ip("link add wire type veth peer far") {
            return skip("`ip` cannot make a veth interface");
        }
        let address = &format!("address add {OWN}/24 dev wire");
        assert_eq!([address, "link set far up", "link set wire up"].map(ip), [true; 3]);
        let options = DeviceOptions::new().name("soft0").link(LinkLayer::Ethernet);
        test(&options.netdev("wire").open().unwrap());
    });
}

fn await_event(device: &Device, kind: EventKind) {
    while device.next_event(PATIENCE).unwrap().expect("an event").kind != kind {}
}

#[test]
fn new_endpoints_have_the_present_address_and_mtu() {
    on_own_link(|device| {
        let qp = device.alloc_pd().unwrap().create_qp(&device.create_cq(1).unwrap()).unwrap();
        assert_eq!((qp.endpoint().gid, qp.endpoint().mtu), (OWN.into(), Mtu::Bytes1024));
        assert!(ip("link set wire mtu 9000"));
        assert!(ip(&format!("address del {OWN}/24 dev wire")));
        await_event(device, EventKind::GidsChanged);
        assert!(ip(&format!("address add {NEXT}/24 dev wire")));
        while device.query_ports().unwrap()[0].gids.iter().all(|it| it.gid != NEXT.into()) {
            await_event(device, EventKind::GidsChanged);
        }
        assert_eq!((qp.endpoint().gid, qp.endpoint().mtu), (NEXT.into(), Mtu::Bytes4096));
    });
}

#[test]
fn errors_name_the_peer_and_a_link_that_is_down() {
    on_own_link(|device| {
        let (pd, mut cq) = (device.alloc_pd().unwrap(), device.create_cq(4).unwrap());
        let connect = |address: [u8; 4]| {
            let qp = pd.create_qp(&cq).unwrap();
            let mut peer = qp.endpoint();
            peer.gid = Ipv4Addr::from(address).into();
            let timeout = std::time::Duration::from_millis(1);
            qp.connect_with(&peer, &ConnectOptions::new().timeout(Some(timeout)))
        };
        let words = ["no route from 192.0.2.1 to 203.0.113.9"];
        assert_refused(connect([203, 0, 113, 9]), ErrorKind::Unreachable, &words);

        let [mut first, mut second] = [2, 3].map(|last| connect([192, 0, 2, last]).unwrap());
        let mut failure = |qp: &mut QueuePair| {
            qp.post_send(SendRequest::send(b"hello")).unwrap();
            cq.wait().unwrap().result().unwrap_err().to_string()
        };
        let error = failure(&mut first);
        assert!(error.contains("peer is 192.0.2.2") && error.contains("no answer"), "{error}");
        assert!(ip("link set wire down"));
        await_event(device, EventKind::PortDown);
        let error = failure(&mut second);
        assert!(error.contains("peer is 192.0.2.3") && error.contains("is down"), "{error}");
    });
}
