//! The map layouts that the kernel programs and the gateway share.
#![no_std]
