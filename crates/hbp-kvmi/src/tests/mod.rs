mod bad_hosts;
mod conversation;
mod corruption;
mod host;
mod layouts;
mod socket;
mod structs;
