//! What the engine is checked against. Nothing here shares arithmetic with it.

mod plain;

pub use plain::{Table, forward};
