//! The effect of one x86-64 instruction on registers and memory.
