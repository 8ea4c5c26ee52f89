//! Text: the tokenizer, task files, and tokens made safe to print.

mod piece;
mod printable;
mod task;
mod tokenizer;
mod vector;

pub use printable::printable;
pub use task::{Task, TaskFile, TaskOptions};
pub use tokenizer::Tokenizer;
pub use vector::read_vector;
