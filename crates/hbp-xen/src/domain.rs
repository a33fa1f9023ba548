//! The host's domains, and finding one by name.

use std::fmt;

use hbp_core::{Error, ErrorKind, PAGE_SIZE, Result, near_matches, printable};

use crate::host::Host;
use crate::sys;

/// One of the host's domains, as [`domains`] found it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Domain {
    /// Its id, which changes when it reboots. The control domain is 0.
    pub id: u32,
    /// Its name, safe to print, or its id if it has none.
    pub name: String,
    /// How many vCPUs it can have.
    pub vcpus: u16,
    /// Its memory in bytes.
    pub memory: u64,
    /// What it is doing.
    pub state: State,
}

/// What a domain is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It runs, or idles.
    Running,
    /// It has been paused.
    Paused,
    /// It has powered off.
    ShutDown,
    /// It has asked for a reboot.
    Rebooting,
    /// It is being saved or migrated.
    Suspended,
    /// It has crashed.
    Crashed,
    /// It has been destroyed, and some of its memory is still mapped.
    Dying,
}

impl State {
    pub(crate) fn of(flags: u32) -> Self {
        match Self::after_shutdown(flags) {
            _ if flags & sys::XEN_DOMINF_dying != 0 => Self::Dying,
            Some(state) => state,
            None if flags & sys::XEN_DOMINF_paused != 0 => Self::Paused,
            None => Self::Running,
        }
    }

    /// How the guest stopped, if it did. Xen keeps the reason while the domain is dying.
    pub(crate) fn after_shutdown(flags: u32) -> Option<Self> {
        let reason = flags >> sys::XEN_DOMINF_shutdownshift & sys::XEN_DOMINF_shutdownmask;
        (flags & sys::XEN_DOMINF_shutdown != 0).then_some(match reason {
            sys::SHUTDOWN_reboot | sys::SHUTDOWN_soft_reset => Self::Rebooting,
            sys::SHUTDOWN_suspend => Self::Suspended,
            sys::SHUTDOWN_crash | sys::SHUTDOWN_watchdog => Self::Crashed,
            _ => Self::ShutDown,
        })
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::ShutDown => "shut down",
            Self::Rebooting => "rebooting",
            Self::Suspended => "suspended",
            Self::Crashed => "crashed",
            Self::Dying => "dying",
        })
    }
}

/// Lists the host's domains by id, the control domain included.
pub fn domains() -> Result<Vec<Domain>> {
    Host::open()?.domains()
}

impl Host {
    pub(crate) fn domains(&self) -> Result<Vec<Domain>> {
        let (mut all, mut next) = (Vec::new(), 0);
        while let Some(info) = self.first_domain_from(next)? {
            let id = u32::from(info.domain);
            let name = self.stored(&format!("/local/domain/{id}/name"));
            all.push(Domain {
                id,
                name: name.unwrap_or_else(|| id.to_string()),
                vcpus: info.max_vcpu_id.wrapping_add(1) as u16,
                memory: info.tot_pages * PAGE_SIZE as u64,
                state: State::of(info.flags),
            });
            next = id + 1;
        }
        Ok(all)
    }
}

/// The guest that the user means. As with `xl`, a number is an id before it is a name.
pub(crate) fn choose<'a>(all: &'a [Domain], name_or_id: &str) -> Result<&'a Domain> {
    let guests = || all.iter().filter(|domain| domain.state != State::Dying);
    let by_id = guests().find(|domain| name_or_id.parse() == Ok(domain.id));
    match by_id.or_else(|| guests().rfind(|domain| domain.name == name_or_id)) {
        Some(Domain { id: 0, name, .. }) => {
            let cause = format!("{name} is the control domain, which Xen cannot monitor");
            Err(Error::new(ErrorKind::Unsupported, cause).cure("choose a guest from `hbp list`"))
        }
        Some(domain) => Ok(domain),
        None => {
            let names = guests()
                .filter(|domain| domain.id != 0)
                .map(|domain| &*domain.name);
            let cure = match near_matches(name_or_id, names).join(", ") {
                near if near.is_empty() => "`hbp list` shows the guests".into(),
                near => format!("did you mean {near}?"),
            };
            let cause = format!("there is no guest \"{}\"", printable(name_or_id.as_bytes()));
            Err(Error::new(ErrorKind::NotFound, cause).cure(cure))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(wanted: &str) -> Result<u32> {
        let all = [
            (0, "Domain-0", State::Running),
            (3, "web01", State::Dying),
            (4, "web01", State::Running),
            (5, "4", State::Paused),
            (6, "77", State::Running),
        ]
        .map(|(id, name, state)| Domain {
            id,
            name: name.into(),
            vcpus: 1,
            memory: 0,
            state,
        });
        choose(&all, wanted).map(|domain| domain.id)
    }

    #[test]
    fn a_number_is_an_id_first_and_the_dead_do_not_count() {
        assert_eq!(
            (chosen("4"), chosen("77"), chosen("web01")),
            (Ok(4), Ok(6), Ok(4))
        );
        assert_eq!(chosen("3").unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(chosen("0").unwrap_err().kind(), ErrorKind::Unsupported);
    }

    #[test]
    fn an_unknown_name_gets_near_matches_and_is_safe_to_print() {
        assert_eq!(
            chosen("web1").unwrap_err().advice(),
            Some("did you mean web01?")
        );
        assert_eq!(
            chosen("\x1b[2J").unwrap_err().cause(),
            r#"there is no guest "\x1b[2J""#
        );
    }
}
