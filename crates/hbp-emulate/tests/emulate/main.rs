//! The emulator's tests. Most hold it against the CPU that they run on.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod against_cpu;
mod allocation;
mod cases;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod cpu;
mod examples;
mod world;
