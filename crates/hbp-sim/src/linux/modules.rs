//! Kernel modules, which come and go as they do in Linux.

use hbp_core::{Gva, PAGE_SIZE, Result, printable};

use super::Thread;
use super::kernel::Kernel;
use super::structures::{MODULE, MODULE_SYMBOLS};
use crate::bytes::{append, quads, words};
use crate::{Call, PAGE, Page, invalid};

/// Each module has a page here, and takes the first that is free.
const MODULE_AREA: Gva = Gva(0xffff_ffff_c000_0000);
const LONGEST_NAME: usize = 55;
const LIVE: u64 = 0;
const COMING: u64 = 1;
const UNFORMED: u64 = 3;

/// A loaded module's name, and its `struct module`.
pub(super) type Slot = Option<(String, Gva)>;

#[doc(hidden)]
impl Thread {
    /// Loads a module of up to a page of code, and returns where its first function lies.
    pub fn load_module(&self, name: &str, functions: &[(&str, &[u8])]) -> Result<Gva> {
        let (module, code, steps) = self.linux.lock().form_module(name, functions)?;
        for step in steps {
            self.run(step)?;
        }
        self.call("do_init_module", [module.0])?;
        self.run(Call::store(module + MODULE.offset("state"), LIVE))?;
        Ok(code)
    }

    /// Unloads a module. The next one to be loaded takes its place.
    pub fn unload_module(&self, name: &str) -> Result<()> {
        let (slot, module) = self.linux.lock().find_module(name)?;
        self.run(Call::store(module + MODULE.offset("state"), UNFORMED))?;
        self.call("module_arch_cleanup", [module.0])?;
        let entry = self.linux.lock().entry_of_module(slot)?;
        self.run(Call::store(entry, 0))?;
        let mut kernel = self.linux.lock();
        kernel.modules[slot] = None;
        kernel.unlink(module + MODULE.offset("list"))
    }
}

impl Kernel {
    /// Lists a new module. Returns it, the place of its code, and the stores that complete it.
    fn form_module(
        &mut self,
        name: &str,
        functions: &[(&str, &[u8])],
    ) -> Result<(Gva, Gva, [Call; 2])> {
        let free = self.modules.iter().position(Option::is_none);
        let slot = free.unwrap_or(self.modules.len());
        let start = place(slot);
        let (mut code, mut symbols, mut names) = (Vec::new(), Vec::new(), vec![0]);
        for &(function, body) in functions {
            let address = start + append(&mut code, 16, body);
            symbols.extend(words([names.len() as u32, 0]));
            symbols.extend(quads([address.0, body.len() as u64]));
            names.extend(function.bytes().chain([0]));
        }
        if code.len() > PAGE_SIZE || name.len() > LONGEST_NAME {
            let cause =
                format!("a model's module has a page of code and {LONGEST_NAME} bytes of name");
            return Err(invalid(cause).cure("make it smaller"));
        }
        let frame = self.machine.allocate(1)?.at(0);
        self.machine.write_physical(frame, &code)?;

        let module = self.create(&MODULE, &[("state", UNFORMED)])?;
        let table = [
            ("symtab", self.keep(&symbols)?.0),
            ("num_symtab", functions.len() as u64),
            ("strtab", self.keep(&names)?.0),
            ("typetab", self.keep(&vec![b't'; functions.len()])?.0),
        ];
        let field = |name| module + MODULE.offset(name);
        self.set(field("core_kallsyms"), &MODULE_SYMBOLS, &table)?;
        (self.machine).write(self.space, field("name"), name.as_bytes())?;
        self.push(self.image.known("modules"), field("list"))?;
        self.modules.extend(free.is_none().then_some(None));
        self.modules[slot] = Some((name.into(), module));

        let mapping = Page::CODE.used().entry(start, frame);
        let steps = [
            Call::store(self.entry_of_module(slot)?, mapping),
            Call::store(field("state"), COMING),
        ];
        Ok((module, start, steps))
    }

    fn find_module(&self, name: &str) -> Result<(usize, Gva)> {
        let named = |(slot, module): (usize, &Slot)| {
            let (_, module) = module.as_ref().filter(|(other, _)| other == name)?;
            Some((slot, *module))
        };
        self.modules
            .iter()
            .enumerate()
            .find_map(named)
            .ok_or_else(|| {
                let cause = format!("no module `{}` is loaded", printable(name.as_bytes()));
                invalid(cause).cure("load it first")
            })
    }

    /// Where the kernel writes the page-table entry of a module's code.
    fn entry_of_module(&self, slot: usize) -> Result<Gva> {
        let entry = self.machine.entry(self.space, place(slot), Page::CODE)?;
        Ok(self.machine.direct(entry))
    }

    fn keep(&mut self, bytes: &[u8]) -> Result<Gva> {
        let at = self.allocate(bytes.len() as u64)?;
        self.machine.write(self.space, at, bytes).map(|()| at)
    }
}

fn place(slot: usize) -> Gva {
    MODULE_AREA + slot as u64 * PAGE
}
