//! The symbols of loaded kernel modules.

use hbp_core::{GuestMemory, Gva, Result, printable};
use object::LittleEndian as LE;

use super::kernel::{WALK_LIMIT, damaged};
use super::{Linux, kallsyms, symbols};
use crate::Symbol;
use crate::bytes::until_nul;
use crate::elf::loaded::{NAMES_LIMIT, SYMBOL_SIZE, symbols_in};
use crate::table::{SymbolTable, TableBuilder};

const MODULE_NAME_SIZE: usize = 56;
const SYMBOL_NAME_LIMIT: usize = 512;
/// The states of a module whose code can run: live, coming and going. The next is unformed.
const CAN_RUN: std::ops::RangeInclusive<u32> = 0..=2;
/// At the first a new module is coming, and at the second an old one is unformed again. The kernel
/// keeps the first from being inlined, and calls the second from another file.
pub(super) const HOOKS: [&str; 2] = ["do_init_module", "module_arch_cleanup"];

impl Linux {
    pub(super) fn kernel_module_symbols(
        &self,
        memory: &mut dyn GuestMemory,
        wanted: &str,
        pattern: &str,
    ) -> Result<Option<Vec<Symbol>>> {
        if self.symbols.address("modules").is_none() && self.symbols.address("init_task").is_some()
        {
            // The kernel lists its variables, so it was built without modules.
            return Ok(None);
        }
        let wanted = wanted.trim_end_matches(".ko").replace('-', "_");
        let field = |name| self.types.offset("module", name);
        let (name, state, head) = (
            field("name")?,
            field("state")?,
            self.symbols.variable("modules")?,
        );
        for module in self.kernel.list(memory, head, field("list")?, "modules")? {
            let name: [u8; MODULE_NAME_SIZE] = self.kernel.bytes(memory, module + name)?;
            if until_nul(&name) == wanted.as_bytes()
                && CAN_RUN.contains(&self.kernel.u32(memory, module + state)?)
            {
                // This table leaves out the code that is freed once the module has started.
                let table = self.module_table(memory, module + field("core_kallsyms")?)?;
                let place = format!("the module {}", printable(wanted.as_bytes()));
                let is_safe = |name: &str, _| symbols::is_function(name);
                return table
                    .select_where(pattern, Gva(0), &place, is_safe)
                    .map(Some);
            }
        }
        Ok(None)
    }

    fn module_table(&self, memory: &mut dyn GuestMemory, at: Gva) -> Result<SymbolTable> {
        let count = self.kernel.u32(
            memory,
            at + self.types.offset("mod_kallsyms", "num_symtab")?,
        )? as usize;
        if count > WALK_LIMIT {
            return Err(damaged("table of a module's symbols"));
        }
        let mut array = |field, size| {
            let (start, mut bytes) = (
                self.follow(memory, at, "mod_kallsyms", field)?,
                vec![0; size],
            );
            self.kernel.read(memory, start, &mut bytes).map(|()| bytes)
        };
        let entries = array("symtab", count * SYMBOL_SIZE)?;
        let letters = match self.types.offset("mod_kallsyms", "typetab") {
            Ok(_) => array("typetab", count)?,
            // Before Linux 5.0 the letter replaces `st_info`.
            Err(_) => entries
                .iter()
                .skip(4)
                .step_by(SYMBOL_SIZE)
                .copied()
                .collect(),
        };
        let names = self.follow(memory, at, "mod_kallsyms", "strtab")?;
        let (mut table, mut budget) = (TableBuilder::default(), NAMES_LIMIT);
        for (symbol, letter) in symbols_in(&entries).iter().zip(letters) {
            let name = names + symbol.st_name.get(LE).into();
            let name = self
                .kernel
                .space
                .read_until_nul(memory, name, SYMBOL_NAME_LIMIT)?;
            budget = budget
                .checked_sub(name.len())
                .ok_or_else(|| damaged("table of a module's symbols"))?;
            if Gva(symbol.st_value.get(LE)).is_kernel() && !kallsyms::is_padding(&name) {
                table.push(
                    &name,
                    symbol.st_value.get(LE),
                    symbol.st_size.get(LE),
                    kallsyms::class_of(letter),
                );
            }
        }
        Ok(table.finish())
    }
}
