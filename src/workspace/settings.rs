//! The parameters that methods share, which make a [`Workspace`](super::Workspace).

use serde_json::Value;

use crate::{
    Result,
    analysis::changes::Instruction,
    error::ensure,
    kernels::{Int8Kernel, Isa},
    request::{Argument, Bytes, Given, InputFile, Pair, ValueKind, flag, request},
    text::TaskOptions,
};

request! {
    /// Which model is opened, and what holds in all its runs.
    pub struct Opening {
        /// A Hugging Face id, a folder or a GGUF file [default: openai-community/gpt2, or an autoencoder's own model]
        #[flag(kind(ValueKind::Model), value("ID|DIR"))]
        model: Option<InputFile>,
        /// A LoRA adapter that peft saved, as a folder or an id. Without --model, it is applied to the model that it names
        #[flag(kind(ValueKind::Model), value("ID|DIR"))]
        adapter: Option<InputFile>,
        /// First move the model's cached branch on to the hub's newest commit
        refresh: bool,
        /// Run under an edit that `edit --save` wrote. A further one must have been made under those before it
        edit: Vec<InputFile>,
        /// Change the model in every run, as in "zero head 9.9,9.6 at=-1"; repeatable
        ///   verbs: zero, mean, corrupt, scale by=X, add file=F [by=X], project-out file=F, knockout keys=POSITIONS
        ///   subspace=F confines a verb to the span of a file's rows, and vectors=F in place of file=F has a row for each prompt
        ///   sites: head, q, k, v, pattern, attn, mlp, resid, neuron, or a hook's name
        ///   parts: layers such as 3..6 or all, or heads and neurons such as 9.9,8.0..4
        ///   a graph's nodes: "scale feature 8_430_10 by=2"
        ///   at=POSITIONS: numbers, ranges, marks, last or generated
        r#do: Vec<Instruction>,
        /// The back end [default: the widest that the CPU has]
        isa: Option<Isa>,
        /// A budget for private memory, such as 768M or 2G [default: three quarters of the machine's or the cgroup's]
        memory: Option<Bytes>,
    }
}

request! {
    /// How one call reads its prompts and runs them.
    pub struct Manner {
        /// Put exactly one beginning-of-text token before each prompt
        bos: Start,
        /// Put each prompt through the model's chat template, as a user's turn and ready for the reply
        chat: bool,
        /// The system message of each conversation
        system: Option<String>,
        /// Begin the assistant's reply with this text
        prefill: Option<String>,
        /// Tell the chat template something, such as enable_thinking=false; repeatable
        chat_option: Vec<Pair>,
        /// Name the tokens of a text that appears once in each prompt, such as subject="Eiffel Tower"; repeatable
        #[flag(value("NAME=TEXT"))]
        mark: Vec<Pair>,
        /// In a file of a task, labels, facts or pairs, read our key OURS from its key or column THEIRS; repeatable
        #[flag(value("OURS=THEIRS"))]
        key: Vec<Pair>,
        /// Leave small changes to the gradient, compute the rest in int8 where that is faster, and check a sample in f32. The aim is that no mean is off by more than 2% of the largest effect
        fast: bool,
        /// The kernel for --fast, even if it is no faster than f32 [default: the CPU's fastest]
        #[flag(needs(&["fast"]))]
        int8: Option<Int8Kernel>,
    }
}

/// What goes before a prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// Whatever the tokenizer puts there.
    #[default]
    Usual,
    /// Exactly one beginning-of-text token.
    Always,
    /// Nothing, not even the tokenizer's own token.
    Never,
    /// That token before text and none before token ids, as in TransformerLens.
    BeforeText,
    /// That token, unless the prompt starts with a special one, as in an attribution graph.
    AsGraph,
}

impl Argument for Start {
    const KIND: ValueKind = bool::KIND;
    const PLACEHOLDER: &'static str = bool::PLACEHOLDER;
    const IS_OPTIONAL: bool = true;

    fn read(given: Given) -> Result<Self> {
        Ok(if bool::read(given)? { Self::Always } else { Self::Never })
    }

    fn show(&self) -> Value {
        (*self == Self::Always).into()
    }
}

impl Manner {
    /// Whether it says anything that only a prompt of text can honour.
    pub(super) fn needs_text(&self) -> bool {
        self.chat
            || self.system.is_some()
            || self.prefill.is_some()
            || !self.chat_option.is_empty()
            || !self.mark.is_empty()
    }

    /// Adds the chat's settings and the marks.
    pub(super) fn apply_to(&self, mut options: TaskOptions) -> Result<TaskOptions> {
        for (parameter, pairs) in [("mark", &self.mark), ("chat_option", &self.chat_option)] {
            for (index, Pair(name, _)) in pairs.iter().enumerate() {
                let is_repeat = pairs[..index].iter().any(|Pair(earlier, _)| earlier == name);
                ensure!(!is_repeat, "{} names `{name}` twice; keep one", flag(parameter));
            }
        }
        options.chat = self.chat;
        options.system = self.system.clone();
        options.prefill = self.prefill.clone();
        options.marks.extend(self.mark.iter().cloned().map(|Pair(name, text)| (name, text)));
        for Pair(name, text) in &self.chat_option {
            // Python's spelling is taken too, because model cards use it.
            let json =
                if matches!(&**text, "True" | "False") { &text.to_lowercase() } else { text };
            let value = serde_json::from_str(json).unwrap_or_else(|_| text.as_str().into());
            options.template_variables.insert(name.clone(), value);
        }
        Ok(options)
    }

    /// Each of our keys that is renamed, with the file's name for it.
    pub fn renamed_keys(&self) -> impl Iterator<Item = (String, &str)> {
        self.key.iter().map(|Pair(ours, theirs)| (ours.to_lowercase(), theirs.trim()))
    }
}
