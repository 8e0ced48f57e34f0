//! `anyverbs info`: the devices, and which one programs get by default.

use std::fmt::Write;

use anyhow::Result;
use anyverbs::{Device, Limits, Port};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Entry {
    name: String,
    opened: anyverbs::Result<(Device, Vec<Port>)>,
}

pub(crate) fn run(args: &Args) -> Result<String> {
    let list = Device::list();
    let open = |name: &str| {
        let device = Device::open(name)?;
        device.query_ports().map(|ports| (device, ports))
    };
    let entries: Vec<_> =
        list.names.into_iter().map(|name| Entry { opened: open(&name), name }).collect();
    let best = Device::open_best()?;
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

fn limits(limits: &Limits) -> [(&'static str, Value); 13] {
    [
        ("max_qp", limits.max_qp.into()),
        ("max_qp_wr", limits.max_qp_wr.into()),
        ("max_sge", limits.max_sge.into()),
        ("max_inline_data", limits.max_inline_data.into()),
        ("max_cq", limits.max_cq.into()),
        ("max_cqe", limits.max_cqe.into()),
        ("max_mr", limits.max_mr.into()),
        ("max_mr_size", limits.max_mr_size.into()),
        ("max_rd_atomic", limits.max_rd_atomic.into()),
        ("max_dest_rd_atomic", limits.max_dest_rd_atomic.into()),
        ("comp_vectors", limits.comp_vectors.into()),
        ("atomics", limits.atomics.into()),
        ("timestamps", limits.timestamps.into()),
    ]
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
    for Port { number, state, link_layer, mtu, lid, gids, .. } in ports {
        writeln!(
            text,
            "  port {number}: {}, {link_layer:?}, MTU {}, LID {lid}",
            word(state),
            mtu.bytes()
        )?;
        for entry in gids {
            writeln!(text, "    GID {}: {} ({:?})", entry.index, entry.gid, entry.kind)?;
        }
    }
    writeln!(text, "  limits:")?;
    limits(device.limits())
        .iter()
        .try_for_each(|(name, value)| writeln!(text, "    {name:<20}{value}"))
}
