//! A failure, a stop or a kill at every transport call of a monitor's life.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hbp::{
    Capabilities, End, ErrorKind, Guest, Hiding, Result, Rights, Strategy, Watch, hiding, strategy,
};
use hbp_sim::Machine;
use hbp_strategy::Mechanism;

use super::workload::Workload;
use super::{begin_detach, journal_in, physical, quick_attach};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mishap {
    Fail,
    Stop,
    /// The operator pauses the guest, and then stops hbp.
    PauseAndStop,
    Kill,
    Destroy,
}

#[derive(Clone)]
struct Run {
    capabilities: Capabilities,
    strategy: Arc<dyn Strategy>,
    hiding: Arc<dyn Hiding>,
    vcpus: u16,
    seed: u64,
    mishap: Mishap,
    at_call: u64,
}

/// What the monitor's own thread notes as the mishap comes.
#[derive(Default)]
struct Moment {
    guest: Option<Guest>,
    stopping: bool,
    /// How long the journal was one call earlier. A kill can tear whatever came after.
    sure_length: usize,
    journal: Option<(PathBuf, Vec<u8>)>,
}

impl Run {
    fn machine(&self) -> Machine {
        let builder = Machine::builder().memory(4 << 20).vcpus(self.vcpus);
        let builder = builder.capabilities(self.capabilities).seed(self.seed);
        builder.build().unwrap()
    }

    fn is_possible(&self) -> bool {
        let (strategy, hiding) = (self.strategy.clone(), self.hiding.clone());
        // `none` shows the int3 by design.
        hiding.name() != "none"
            && Mechanism::new(strategy, hiding, self.machine().connect().info()).is_ok()
    }

    /// Returns false if the monitor's life had too few calls for the mishap to come.
    async fn check(&self, journals: &Path) -> bool {
        let (machine, moment) = (self.machine(), Arc::default());
        let mut work = Workload::new(&machine, self.vcpus);
        self.plan(&machine, journals, &moment);
        let end = self.monitor(&machine, &mut work, journals, &moment).await;
        let came = machine.cancel_mishaps() == 0;
        let moment = std::mem::take(&mut *moment.lock().unwrap());
        match self.mishap {
            Mishap::Destroy if came => {
                assert_eq!(
                    end.map_err(|error| error.kind()),
                    Err(ErrorKind::GuestGone),
                    "{self}"
                );
                assert_eq!(journal_in(journals), None, "{self}");
                return true;
            }
            Mishap::Kill if came => self.recover(&machine, journals, moment),
            Mishap::Fail if came => {}
            Mishap::PauseAndStop if came => {
                assert_eq!(
                    machine.snapshot().leftovers(),
                    ["the pause count is 1"],
                    "{self}"
                );
                machine.connect().unpause().unwrap();
            }
            _ => assert!(
                end.as_ref()
                    .err()
                    .is_none_or(|error| error.kind() == ErrorKind::Detached),
                "{self}: {end:?}"
            ),
        }
        let twin = self.machine();
        let mut unmonitored = Workload::new(&twin, self.vcpus);
        (0..2).for_each(|round| unmonitored.start_round(round));
        assert_eq!(work.results(), unmonitored.results(), "{self}");
        assert_eq!(
            machine.snapshot().differences(&twin.snapshot()),
            [""; 0],
            "{self}"
        );
        assert_eq!(journal_in(journals), None, "{self}");
        came
    }

    fn plan(&self, machine: &Machine, journals: &Path, moment: &Arc<Mutex<Moment>>) {
        let note = |call, action: fn(&Machine, &Path, &mut Moment)| {
            let (handle, journals, moment) = (machine.clone(), journals.to_owned(), moment.clone());
            machine.before_call(call, move || {
                action(&handle, &journals, &mut moment.lock().unwrap())
            });
        };
        let stop = |_: &Machine, _: &Path, moment: &mut Moment| {
            moment.stopping = true;
            moment.guest.iter().for_each(begin_detach);
        };
        match self.mishap {
            Mishap::Fail => machine.fail_call(self.at_call),
            Mishap::Stop => note(self.at_call, stop),
            Mishap::PauseAndStop => {
                // That makes a call of its own, which is why it goes last.
                note(self.at_call, stop);
                note(self.at_call, |machine, _, _| {
                    machine.connect().pause().unwrap()
                });
            }
            Mishap::Destroy => note(self.at_call, |machine, _, _| machine.destroy()),
            Mishap::Kill => {
                note(self.at_call.saturating_sub(1), |_, journals, moment| {
                    moment.sure_length = read_journal(journals).map_or(0, |(_, text)| text.len());
                });
                note(self.at_call, |_, journals, moment| {
                    moment.journal = read_journal(journals)
                });
                machine.kill_at_call(self.at_call);
            }
        }
    }

