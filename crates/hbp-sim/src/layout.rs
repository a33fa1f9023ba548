//! What every guest starts with: a direct map, stacks, an empty IDT and the code that calls jobs.

use hbp_core::{
    AddressSpace, Gfn, Gpa, GuestMemory, Gva, PAGE_SIZE, Registers, Result, Root, VcpuId,
};

use crate::page::{ACCESSED, FRAME_BITS, LARGE, PRESENT, Page, USER, WRITABLE, is_canonical, slot};
use crate::ram::Ram;
use crate::{Builder, PAGE, invalid};

pub(crate) const DIRECT_MAP: Gva = Gva(0xffff_8880_0000_0000);
const IDT: Gva = Gva(0xffff_fe00_0000_0000);
const IDLE: Gva = Gva(IDT.0 + PAGE);
const KERNEL_CALLER: Gva = Gva(IDT.0 + 2 * PAGE);
pub(crate) const STORE: Gva = Gva(IDLE.0 + 0x10);
pub(crate) const LOAD: Gva = Gva(IDLE.0 + 0x20);
pub(crate) const STORE_BYTE: Gva = Gva(IDLE.0 + 0x30);
const USER_CALLER: Gva = Gva(0x7fff_ffc0_0000);
const ADDED: Gva = Gva(0xffff_ffff_e000_0000);
const STACK_PAGES: u64 = 4;

/// `call r11; nop dword [rax+rax]; vmcall`. The NOP is somewhere for a return hook to land.
const CALLER_CODE: &[u8] = &[0x41, 0xff, 0xd3, 0x0f, 0x1f, 0x44, 0, 0, 0x0f, 0x01, 0xc1];
const ROUTINES: [(Gva, &[u8]); 5] = [
    (KERNEL_CALLER, CALLER_CODE),
    (IDLE, &[0x90, 0xeb, 0xfd]),             // nop; jmp back
    (STORE, &[0x48, 0x89, 0x37, 0xc3]),      // mov [rdi], rsi; ret
    (LOAD, &[0x48, 0x8b, 0x07, 0xc3]),       // mov rax, [rdi]; ret
    (STORE_BYTE, &[0x40, 0x88, 0x37, 0xc3]), // mov [rdi], sil; ret
];

/// Where a job in this mode begins.
pub(crate) fn caller(user: bool) -> Gva {
    if user { USER_CALLER } else { KERNEL_CALLER }
}

/// The top of a vCPU's stack. A page's gap lies between stacks.
pub(crate) fn stack_top(vcpu: VcpuId, user: bool) -> Gva {
    caller(user) + (u64::from(vcpu.0) + 1) * (STACK_PAGES + 1) * PAGE + PAGE
}

/// The guest's frame allocator and page tables, changed from outside and so with no event.
pub(crate) struct Layout {
    levels: u32,
    vcpus: u16,
    next_frame: u64,
    next_added: Gva,
    /// Those that share the upper half. The first is the kernel's.
    roots: Vec<Root>,
    /// The user-mode caller's frame, followed by those of the user stacks.
    user_frames: Gfn,
}

impl Layout {
    pub(crate) fn new(settings: &Builder, ram: &mut Ram) -> Result<Self> {
        let mut layout = Self {
            levels: if settings.five_levels { 5 } else { 4 },
            vcpus: settings.vcpus,
            next_frame: 16,
            next_added: ADDED,
            roots: Vec::new(),
            user_frames: Gfn(0),
        };
        let stack_frames = STACK_PAGES * u64::from(settings.vcpus);
        layout.user_frames = layout.allocate(ram, 1 + stack_frames)?;
        ram.store(layout.user_frames.at(0), CALLER_CODE);
        let root = layout.new_root(ram)?;
        let large = Page::DATA.large().used();
        for at in (0..settings.memory).step_by(large.size() as usize) {
            layout.map(ram, root, DIRECT_MAP + at, Gpa(at), large)?;
        }
        for (at, page) in [
            (IDT, Page::DATA),
            (IDLE, Page::CODE),
            (KERNEL_CALLER, Page::CODE),
        ] {
            layout.load(ram, root, at, &[], page.used())?;
        }
        let stacks = layout.allocate(ram, stack_frames)?;
        layout.map_stacks(ram, root, stacks, false)?;
        for (at, code) in ROUTINES {
            layout.space(root).write(ram, at, code)?;
        }
        Ok(layout)
    }

    pub(crate) fn idle_registers(&self, vcpu: VcpuId) -> Registers {
        let mut registers = Registers::default();
        registers.rip = IDLE.0;
        registers.rsp = stack_top(vcpu, false).0;
        registers.rflags = 0x202;
        // Paging, alignment checks and write protection; PAE; long mode, NX and `syscall`.
        registers.cr0 = 0x8005_0033;
        registers.cr4 = 0x20 | u64::from(self.levels == 5) << 12;
        registers.efer = 0xd01;
        registers.cr3 = self.kernel_root().table().0;
        registers.dr7 = 0x400;
        registers.idt_base = IDT.0;
        registers.code64 = true;
        registers
    }

    pub(crate) fn kernel_root(&self) -> Root {
        self.roots[0]
    }

