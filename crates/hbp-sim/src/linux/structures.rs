//! The model's kernel structures. The names are Linux's; the offsets are the model's own.

/// A structure whose every field has an eight-byte slot, or several.
pub(super) struct Structure {
    pub(super) name: &'static str,
    pub(super) fields: &'static [(&'static str, u64)],
}

impl Structure {
    pub(super) fn offsets(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let place = |next: &mut u64, &(name, slots): &(&'static str, u64)| {
            Some((name, std::mem::replace(next, *next + 8 * slots)))
        };
        self.fields.iter().scan(0, place)
    }

    pub(super) fn offset(&self, field: &str) -> u64 {
        let found = self.offsets().find(|(name, _)| *name == field);
        found
            .expect("the model names only fields that it declares")
            .1
    }

    pub(super) fn size(&self) -> u64 {
        self.fields.iter().map(|(_, slots)| 8 * slots).sum()
    }
}

const fn structure(name: &'static str, fields: &'static [(&'static str, u64)]) -> Structure {
    Structure { name, fields }
}

#[rustfmt::skip]
pub(super) const TASK: Structure = structure("task_struct", &[
    ("thread_info", 3), ("stack", 1), ("flags", 1), ("tasks", 2), ("mm", 1), ("exit_code", 1),
    ("pid", 1), ("tgid", 1), ("real_parent", 1), ("group_leader", 1), ("thread_node", 2),
    ("real_cred", 1), ("comm", 2), ("signal", 1),
]);
pub(super) const SIGNAL: Structure = structure("signal_struct", &[("live", 1), ("thread_head", 2)]);
pub(super) const CRED: Structure = structure("cred", &[("usage", 1), ("uid", 1)]);
pub(super) const BINPRM: Structure = structure("linux_binprm", &[("vma", 1), ("mm", 1)]);
pub(super) const MM: Structure = structure("mm_struct", &[("mm_mt", 2), ("pgd", 1)]);
/// Before the maple tree. `pgd` stays where it is.
pub(super) const OLD_MM: Structure =
    structure("mm_struct", &[("mmap", 1), ("mm_rb", 1), ("pgd", 1)]);
pub(super) const MAPLE_TREE: Structure =
    structure("maple_tree", &[("ma_flags", 1), ("ma_root", 1)]);
#[rustfmt::skip]
pub(super) const AREA: Structure = structure("vm_area_struct", &[
    ("vm_start", 1), ("vm_end", 1), ("vm_next", 1), ("vm_flags", 1), ("vm_pgoff", 1), ("vm_file", 1),
]);
/// Each of the structures inside these has one field, so they share its offset.
pub(super) const FILE: Structure = structure("file", &[("f_mapping", 1), ("f_path", 1)]);
pub(super) const DENTRY: Structure = structure("dentry", &[("d_parent", 1), ("d_name", 1)]);
pub(super) const MAPPING: Structure = structure("address_space", &[("host", 1), ("i_pages", 1)]);
pub(super) const XA_NODE: Structure = structure("xa_node", &[("shift", 1), ("slots", 64)]);
pub(super) const PAGE: Structure = structure("page", &[("flags", 3), ("mapping", 1), ("index", 4)]);
pub(super) const PG_UPTODATE: u32 = 3;
#[rustfmt::skip]
pub(super) const MODULE: Structure = structure("module", &[
    ("state", 1), ("list", 2), ("name", 7), ("core_kallsyms", 4),
]);
#[rustfmt::skip]
pub(super) const MODULE_SYMBOLS: Structure = structure("mod_kallsyms", &[
    ("symtab", 1), ("num_symtab", 1), ("strtab", 1), ("typetab", 1),
]);

/// All but `mm_struct`, which depends on the release.
pub(super) const ALL: [Structure; 17] = [
    TASK,
    SIGNAL,
    CRED,
    BINPRM,
    MAPLE_TREE,
    AREA,
    FILE,
    DENTRY,
    MAPPING,
    XA_NODE,
    PAGE,
    MODULE,
    MODULE_SYMBOLS,
    structure("path", &[("dentry", 1)]),
    structure("qstr", &[("name", 1)]),
    structure("xarray", &[("xa_head", 1)]),
    structure("open_how", &[("flags", 1), ("mode", 1), ("resolve", 1)]),
];
