//! The flags that say which devices there are, and how `soft0` uses the network.

use anyverbs::DeviceOptions;
use anyverbs_proto::device::MAX_DEVICES;
use anyverbs_proto::parse_switch;
use clap::ValueEnum;
use clap::builder::NonEmptyStringValueParser;

pub(crate) const VARIABLES: [&str; 5] = [
    "ANYVERBS_TRANSPORT",
    "ANYVERBS_NETDEV",
    "ANYVERBS_UDP_PORT",
    "ANYVERBS_DEVICES",
    "ANYVERBS_HIDE_CARDS",
];

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Transport {
    /// Shared memory for the same user in the same network namespace, else UDP
    Auto,
    /// RoCEv2 on UDP, even within one host
    Udp,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Devices and the network")]
pub(crate) struct Network {
    /// Have N software devices, from soft0 on [default: 1] [env: ANYVERBS_DEVICES]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_DEVICES)))]
    devices: Option<u8>,
    /// Leave the real cards out [env: ANYVERBS_HIDE_CARDS=1]
    #[arg(long)]
    hide_cards: bool,
    /// How to reach peers [default: auto] [env: ANYVERBS_TRANSPORT]
    #[arg(long, ignore_case = true)]
    transport: Option<Transport>,
    /// The interface whose addresses are the first GIDs. Devices and their ports take those of a
    /// list in turn, as in eth0,eth1 [default: lo] [env: ANYVERBS_NETDEV]
    #[arg(long, value_name = "IF", value_parser = NonEmptyStringValueParser::new())]
    netdev: Option<String>,
    /// The UDP port, the same for all peers [default: 4791] [env: ANYVERBS_UDP_PORT]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    udp_port: Option<u16>,
}

impl Network {
    pub(crate) fn options(&self) -> DeviceOptions {
        let mut options = DeviceOptions::new();
        if let Some(transport) = self.transport {
            options = options.transport(match transport {
                Transport::Auto => anyverbs::SoftTransport::Auto,
                Transport::Udp => anyverbs::SoftTransport::Udp,
            });
        }
        if let Some(netdev) = &self.netdev {
            options = options.netdev(netdev);
        }
        if let Some(port) = self.udp_port {
            options = options.udp_port(port);
        }
        if let Some(count) = self.devices {
            options = options.devices(count);
        }
        if self.hide_cards { options.hide_cards(true) } else { options }
    }

    /// The interfaces that the flag or the variable names.
    pub(crate) fn netdev(&self) -> String {
        self.netdev.clone().or(std::env::var(VARIABLES[1]).ok()).unwrap_or_default().trim().into()
    }

    pub(crate) fn hides_cards(&self) -> bool {
        let variable = std::env::var(VARIABLES[4]).unwrap_or_default();
        self.hide_cards || parse_switch(&variable) == Some(true)
    }

    /// Says which card takes the UDP port on the chosen interfaces, if one does.
    pub(crate) fn card_on_udp_port(&self) -> Option<String> {
        let (devices, netdev, udp_port) = (self.devices, self.netdev.clone(), self.udp_port);
        let options = anyverbs_preload::Options { devices, netdev, udp_port, ..Default::default() };
        anyverbs_preload::find_card_on_udp_port(&options)
    }

    pub(crate) fn forces_udp(&self) -> bool {
        let variable = || Transport::from_str(std::env::var(VARIABLES[0]).ok()?.trim(), true).ok();
        self.transport.or_else(variable) == Some(Transport::Udp)
    }

    /// The flags that were given, as variables for another process.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        let values = [
            self.transport.map(|transport| format!("{transport:?}").to_lowercase()),
            self.netdev.clone(),
            self.udp_port.map(|port| port.to_string()),
            self.devices.map(|count| count.to_string()),
            self.hide_cards.then(|| "1".into()),
        ];
        VARIABLES.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?)))
    }
}
