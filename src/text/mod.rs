//! Text: the tokenizer, chat templates, task files, corpora, labelled sentences, facts, and tokens
//! made safe to print.

mod chat;
mod corpus;
mod facts;
mod labelled;
mod pairs;
mod piece;
mod printable;
mod prompt;
mod records;
mod slips;
mod span;
mod spellings;
mod task;
mod tokenizer;
mod vector;

pub use chat::Message;
pub use corpus::TextCorpus;
pub use facts::Fact;
pub use labelled::Labelled;
pub use pairs::{pairs_from_values, read_pairs};
pub use printable::printable;
pub use prompt::read_prompt;
pub use records::Keys;
pub use slips::prompt_warnings;
pub use span::find_once;
pub use spellings::Spellings;
pub use task::{BuiltIn, Need, Task, TaskFile, TaskOptions};
pub use tokenizer::Tokenizer;
#[cfg(feature = "analysis")]
pub use vector::write_control_vector;
pub use vector::{LayerVectors, read_vector, read_vectors, read_vectors_by_layer};
