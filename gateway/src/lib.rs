//! The ebbgate drain gateway.
