//! A monitor just large enough to put shadow traps on the guest's `sites` program.

use std::path::Path;
use std::time::Duration;

use hbp_core::fast_path::{Fetch, Record, RootSet, Site, SiteTable};
use hbp_core::{Action, Event, EventKind, Gpa, Reply, Root, Transport, VcpuId};
use hbp_lab::{Guest, Process};
use hbp_views::{Claim, Journal, Ledger, Placement, View};
use hbp_xen::Xen;

pub(crate) const JOURNALS: &str = "/tmp/fast-path-journals";
/// Indices of [`Rig::addresses`], and the tags of the sites.
pub(crate) const PLAIN: usize = 0;
pub(crate) const STORE: usize = 1;
pub(crate) const WORD: usize = 2;
pub(crate) const NOP: usize = 3;

pub(crate) struct Rig {
    pub(crate) ledger: Ledger,
    /// Virtual and physical.
    pub(crate) addresses: [(u64, Gpa); 4],
    pub(crate) program: Option<Process>,
    /// The bytes of the plain site, if ordinary hits there are to be emulated rather than stepped.
    pub(crate) emulate: Option<[u8; 16]>,
    /// Whether to drain only before an event, as a monitor that cannot keep up does.
    pub(crate) lazy: bool,
}

/// What one command of the guest's caused.
#[derive(Default)]
pub(crate) struct Run {
    pub(crate) records: Vec<Record>,
    pub(crate) hits: Vec<Event>,
    /// The vCPU and RSI of records and ordinary hits together, as they arrived.
    pub(crate) order: Vec<(VcpuId, u64)>,
    pub(crate) violations: usize,
    pub(crate) switches: Vec<(Root, Root)>,
    pub(crate) batches: usize,
    pub(crate) ticks: u64,
}

impl Run {
    pub(crate) fn numbers(&self) -> Vec<u64> {
        self.order.iter().map(|&(_, number)| number).collect()
    }
}

pub(crate) fn diagnosis() -> String {
    hbp_xen::diagnose(None)
        .into_iter()
        .find(|finding| finding.check == "fast path")
        .unwrap()
        .cause
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::on(&hbp_lab::guest())
    }

    pub(crate) fn on(guest: &Guest) -> Self {
        let mut program = guest.spawn("exec sites").within(Duration::from_secs(120));
        program.read_line();
        let addresses = [PLAIN, STORE, WORD, NOP].map(|_| {
            let numbers = Vec::from_iter(
                program
                    .read_line()
                    .split(' ')
                    .map(|number| number.parse().unwrap()),
            );
            (numbers[0], Gpa(numbers[1]))
        });
        let xen = Xen::open(guest.name()).unwrap();
        let journal = Journal::open(Path::new(JOURNALS), xen.info()).unwrap();
        let mut ledger = Ledger::new(Box::new(xen), journal);
        assert!(ledger.has_fast_path());
        ledger.open().unwrap();
        ledger.use_unarmed_view();
        for (_, site) in [addresses[PLAIN], addresses[STORE], addresses[NOP]] {
            let (offset, placement) = (site.offset() as u16, Placement::Shadow);
            ledger.file(
                site.frame(),
                Claim::Int3 {
                    offset,
                    placement,
                    strict: true,
                    hidden: true,
                    bound: true,
                },
            );
        }
        ledger.commit(false).unwrap();
        Self {
            ledger,
            addresses,
            program: Some(program),
            emulate: None,
            lazy: false,
        }
    }

    /// A table in which these sites are recorded, all by one recipe.
    pub(crate) fn table(&self, sites: &[usize], recipe: &[Fetch]) -> SiteTable {
        let mut table = SiteTable::default();
        (table.step_view, table.recipes) = (self.ledger.id(View::Step), vec![recipe.to_vec()]);
        table.sites = sites
            .iter()
            .map(|&site| Site::new(self.addresses[site].1, site as u32))
            .collect();
        table
            .sites
            .iter_mut()
            .for_each(|site| site.recipe = Some(0));
        table
    }

    pub(crate) fn record(&mut self, sites: &[usize], recipe: &[Fetch]) {
        let table = self.table(sites, recipe);
        self.ledger.set_fast_path_sites(&table).unwrap();
    }

    /// Makes the program's root the only one in the set, and returns it. Call it with an empty table.
    pub(crate) fn bind(&mut self, filter_switches: bool) -> Root {
        let root = self.run("plain 1").hits[0].registers.root();
        let mut set = RootSet::default();
        (set.roots, set.filter_switches) = (vec![root], filter_switches);
        self.ledger.set_fast_path_roots(&set).unwrap();
        root
    }

    /// Serves the guest until the program has carried out `command`.
    pub(crate) fn run(&mut self, command: &str) -> Run {
        self.start(command);
        self.finish(Run::default())
    }

    pub(crate) fn start(&mut self, command: &str) {
        self.program.as_mut().unwrap().send_line(command);
    }

    /// Serves the guest until the program has carried out the command that was started.
    pub(crate) fn finish(&mut self, mut run: Run) -> Run {
        let mut event = Event::default();
        let (mut program, wake) = (self.program.take().unwrap(), self.ledger.waker());
        let (send, answer) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            _ = send.send((program.try_read_line(), program));
            wake();
        });
        loop {
            let stopped = self.ledger.next_event(&mut event, None).unwrap();
            let done = if stopped {
                None
            } else {
                answer.try_recv().ok()
            };
            if stopped || done.is_some() || !self.lazy {
                self.drain(&mut run);
            }
            if let Some((ticks, program)) = done {
                (run.ticks, self.program) = (ticks.unwrap().parse().unwrap(), Some(program));
                return run;
            } else if stopped {
                self.answer(&event, &mut run);
            }
        }
    }

    pub(crate) fn drain(&mut self, run: &mut Run) {
        const KEPT: usize = 1000;
        let before = run.order.len();
        let drained = self.ledger.drain_records(&mut |record| {
            run.order.push((record.vcpu, record.registers.rsi));
            if run.records.len() < KEPT {
                run.records.push(record.clone());
            }
        });
        drained.unwrap();
        run.batches += usize::from(run.order.len() > before);
    }

    fn answer(&mut self, event: &Event, run: &mut Run) {
        let (action, view) = match event.kind {
            // Linux patches its own code by way of an int3, as when perf is first used.
            EventKind::Breakpoint { length, .. } if event.registers.cpl == 0 => {
                (Action::Reinject { length }, None)
            }
            EventKind::Breakpoint { .. } => {
                assert_eq!(self.ledger.view(event.view), View::Armed);
                run.order.push((event.vcpu, event.registers.rsi));
                run.hits.push(event.clone());
                self.emulate
                    .map_or((Action::Step, Some(View::Step)), |bytes| {
                        (Action::EmulateInstruction(bytes), None)
                    })
            }
            EventKind::Violation(_) => {
                run.violations += 1;
                (Action::Step, Some(View::Open))
            }
            EventKind::RootSwitch { new } => {
                run.switches.push((event.registers.root(), new));
                (Action::Run, None)
            }
            _ => (Action::Run, Some(View::Armed)),
        };
        let reply = Reply {
            action,
            view: view.map(|view| self.ledger.id(view)),
            registers: None,
        };
        self.ledger.reply(event.vcpu, &reply).unwrap();
    }

    /// Detaches, and insists that the program still computes what it should.
    pub(crate) fn close(mut self) {
        self.ledger.pause_to_leave().unwrap();
        self.ledger.close().unwrap();
        let mut program = self.program.take().unwrap();
        program.send_line("mixed 3");
        program.wait().into_text().unwrap();
    }
}
