//! Finding the ports of a machine with several cards, and keeping to their limits.

use anyverbs_card_doubles::variables;

use crate::harness::*;

fn on_cards(cards: &str, test: impl FnOnce(Engine, Engine)) {
    let engine = || Engine::builder().listen("127.0.0.1:0").build().unwrap();
    if has_doubles() || skip("it needs the stand-ins") {
        alone(variables(cards).chain([("ANYVERBS_DEVICE", "".into())]), || {
            test(engine(), engine())
        });
    }
}

#[test]
fn every_usable_card_is_used_and_the_others_are_explained() {
    on_cards("efa,mlx5,bnxt_re,irdma+no_gid", |owner, holder| {
        let bytes = pattern(8 * MIB, 1);
        let (source, target) = (holding(&holder, &bytes), zeroed(&owner, bytes.len()));
        let lease = target.lease(0..bytes.len(), Access::WRITE).unwrap();
        holder.connect(&lease.ticket()).wait().unwrap();
        holder.write(&source, &lease.ticket()).wait().unwrap();
        assert_holds(&target, &bytes);
        let report = holder.explain();
        assert_eq!(report.ports, ["mlx5_1:1", "bnxt_re_2:1"]);
        assert!(
            report.unused[0].contains("EFA") && report.unused[1] == "irdma_3:1 has no address",
            "{report}"
        );
        assert!(report.peers[0].rails.iter().all(|rail| rail.bytes > 0), "{report}");
    });
}

#[test]
fn soft0_serves_when_no_card_is_active() {
    on_cards("mlx5+down", |engine, _| {
        let report = engine.explain();
        assert_eq!(
            (report.ports, report.unused),
            (vec!["soft0:1".into()], vec!["mlx5_0:1 is not active".into()])
        );
    });
}

#[test]
fn memory_is_registered_in_parts_for_the_card_that_needs_that() {
    on_cards("mlx5+small_mr,mlx5", |owner, holder| {
        let bytes = pattern(5 * MIB + 3, 2);
        let (from, to) = (Layout::range(7..5 * MIB), Layout::range(3..5 * MIB - 4).offset(5));
        let [source, back] = [&bytes, &vec![0; bytes.len()]].map(|bytes| holding(&holder, bytes));
        let target = zeroed(&owner, bytes.len());
        let lease = target.lease(to.clone(), Access::WRITE | Access::READ).unwrap();
        holder.connect(&lease.ticket()).wait().unwrap();
        holder.write(source.view(from.clone()), &lease.ticket()).wait().unwrap();
        holder.read(back.view(from.clone()), &lease.ticket()).wait().unwrap();
        assert_holds(&target, &placed(&bytes, &from, &to, bytes.len()));
        assert_holds(&back, &placed(&bytes, &from, &from, bytes.len()));
        assert!(
            holder.explain().peers[0].rails.iter().all(|rail| rail.failures == 0 && rail.bytes > 0)
        );
    });
}

#[test]
fn what_a_card_has_written_is_flushed_before_a_lease_counts_as_filled() {
    on_cards("mlx5+peermem,mlx5+peermem", |owner, holder| {
        let (source, target) =
            (holding(&holder, b"kernel"), holding_at(&owner, Location::Cuda(0), &[0; 6]));
        let lease = target.lease(0..6, Access::WRITE).unwrap();
        holder.write(source.view(0..5), &lease.ticket().part(0..5).unwrap()).wait().unwrap();
        assert_eq!(anyverbs_doubles::flushes(), 0);
        holder.write(source.view(5..6), &lease.ticket().part(5..6).unwrap()).wait().unwrap();
        soon(lease.filled()).unwrap();
        assert_eq!(anyverbs_doubles::flushes(), 1);

        let lease = source.lease(0..6, Access::READ).unwrap();
        owner.read(&target, &lease.ticket()).wait().unwrap();
        assert_eq!(anyverbs_doubles::flushes(), 2);
        assert_holds(&target, b"kernel");
    });
}