    pub(crate) fn space(&self, root: Root) -> AddressSpace {
        AddressSpace::of(&self.idle_registers(VcpuId(0))).with_root(root)
    }

    pub(crate) fn allocate(&mut self, ram: &Ram, count: u64) -> Result<Gfn> {
        let first = self
            .next_frame
            .next_multiple_of(if count >= 512 { 512 } else { 1 });
        if count > ram.frames.saturating_sub(first) {
            let cause = format!("the model machine has no room for {count} more frames");
            return Err(invalid(cause).cure("give it more with `Builder::memory`"));
        }
        self.next_frame = first + count;
        Ok(Gfn(first))
    }

    pub(crate) fn new_root(&mut self, ram: &mut Ram) -> Result<Root> {
        let table = self.allocate(ram, 1)?.at(0);
        self.adopt_root(ram, Root::from_cr3(table.0))?;
        Ok(Root::from_cr3(table.0))
    }

    /// Empties a top table, then gives it the kernel's half and what user-mode jobs need.
    pub(crate) fn adopt_root(&mut self, ram: &mut Ram, root: Root) -> Result<()> {
        let mut table = [0; PAGE_SIZE];
        if let Some(kernel) = self.roots.first() {
            ram.load(kernel.table() + PAGE / 2, &mut table[PAGE_SIZE / 2..]);
        }
        ram.write(root.table(), &table)?;
        if !self.roots.contains(&root) {
            self.roots.push(root);
        }
        self.map(
            ram,
            root,
            USER_CALLER,
            self.user_frames.at(0),
            Page::CODE.used(),
        )?;
        self.map_stacks(ram, root, Gfn(self.user_frames.0 + 1), true)
    }

    fn map_stacks(&mut self, ram: &mut Ram, root: Root, frames: Gfn, user: bool) -> Result<()> {
        (0..STACK_PAGES * u64::from(self.vcpus)).try_for_each(|index| {
            let top = stack_top(VcpuId((index / STACK_PAGES) as u16), user);
            let at = top - (STACK_PAGES - index % STACK_PAGES) * PAGE;
            self.map(
                ram,
                root,
                at,
                Gfn(frames.0 + index).at(0),
                Page::DATA.used(),
            )
        })
    }

    /// Where the entry for such a page lies. Makes the tables above it.
    pub(crate) fn entry(
        &mut self,
        ram: &mut Ram,
        root: Root,
        address: Gva,
        page: Page,
    ) -> Result<Gpa> {
        if !is_canonical(address, self.levels) {
            let cause = format!(
                "{address} is not canonical with {} levels of paging",
                self.levels
            );
            return Err(
                invalid(cause).cure("choose an address whose unused top bits are all alike")
            );
        }
        let mut table = root.table();
        for level in (page.level + 1..self.levels).rev() {
            ram.check(table.frame())?;
            let at = slot(table, level, address);
            let mut entry = ram.load_u64(at);
            if entry & PRESENT == 0 {
                entry = self.allocate(ram, 1)?.at(0).0 | PRESENT | WRITABLE | USER;
            } else if entry & LARGE != 0 {
                return Err(invalid(format!("{address} lies in a larger page"))
                    .cure("unmap that one first"));
            }
            entry |= page.bits & ACCESSED;
            ram.store_u64(at, entry);
            if level == self.levels - 1 && address.is_kernel() && self.roots.contains(&root) {
                for other in &self.roots {
                    ram.store_u64(slot(other.table(), level, address), entry);
                }
            }
            table = Gpa(entry & FRAME_BITS);
        }
        Ok(slot(table, page.level, address))
    }

    pub(crate) fn map(
        &mut self,
        ram: &mut Ram,
        root: Root,
        address: Gva,
        to: Gpa,
        page: Page,
    ) -> Result<()> {
        if !(address.0 | to.0).is_multiple_of(page.size()) {
            let cause = format!("cannot map {address} to {to}");
            return Err(
                invalid(cause).cure(format!("align both to the page's {} bytes", page.size()))
            );
        }
        let at = self.entry(ram, root, address, page)?;
        ram.write(at, &page.entry(address, to).to_le_bytes())
    }

    pub(crate) fn load(
        &mut self,
        ram: &mut Ram,
        root: Root,
        address: Gva,
        bytes: &[u8],
        page: Page,
    ) -> Result<Gpa> {
        let skipped = address.0 % page.size();
        let span = (skipped + bytes.len().max(1) as u64).next_multiple_of(page.size());
        let start = self.allocate(ram, span / PAGE)?.at(0);
        for done in (0..span).step_by(page.size() as usize) {
            self.map(ram, root, address - skipped + done, start + done, page)?;
        }
        ram.write(start + skipped, bytes)?;
        Ok(start + skipped)
    }

    pub(crate) fn add(&mut self, ram: &mut Ram, bytes: &[u8]) -> Result<Gva> {
        let at = self.next_added;
        self.load(ram, self.kernel_root(), at, bytes, Page::ANY.used())?;
        self.next_added = at + (bytes.len().max(1) as u64).next_multiple_of(PAGE) + PAGE;
        Ok(at)
    }
}
