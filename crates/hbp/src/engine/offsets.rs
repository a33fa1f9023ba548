//! Whether an instruction begins at an offset into a function.

use hbp_core::{Error, ErrorKind, Result};
use hbp_emulate::Instruction;
use hbp_os::{Executable, Symbol};

use super::resolve::Owner;
use super::standing::Trust;
use super::{Engine, if_present};

/// How far into a function an offset is checked by decoding up to it.
const LONGEST_CHECKED_OFFSET: u64 = 1 << 20;

impl Engine {
    /// Refuses an offset that lies outside `function` or inside one of its instructions.
    pub(super) fn check_offset(
        &mut self,
        function: &Symbol,
        offset: u64,
        file: Option<&Executable>,
        owner: Option<Owner>,
    ) -> Result<Trust> {
        let name = &function.name;
        if offset == 0 {
            let permanent = self
                .kernel
                .as_ref()
                .is_ok_and(|os| os.is_permanent(function.address));
            return Ok(if permanent {
                Trust::Entry
            } else {
                Trust::Boundary
            });
        }
        if function.size != 0 && offset >= function.size || offset > LONGEST_CHECKED_OFFSET {
            let cause = format!(
                "{name}+{offset:#x} lies past the end of {name}, which has {:#x} bytes",
                function.size
            );
            return Err(Error::new(ErrorKind::InvalidInput, cause).cure("give a smaller offset"));
        }
        let mut code = vec![0; offset as usize];
        match file.and_then(|file| file.code(name)?.get(..code.len())) {
            Some(bytes) => code.copy_from_slice(bytes),
            None => {
                let space = self.space_for(function.address, owner, name)?;
                if if_present(space.read(&mut self.ledger, function.address, &mut code))?.is_none()
                {
                    return Ok(Trust::Unknown);
                }
            }
        }
        let mut start = 0;
        while let Some(instruction) = Instruction::decode(&code[start..]) {
            start += instruction.length();
        }
        if start == code.len() {
            Ok(Trust::Boundary)
        } else if code.len() - start >= 15 {
            // Data, or an instruction that the decoder does not know.
            Ok(Trust::Unknown)
        } else {
            let cause =
                format!("{name}+{offset:#x} lies inside the instruction at {name}+{start:#x}");
            Err(Error::new(ErrorKind::InvalidInput, cause).cure(format!("use {name}+{start:#x}")))
        }
    }
}
