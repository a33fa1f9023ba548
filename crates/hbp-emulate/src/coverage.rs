//! Measures how much of a program's code can be executed.

use std::collections::BTreeMap;
use std::fmt;

use crate::Instruction;

/// Counts the sites, such as function entries, whose instruction [can be
/// executed](Instruction::can_execute). Collect it from the bytes at each site.
///
/// ```
/// let (push_rbp, cpuid): (&[u8], &[u8]) = (&[0x55], &[0x0f, 0xa2]);
/// let coverage: hbp_emulate::Coverage = [push_rbp, cpuid].into_iter().collect();
/// assert_eq!(coverage.to_string(), "1 of 2 (50.00%); stepped: cpuid 1");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Coverage {
    covered: usize,
    stepped: BTreeMap<String, usize>,
}

impl Coverage {
    /// How many sites were counted.
    pub fn sites(&self) -> usize {
        self.covered + self.stepped.values().sum::<usize>()
    }

    /// The share of sites covered, from 0 to 1; zero if there were none.
    pub fn share(&self) -> f64 {
        self.covered as f64 / self.sites().max(1) as f64
    }
}

impl<Code: AsRef<[u8]>> FromIterator<Code> for Coverage {
    fn from_iter<Sites: IntoIterator<Item = Code>>(sites: Sites) -> Self {
        let mut coverage = Self::default();
        for code in sites {
            let name = match Instruction::decode(code.as_ref()) {
                Some(instruction) if instruction.can_execute() => {
                    coverage.covered += 1;
                    continue;
                }
                Some(instruction) => format!("{:?}", instruction.mnemonic()).to_lowercase(),
                None => "(invalid)".to_owned(),
            };
            *coverage.stepped.entry(name).or_default() += 1;
        }
        coverage
    }
}

/// Gives the share, then the rest by mnemonic with the most frequent first.
impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} of {} ({:.2}%)",
            self.covered,
            self.sites(),
            100.0 * self.share()
        )?;
        let mut stepped: Vec<_> = self.stepped.iter().collect();
        stepped.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        for (place, (name, count)) in stepped.into_iter().enumerate() {
            let separator = if place == 0 { "; stepped:" } else { "," };
            write!(f, "{separator} {name} {count}")?;
        }
        Ok(())
    }
}
