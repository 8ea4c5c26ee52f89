//! How a graph's prompt starts.
//!
//! A graph has no features at its first position, which should therefore say nothing. As in
//! circuit-tracer, any special token serves, such as the one with which a chat template opens.

use crate::{
    Model,
    text::{TaskOptions, Tokenizer},
};

/// Options under which a prompt starts with a special token, as a graph's does. One that has none
/// gets the beginning-of-text token, or in a model without that, the end-of-text token. Options that
/// already ask for a first token stay as they are.
///
/// ```
/// use residuum::{Repo, analysis::graph, text::{TaskOptions, Tokenizer}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let tokenizer = Tokenizer::load(&Repo::open("tests/fixtures/chat")?)?;
/// let options = graph::prompt_options(&model, Some(&tokenizer), TaskOptions::default());
/// let prompt = tokenizer.example("<|user|>Mary", &options)?.clean;
/// assert_eq!(tokenizer.token(prompt[0]), "<|user|>");
/// # Ok::<(), residuum::Error>(())
/// ```
pub fn prompt_options(
    model: &Model,
    tokenizer: Option<&Tokenizer>,
    mut options: TaskOptions,
) -> TaskOptions {
    if options.bos.is_none() {
        let bos = tokenizer.and_then(Tokenizer::bos).or(model.bos_token());
        let named = || bos.iter().chain(model.stop_tokens()).copied();
        options.bos = named().find(|&token| model.check_ids(&[token]).is_ok());
        let special = tokenizer.into_iter().flat_map(Tokenizer::special_tokens);
        options.in_place_of_bos = named().chain(special).collect();
    }
    options
}

/// Some tokens, started as under [`prompt_options`].
///
/// ```
/// use residuum::analysis::graph::with_first_token;
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let tokens = with_first_token(&model, None, &[5, 17]);
/// assert_eq!(with_first_token(&model, None, &tokens), tokens);
/// # Ok::<(), residuum::Error>(())
/// ```
pub fn with_first_token(model: &Model, tokenizer: Option<&Tokenizer>, tokens: &[u32]) -> Vec<u32> {
    prompt_options(model, tokenizer, TaskOptions::default()).started(tokens.to_vec())
}