    /// One round of work runs while hbp arms, and one while it is armed.
    async fn monitor(
        &self,
        machine: &Machine,
        work: &mut Workload,
        journals: &Path,
        moment: &Mutex<Moment>,
    ) -> Result<()> {
        work.start_round(0);
        let guest = match quick_attach(machine).journal_directory(journals).await {
            Ok(guest) => guest,
            Err(error) => {
                work.start_round(1);
                return Err(error);
            }
        };
        {
            let mut moment = moment.lock().unwrap();
            moment.guest = Some(guest.clone());
            moment
                .guest
                .iter()
                .filter(|_| moment.stopping)
                .for_each(begin_detach);
        }
        let [first, others @ ..] = work.sites().map(|site| physical(machine, site));
        let builder = others
            .into_iter()
            .fold(guest.breakpoint(first), hbp::Builder::and);
        let builder = builder
            .strategy(self.strategy.clone())
            .hiding(self.hiding.clone());
        let breakpoint = builder.on_hit(|_| Ok(())).await;
        let words = Watch::new(Rights::READ | Rights::WRITE).length(64);
        let watch = guest.watch(physical(machine, work.watched), words);
        let watch = watch.on_hit(|_| Ok(())).await;
        work.start_round(1);
        // After a kill they get stuck. They are checked once the guest is left or recovered.
        let _ = work.results();
        let detached = guest.detach().await;
        assert!(detached.is_err() || guest.ended().await == End::Detached);
        detached.and(breakpoint.map(drop)).and(watch.map(drop))
    }

    /// Tears the journal, and has the first recovery killed too.
    fn recover(&self, machine: &Machine, journals: &Path, moment: Moment) {
        // A killed process would have written no more.
        journal_in(journals)
            .into_iter()
            .for_each(|path| fs::remove_file(path).unwrap());
        let dice = scramble(self.seed ^ self.at_call << 32) as usize;
        if let Some((path, text)) = moment.journal {
            let sure = moment.sure_length.min(text.len());
            let torn = sure + dice % (2 * (text.len() - sure) + 1);
            fs::write(path, &text[..torn.min(text.len())]).unwrap();
        }
        let recover = || hbp_views::recover(&mut *machine.connect(), journals);
        machine.kill_at_call((dice >> 32) as u64 % 24);
        let _ = recover();
        machine.cancel_mishaps();
        assert_eq!(recover().unwrap().left_alone, [], "{self}");
        assert!(!recover().unwrap().needed, "{self}");
    }
}

impl std::fmt::Display for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{:?} at call {}, {} + {}, {} vCPUs, seed {}, {:?}",
            self.mishap,
            self.at_call,
            self.strategy.name(),
            self.hiding.name(),
            self.vcpus,
            self.seed,
            self.capabilities
        )
    }
}

fn read_journal(directory: &Path) -> Option<(PathBuf, Vec<u8>)> {
    let path = journal_in(directory)?;
    Some((path.clone(), fs::read(path).ok()?))
}

/// SplitMix64's finaliser.
fn scramble(mut value: u64) -> u64 {
    value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

async fn at_every_call(mishap: Mishap) {
    let (journals, mut runs) = (tempfile::tempdir().unwrap(), 0);
    for capabilities in [Capabilities::XEN, Capabilities::KVMI] {
        for (seed, strategy) in (0..).zip(strategy::all()) {
            let mut run = Run {
                capabilities,
                strategy,
                hiding: Arc::new(hiding::Auto),
                vcpus: 2,
                seed,
                mishap,
                at_call: 0,
            };
            let possible = run.is_possible();
            while possible && run.check(journals.path()).await {
                run.at_call += 1;
            }
            runs += run.at_call;
        }
    }
    println!("{runs} runs");
    assert!(runs > 1000, "only {runs} runs");
}

#[tokio::test]
async fn a_failure_at_any_call_leaves_the_guest_as_if_unmonitored() {
    at_every_call(Mishap::Fail).await;
}

#[tokio::test]
async fn a_stop_at_any_call_leaves_the_guest_as_if_unmonitored() {
    at_every_call(Mishap::Stop).await;
}

#[tokio::test]
async fn a_kill_at_any_call_is_undone_by_recovery() {
    at_every_call(Mishap::Kill).await;
}

#[tokio::test]
async fn any_mishap_under_any_mechanism_on_any_machine_does_no_harm() {
    use Mishap::{Destroy, Fail, Kill, PauseAndStop, Stop};
    let mut xen_without_views = Capabilities::XEN;
    (xen_without_views.views, xen_without_views.fast_step) = (false, false);
    let machines = [
        Capabilities::XEN,
        Capabilities::XEN,
        xen_without_views,
        Capabilities::KVMI,
    ];
    let (strategies, hidings) = (strategy::all(), hiding::all());
    let (journals, mut runs) = (tempfile::tempdir().unwrap(), 0);
    for seed in 0.. {
        let mut dice = seed;
        let mut below = |limit: usize| {
            dice = scramble(dice);
            dice as usize % limit
        };
        let vcpus = 1 + below(4);
        let run = Run {
            capabilities: machines[below(4)],
            strategy: strategies[below(strategies.len())].clone(),
            hiding: hidings[below(hidings.len())].clone(),
            vcpus: vcpus as u16,
            seed,
            mishap: [Fail, Stop, PauseAndStop, Kill, Kill, Destroy][below(6)],
            at_call: below(40 + 100 * vcpus) as u64,
        };
        runs += u32::from(run.is_possible() && run.check(journals.path()).await);
        if runs == 1500 {
            break;
        }
    }
}
