//! `anyverbs info`: the devices, and which one programs get by default.

use std::fmt::Write;

use anyhow::Result;
use anyverbs::{Device, Limits, Port};
use serde_json::{Value, json};

use crate::network::Network;

const JSON_HELP: &str = "\
JSON:
  default                    The device, port and gid_index that Device::open_best chooses
  why_no_card                A sentence, or null if there is a card
  devices[]                  name, and either error or guid, ports and limits
  devices[].ports[]          number, state, link_layer, mtu, lid, lmc, max_message_size,
                             requires_grh, pkeys, pkey_violations, qkey_violations and gids
  devices[].ports[].gids[]   index, gid and kind
  devices[].limits           The fields of anyverbs::Limits, with the rates as
                             min_rate_limit_kbps and max_rate_limit_kbps";

#[derive(clap::Args)]
#[command(after_long_help = JSON_HELP)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    network: Network,
}

struct Entry {
    name: String,
    opened: anyverbs::Result<(Device, Vec<Port>)>,
}

pub(crate) fn run(args: &Args) -> Result<String> {
    let list = args.network.options().list();
    let open = |name: &str| {
        let device = args.network.options().name(name).open()?;
        device.query_ports().map(|ports| (device, ports))
    };
    let entries: Vec<_> =
        list.names.into_iter().map(|name| Entry { opened: open(&name), name }).collect();
    let best = args.network.options().open()?;
    if args.json {
        let report = json!({
            "default": { "device": best.name(), "port": best.port().number, "gid_index": best.gid().index },
            "why_no_card": list.why_no_card,
            "devices": entries.iter().map(to_json).collect::<Vec<_>>(),
        });
        return Ok(format!("{report:#}\n"));
    }
    let mut text = format!("default: {best}\n");
    if let Some(why) = list.why_no_card.filter(|why| !text.contains(why)) {
        writeln!(text, "no card: {why}")?;
    }
    for entry in &entries {
        describe(entry, &mut text)?;
    }
    Ok(text)
}

fn limits(limits: &Limits) -> Vec<(&'static str, Value)> {
    macro_rules! fields {
        ($($name:ident)*) => { vec![$((stringify!($name), limits.$name.into())),*] };
    }
    let mut all = fields! {
        max_qp max_qp_wr max_sge max_sge_rd max_inline_data max_cq max_cqe max_mr max_mr_size
        max_rd_atomic max_dest_rd_atomic comp_vectors max_srq max_srq_wr max_srq_sge max_ah
        max_mcast_grp max_mcast_qp_attach max_mw max_tags max_tag_sge max_rendezvous_request
        clock_khz atomics timestamps xrc type1_windows type2_windows on_demand path_migration
        qp_resizing flow_steering vlan_stripping copy_on_fork
    };
    all.push(("min_rate_limit_kbps", limits.min_rate_limit.as_kbps().into()));
    all.push(("max_rate_limit_kbps", limits.max_rate_limit.as_kbps().into()));
    all
}

fn word(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

fn to_json(Entry { name, opened }: &Entry) -> Value {
    let (device, ports) = match opened {
        Ok(opened) => opened,
        Err(error) => return json!({ "name": name, "error": error.to_string() }),
    };
    let port = |port: &Port| {
        let gids = port.gids.iter().map(
            |it| json!({ "index": it.index, "gid": it.gid.to_string(), "kind": word(it.kind) }),
        );
        json!({
            "number": port.number,
            "state": word(port.state),
            "link_layer": word(port.link_layer),
            "mtu": port.mtu.bytes(),
            "lid": port.lid,
            "lmc": port.lmc,
            "requires_grh": port.requires_grh,
            "pkeys": port.pkeys,
            "pkey_violations": port.pkey_violations,
            "qkey_violations": port.qkey_violations,
            "max_message_size": port.max_message_size,
            "gids": gids.collect::<Vec<_>>(),
        })
    };
    json!({
        "name": name,
        "guid": format!("{:016x}", device.guid()),
        "ports": ports.iter().map(port).collect::<Vec<_>>(),
        "limits": Value::from_iter(limits(device.limits())),
    })
}

fn describe(Entry { name, opened }: &Entry, text: &mut String) -> std::fmt::Result {
    let (device, ports) = match opened {
        Ok(opened) => opened,
        Err(error) => return writeln!(text, "\n{name}: {error}"),
    };
    writeln!(text, "\n{name}, GUID {:016x}", device.guid())?;
    for Port { number, state, link_layer, mtu, lid, lmc, gids, pkeys, .. } in ports {
        writeln!(
            text,
            "  port {number}: {}, {link_layer:?}, MTU {}, LID {lid}, LMC {lmc}",
            word(state),
            mtu.bytes()
        )?;
        let pkeys: Vec<_> = pkeys.iter().map(|pkey| format!("{pkey:#06x}")).collect();
        writeln!(text, "    P_Keys: {}", pkeys.join(", "))?;
        for entry in gids {
            writeln!(text, "    GID {}: {} ({:?})", entry.index, entry.gid, entry.kind)?;
        }
    }
    writeln!(text, "  limits:")?;
    limits(device.limits())
        .iter()
        .try_for_each(|(name, value)| writeln!(text, "    {name:<24}{value}"))
}
