//! What the end-to-end tests and the benchmark need to run the real binary.
