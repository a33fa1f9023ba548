//! The socket's file.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;

use hbp_core::ErrorKind;

use crate::socket::Socket;

fn refusal(path: &Path) -> ErrorKind {
    Socket::bind(path).err().unwrap().kind()
}

#[test]
fn the_socket_is_private_and_goes_with_its_monitor() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("s");
    let socket = Socket::bind(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    drop(socket);
    assert!(!path.exists());
}

#[test]
fn a_living_monitor_keeps_its_socket_and_a_dead_one_does_not() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("s");
    let other = UnixListener::bind(&path).unwrap();
    assert_eq!(refusal(&path), ErrorKind::Busy);
    other.set_nonblocking(true).unwrap();
    assert!(other.accept().is_err(), "the other monitor was disturbed");
    drop(other);
    Socket::bind(&path).unwrap();
}

#[test]
fn a_path_that_cannot_be_a_socket_is_refused_and_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let [file, link, long, lost] =
        ["file", "link", &"x".repeat(108), "no/s"].map(|name| directory.path().join(name));
    fs::write(&file, "precious").unwrap();
    symlink(&file, &link).unwrap();
    for path in [&file, &link, &long, directory.path(), Path::new("")] {
        assert_eq!(refusal(path), ErrorKind::InvalidInput, "{path:?}");
    }
    assert_eq!(refusal(&lost), ErrorKind::Host);
    assert_eq!(fs::read_to_string(link).unwrap(), "precious");
}
