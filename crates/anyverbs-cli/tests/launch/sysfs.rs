//! The devices' entries in `/sys` and `/dev`, as a shell and its tools see them.

use super::*;

fn shell(flags: &[&str], script: &str) -> String {
    let user = User::new();
    stdout(user.anyverbs(&["run", "--hide-cards"]).args(flags).args(["--", "sh", "-ec", script]))
}

#[test]
fn folders_can_be_listed_globbed_searched_and_entered() {
    let script = "
        ls /sys/class/infiniband_verbs /dev/infiniband | xargs
        echo /sys/class/infiniband/*/ports/*
        find /sys/class/infiniband/soft1/ -name rate -execdir cat {} +
        cd /sys/class && cd infiniband/soft1 && cat ports/1/gids/0 ../../numa_node
        pwd -P && realpath device && readlink subsystem
        grep -r ACTIVE . && ls -l . >/dev/null && test -c /dev/infiniband/soft1
        cd -P ../../../.. && pwd -P";
    let card = "/sys/devices/anyverbs_infiniband/soft1";
    let expected = [
        "/dev/infiniband: rdma_cm soft0 soft1 /sys/class/infiniband_verbs: abi_version soft0 soft1",
        "/sys/class/infiniband/soft0/ports/1 /sys/class/infiniband/soft1/ports/1",
        "100 Gb/sec (4X EDR)",
        "0000:0000:0000:0000:0000:ffff:7f00:0002",
        "-1",
        &format!("{card}/infiniband/soft1"),
        card,
        "../../../../../class/infiniband",
        "./ports/1/state:4: ACTIVE",
        "/sys/devices",
    ];
    let printed = shell(&["--devices=2"], script);
    assert_eq!(printed.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn folders_are_listed_once_in_their_parents() {
    let script = "cd /sys/class; echo infini*nd infini*_verbs; ls /dev | grep -c infiniband
        find /sys/devices -maxdepth 4 -path '*/infiniband/soft0' 2>/dev/null || :";
    let card = "/sys/devices/anyverbs_infiniband/soft0";
    assert_eq!(
        shell(&[], script),
        format!("infiniband infiniband_verbs\n1\n{card}/infiniband/soft0\n")
    );
}

#[test]
fn files_follow_the_flags() {
    let flags =
        "--devices=2 --link=infiniband --ports=2 --pkeys=0xffff,0x8001 --fault=soft1:port2-down=0";
    let script = "cd /sys/class/infiniband; cat soft*/ports/*/state; cd soft1/ports/2
        cat lid lid_mask_count link_layer pkeys/1 gid_attrs/types/0; ! cat gid_attrs/ndevs/0";
    let printed = shell(&flags.split(' ').collect::<Vec<_>>(), script).replace('\n', "|");
    let states = "4: ACTIVE|4: ACTIVE|4: ACTIVE|1: DOWN";
    assert_eq!(printed, format!("{states}|0x10|2|InfiniBand|0x8001|IB/RoCE v1|"));
}

#[test]
fn nothing_can_be_written_or_made_there() {
    let script = "cd /sys/class/infiniband/soft0
        for file in node_desc new; do if (printf x | tee $file) >/dev/null; then exit 1; fi; done
        cat node_desc; test ! -e new";
    assert_eq!(shell(&[], script), "anyverbs soft0\n");
}

#[test]
fn cards_stay_visible_unless_they_are_hidden() {
    let setup = "mount -t tmpfs none /sys/class
        mkdir -p /sys/class/infiniband /sys/class/pci/mlx5_0/ports
        echo real >/sys/class/pci/mlx5_0/fw_ver; ln -s ../pci/mlx5_0 /sys/class/infiniband";
    let user = User::new();
    let unshare = |script: &str| user.command("unshare", &["-rm", "sh", "-ec", script, ANYVERBS]);
    if !unshare(setup).output().is_ok_and(|it| it.status.success()) {
        return println!("skipped: needs to mount in a user namespace");
    }
    let look = "cd /sys/class/infiniband; echo *; cat mlx5_0/fw_ver && realpath mlx5_0/.. || :";
    let run = |flag| stdout(&mut unshare(&format!("{setup}\n\"$0\" run {flag} -- sh -c '{look}'")));
    assert_eq!(run(""), "mlx5_0 soft0\nreal\n/sys/class/pci\n");
    assert_eq!(run("--hide-cards"), "soft0\n");
}
