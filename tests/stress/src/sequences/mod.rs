//! Random sequences of verbs, taken by a device and by a model, which must agree after each step.

mod choose;
mod compare;
mod model;
mod situation;
mod step;
mod subject;
mod transfer;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use anyverbs_soft::extensions::Options;
use fastrand::Rng;

use self::choose::{Chooser, Layout};
use self::model::{Model, Side};
use self::situation::Situation;
use self::subject::{Base, Subject};
use crate::deadline::Deadline;
use crate::verbs::Host;

/// So many sequences meet every situation many times over.
const THOROUGH: u64 = 2000;
const MOST_FAILURES: u32 = 5;
/// How long Soft-RoCE is waited for where it is known to leave the model.
const BRIEF: Duration = Duration::from_millis(300);

/// What the sequences came to.
#[derive(Default)]
struct Tally {
    steps: u64,
    met: BTreeSet<Situation>,
    /// How many sequences ended in each known departure.
    departures: BTreeMap<&'static str, u64>,
}

/// Takes the sequences through shared memory. A sequence's seed also chooses its route.
pub(crate) fn in_shared_memory(seeds: Range<u64>) -> Result<String> {
    let open = |served| {
        let options = Options { served: Some(served), ..Options::default() };
        anyhow::Ok([Host::soft0(&options)?, Host::soft0(&options)?])
    };
    let (direct, served) = (open(false)?, open(true)?);
    let routes = [(&direct, false), (&direct, true), (&served, false), (&served, true)];
    let routes: Result<Vec<_>> =
        routes.map(|(hosts, library)| Base::pair(hosts, library)).into_iter().collect();
    run(&routes?, seeds, |_| None)
}

pub(crate) fn over_udp(seeds: Range<u64>) -> Result<String> {
    let open = || Host::soft0(&Options { forces_udp: Some(true), ..Options::default() });
    run(&[Base::pair(&[open()?, open()?], false)?], seeds, |_| None)
}

pub(crate) fn on_soft_roce(seeds: Range<u64>) -> Result<String> {
    let open = || Host::soft_roce("rxe0");
    run(&[Base::pair(&[open()?, open()?], false)?], seeds, Situation::on_soft_roce)
}

type KnownDeviations = fn(Situation) -> Option<&'static str>;

fn run(
    routes: &[[Base; 2]],
    seeds: Range<u64>,
    known_deviations: KnownDeviations,
) -> Result<String> {
    let mut noise = vec![0; Layout::LARGEST.len + 4096];
    Rng::with_seed(0).fill(&mut noise);
    let (count, mut tally) = (seeds.end - seeds.start, Tally::default());
    let mut failures = 0;
    for seed in seeds {
        let bases = &routes[(seed % routes.len() as u64) as usize];
        if let Err(error) =
            take_sequence(bases, Rng::with_seed(seed), &noise, known_deviations, &mut tally)
        {
            println!("--seed {seed} --count 1 repeats this:\n{error:#}\n");
            failures += 1;
            ensure!(failures < MOST_FAILURES, "gave up after {failures} differences");
        }
    }
    ensure!(failures == 0, "{failures} of {count} sequences differ from the model");
    let unmet: Vec<_> = Situation::ALL.iter().filter(|it| !tally.met.contains(it)).collect();
    let departed: u64 = tally.departures.values().sum();
    // A departure ends its sequence, and hides what would have followed.
    ensure!(count < THOROUGH || departed > 0 || unmet.is_empty(), "no sequence met {unmet:?}");
    let mut report =
        format!("{} of {count} sequences agree, in {} steps", count - departed, tally.steps);
    for (how, count) in tally.departures {
        report += &format!("\n  {count:4} end where it {how}");
    }
    Ok(report)
}

fn take_sequence(
    bases: &[Base; 2],
    mut rng: Rng,
    noise: &[u8],
    known_deviations: KnownDeviations,
    tally: &mut Tally,
) -> Result<()> {
    let setup = &choose::setup(&mut rng);
    let sides = bases.each_ref().map(|base| {
        let memory = noise[rng.usize(..4096)..][..Layout::new(setup.longest).len].to_vec();
        base.memory.write(0, &memory);
        Side { memory, undefined: Vec::new(), regions: setup.regions.clone() }
    });
    let mut subject = Subject::new(bases, setup)?;
    let (cap, port_mtu) = (subject.cap, 128 << bases[0].host.mtu.0);
    let mut model = Model { setup, cap, port_mtu, sides, ends: Default::default(), met: [].into() };
    let (mut chooser, mut history) = (Chooser::new(rng, setup), Vec::new());
    while let Some(step) = chooser.step(&mut model) {
        let due = model.take(&step);
        let deviation = model.met.iter().copied().find_map(known_deviations);
        let outcome = subject.take(&step).and_then(|returned| {
            ensure!(returned == due, "the call returned {returned:?}, not {due:?}");
            subject.compare(&mut model, if deviation.is_some() { BRIEF } else { Deadline::LONG })
        });
        history.push(step);
        tally.steps += 1;
        tally.met.extend(&model.met);
        match (outcome, deviation) {
            (Ok(()), _) => {}
            (Err(_), Some(how)) => {
                *tally.departures.entry(how).or_default() += 1;
                break;
            }
            (Err(error), None) => {
                let steps: String = history.iter().map(|step| format!("\n{step:?}")).collect();
                return Err(anyhow!(
                    "{setup:?}{steps}\nThe last step met {:?}, and {error}",
                    model.met
                ));
            }
        }
    }
    // The next queue pairs may have the same numbers.
    drop(subject);
    bases.iter().try_for_each(Base::sweep)
}
