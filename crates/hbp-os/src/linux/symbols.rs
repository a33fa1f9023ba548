//! The kernel's symbols, and what its sections say about them.

use std::ops::Range;

use hbp_core::{Error, ErrorKind, Gva, Result};

use crate::Symbol;
use crate::table::{Class, SymbolTable};

/// Code that runs with the user's stack or GS, inside exception entry, or that the kernel rewrites.
const DELICATE_SECTIONS: [(&str, &str); 6] = [
    ("__entry_text_start", "__entry_text_end"),
    ("__irqentry_text_start", "__irqentry_text_end"),
    ("__noinstr_text_start", "__noinstr_text_end"),
    ("__kprobes_text_start", "__kprobes_text_end"),
    ("__static_call_text_start", "__static_call_text_end"),
    ("__indirect_thunk_start", "__indirect_thunk_end"),
];

/// How the names start of labels, thunks, start-up code, and templates that are copied elsewhere.
const NOT_FUNCTIONS: &[&str] = &[
    ".",
    "__SCT__",
    "__x86_indirect_",
    "__x86_return_",
    "srso_",
    "retbleed_",
    "its_return_thunk",
    "call_depth_return_thunk",
    "entry_",
    "startup_",
    "secondary_startup_",
    "common_startup_",
    "pvh_start_xen",
    "verify_cpu",
    "start_cpu0",
    "early_idt_",
    "hypercall_page",
    "xen_hypercall_",
    "ftrace_call",
    "ftrace_regs_call",
    "ftrace_graph_call",
    "ftrace_epilogue",
    "ftrace_stub",
    "__fentry__",
    "return_to_handler",
    "optprobe_template_",
    "arch_rethook_trampoline",
    "relocate_kernel",
    "relocate_range",
    "identity_mapped",
    "virtual_mapped",
    "swap_pages",
    "kexec_control_",
    "core_restore_code",
    "restore_registers",
    "__switch_to_asm",
    "ret_from_fork",
];

const LASTING_SECTIONS: [(&str, &str); 4] = [
    ("_stext", "_etext"),
    ("__start_rodata", "__end_rodata"),
    ("_sdata", "_edata"),
    ("__bss_start", "__bss_stop"),
];

pub(super) struct KernelSymbols {
    table: SymbolTable,
    delicate: Vec<Range<u64>>,
    lasting: Vec<Range<u64>>,
}

impl KernelSymbols {
    /// Takes symbols at the addresses that they have in this boot.
    pub(super) fn new(mut table: SymbolTable) -> Self {
        let range = |(start, end): (&str, &str)| Some(table.address(start)?..table.address(end)?);
        let text = range(("_stext", "_etext")).unwrap_or_default();
        let freed = range(("__init_begin", "__init_end"));
        let freed = freed
            .or_else(|| range(("_sinittext", "_einittext")))
            .unwrap_or_default();
        let delicate = DELICATE_SECTIONS.into_iter().filter_map(range).collect();
        let lasting = LASTING_SECTIONS.into_iter().filter_map(range).collect();
        table.reclassify(|address, class| match class {
            _ if text.contains(&address) => Class::Function,
            Class::Function if freed.contains(&address) => Class::Freed,
            _ => Class::Data,
        });
        // A section's bounds share their addresses with functions, whose names say more.
        table.demote(["_text", "_stext"]);
        for section in [
            "entry",
            "irqentry",
            "softirqentry",
            "noinstr",
            "kprobes",
            "static_call",
            "sched",
            "lock",
            "cpuidle",
        ] {
            table.demote(["start", "end"].map(|bound| format!("__{section}_text_{bound}")));
        }
        Self {
            table,
            delicate,
            lasting,
        }
    }

    pub(super) fn address(&self, name: &str) -> Option<Gva> {
        self.table.address(name).map(Gva)
    }

    /// The address of a variable, which kallsyms lists only with `CONFIG_KALLSYMS_ALL`.
    pub(super) fn variable(&self, name: &str) -> Result<Gva> {
        self.address(name).ok_or_else(|| {
            let cause = format!(
                "the kernel does not list its variable `{name}` (it lacks CONFIG_KALLSYMS_ALL)"
            );
            Error::new(ErrorKind::Unsupported, cause)
                .cure("pass its System.map or Volatility 3 ISF file with --profile")
        })
    }

    pub(super) fn select(&self, pattern: &str) -> Result<Vec<Symbol>> {
        self.table
            .select_where(pattern, Gva(0), "the kernel", |name, address| {
                is_function(name) && !self.delicate.iter().any(|range| range.contains(&address))
            })
    }

    pub(super) fn containing(&self, address: Gva) -> Option<Symbol> {
        // Per-CPU symbols can be small offsets, which are not addresses.
        self.table
            .containing(address, Gva(0))
            .filter(|symbol| symbol.address.is_kernel())
    }

    pub(super) fn is_permanent(&self, address: Gva) -> bool {
        self.lasting.iter().any(|range| range.contains(&address.0))
    }
}

/// Whether code of this name is entered by a call. A `.cold` part is jumped to from its function.
pub(super) fn is_function(name: &str) -> bool {
    !name.contains(".cold") && !NOT_FUNCTIONS.iter().any(|start| name.starts_with(start))
}
