//! XenStore, where the toolstack keeps what the hypervisor does not know, such as names.

use std::ffi::CString;
use std::slice;

use hbp_core::printable;

use crate::host::Host;

const NO_TRANSACTION: u32 = 0;

impl Host {
    /// The value at `path`, safe to print.
    pub(crate) fn stored(&self, path: &str) -> Option<String> {
        let (path, mut length) = (self.store_path(path)?, 0);
        // SAFETY: the handle is open. The result is null, or `length` bytes that we have to free.
        unsafe {
            let value =
                (self.functions.xs_read)(self.store, NO_TRANSACTION, path.as_ptr(), &mut length);
            let text = (!value.is_null())
                .then(|| printable(slice::from_raw_parts(value.cast(), length as usize)));
            libc::free(value);
            text
        }
    }

    /// Sets or removes the value at `path`, if that is possible.
    pub(crate) fn try_to_store(&self, path: &str, value: Option<&str>) {
        let Some(path) = self.store_path(path) else {
            return;
        };
        // SAFETY: the handle is open, and the calls only read the path and the value.
        unsafe {
            match value {
                Some(value) => (self.functions.xs_write)(
                    self.store,
                    NO_TRANSACTION,
                    path.as_ptr(),
                    value.as_ptr().cast(),
                    value.len() as u32,
                ),
                None => (self.functions.xs_rm)(self.store, NO_TRANSACTION, path.as_ptr()),
            }
        };
    }

    fn store_path(&self, path: &str) -> Option<CString> {
        CString::new(path).ok().filter(|_| !self.store.is_null())
    }
}
