//! Text: the tokenizer, task files, corpora, labelled sentences, facts, and tokens made safe to print.

mod corpus;
mod facts;
mod labelled;
mod piece;
mod printable;
mod records;
mod span;
mod task;
mod tokenizer;
mod vector;

pub use corpus::TextCorpus;
pub use facts::Fact;
pub use labelled::Labelled;
pub use printable::printable;
pub use records::read_pairs;
pub use span::find_once;
pub use task::{BuiltIn, Task, TaskFile, TaskOptions};
pub use tokenizer::Tokenizer;
pub use vector::{read_vector, read_vectors};
