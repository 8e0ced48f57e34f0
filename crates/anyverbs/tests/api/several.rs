//! Several software devices in one process.

use std::net::{IpAddr, Ipv6Addr};
use std::thread;
use std::time::Duration;

use anyverbs::*;

use crate::harness::*;

fn open<const N: usize>(options: &DeviceOptions, way: Way) -> [Setup; N] {
    let options = options.clone().devices(N as u8);
    std::array::from_fn(|index| {
        Setup::on(options.clone().name(format!("soft{index}")), Api::Auto, way, false)
    })
}

/// Runs `test` on three devices: with an address each, sharing an interface, and on InfiniBand.
fn each_machine(test: impl Fn(&[Setup; 3])) {
    let plain = DeviceOptions::new();
    for way in [Way::Direct, Way::Udp] {
        test(&open(&plain, way));
        test(&open(&plain.clone().netdev("lo"), way));
    }
    test(&open(&plain.link(LinkLayer::InfiniBand).ports(2), Way::Direct));
}

fn link(from: &Setup, to: &Setup, options: ConnectOptions) -> (Side, Side) {
    let ((a, a_cq), (b, b_cq)) = (from.pending(|it| it), to.pending(|it| it));
    join([a, b], [a_cq, b_cq], options)
}

#[test]
fn each_has_its_own_guid_address_and_lid() {
    let [first, second] = open(&DeviceOptions::new().ports(2), Way::Direct);
    assert!(second.device.is_soft() && first.device.guid() != second.device.guid());
    let ports = |a: &Setup, b: &Setup| [a.port(1), b.port(1), a.port(2), b.port(2)];
    let addresses = ports(&first, &second).map(|port| port.gids[0].gid.to_string());
    assert_eq!(addresses, [1, 2, 3, 4].map(|last| format!("::ffff:127.0.0.{last}")));
    assert!(first.port(1).gids.iter().all(|entry| entry.gid != second.device.gid().gid));

    let options = DeviceOptions::new().ports(2).link(LinkLayer::InfiniBand);
    let [first, second] = open(&options, Way::Direct);
    assert_eq!(ports(&first, &second).map(|port| port.lid), [4, 8, 12, 16]);
}

#[test]
fn every_device_reaches_every_other_with_the_keys_of_that_one_only() {
    each_machine(|setups| {
        for (from, to, third) in [(0, 1, 2), (1, 2, 0), (2, 0, 1), (1, 1, 0)] {
            let (mut a, mut b) = link(&setups[from], &setups[to], options());
            a.assert_reaches(&mut b);
            for (owner, status) in [(to, Status::Success), (third, Status::RemoteAccess)] {
                let target = setups[owner].exposed(4);
                assert_eq!(a.run(SendRequest::write(b"data", target.remote())).status(), status);
                assert_eq!(contents(&target) == b"data", owner == to);
            }
        }
    });
}

#[test]
fn connection_by_address_leads_to_the_device_that_has_it() {
    each_machine(|[_, near, far]| {
        let own = match far.device.port().link_layer {
            LinkLayer::Ethernet => Ipv6Addr::from(far.device.gid().gid).to_canonical(),
            _ => IpAddr::from([127, 0, 0, 3]),
        };
        let listener = far.device.listen((own, 0)).unwrap();
        let ((a, a_cq), (b, b_cq)) = (near.pending(|it| it), far.pending(|it| it));
        let address = listener.local_addr();
        thread::scope(|scope| {
            let client = scope.spawn(move || a.connect_to(address).unwrap());
            let b = listener.next_request(PATIENCE).unwrap().unwrap().accept(b).unwrap();
            let mut a = Side { qp: client.join().unwrap(), cq: a_cq };
            a.assert_reaches(&mut Side { qp: b, cq: b_cq });
        });
    });
    let [_, second] = open(&DeviceOptions::new(), Way::Direct);
    assert_refused(second.device.listen("127.0.0.1:0"), ErrorKind::NotFound, &["not soft1's"]);
}

#[test]
fn fault_that_names_a_device_leaves_the_others_working() {
    let down = Fault::port_down(1, Duration::ZERO).on("soft1");
    assert_eq!(down.to_string(), "soft1:port1-down=0ns");
    let [first, second, third] = open(&DeviceOptions::new().faults([down.clone()]), Way::Direct);
    assert_eq!((first.port(1).state, second.port(1).state), (PortState::Active, PortState::Down));
    let (mut a, mut b) = link(&first, &third, options());
    a.assert_reaches(&mut b);
    let (mut a, _b) = link(&first, &second, hasty());
    assert_eq!(a.run(SendRequest::send(b"lost")).status(), Status::RetryExceeded);
    assert_refused(first.device.inject(down), ErrorKind::InvalidInput, &["is not for soft0"]);
}

#[test]
fn device_or_count_that_cannot_be_is_refused_with_the_limit() {
    let two = || DeviceOptions::new().devices(2).name("soft0");
    let invalid = ErrorKind::InvalidInput;
    assert_refused(two().name("soft2").open(), ErrorKind::NotFound, &["soft0 to soft1"]);
    assert_refused(two().faults([Fault::loss(0.1).on("soft2")]).open(), invalid, &["to soft1"]);
    assert_refused(two().faults([Fault::loss(0.1).on("eth0")]).open(), invalid, &["eth0"]);
    assert_refused(two().devices(16).ports(4).open(), invalid, &["ports is 4", "1 to 3"]);
    assert_refused(two().netdev(["lo"; 17].join(",")).open(), invalid, &["17", "at most 16"]);
    for count in [0, 17] {
        assert_refused(two().devices(count).open(), invalid, &["devices is", "1 to 16"]);
    }
}
