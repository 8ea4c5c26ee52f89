//! One file for each command. `grid`, `ranked` and `circuit` are what several of them show.

mod activations;
mod attention;
mod attribute;
mod bigram;
mod circuit;
mod compose;
mod direction;
mod discover;
mod edit;
mod eval;
mod generate;
mod graph;
mod grid;
mod head;
mod heads;
mod help;
mod info;
mod intervene;
mod judge;
mod lens;
mod logits;
mod loss;
mod merge;
mod neuron;
mod paths;
mod probe;
mod ranked;
mod sae;
mod sweep;
mod task;
mod trace;
mod verify;

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Subcommand};

pub use self::help::with_grouped_commands;
use crate::{Cli, context::Context};

#[derive(Subcommand)]
pub enum Command {
    /// Show the likeliest next tokens
    #[command(after_help = "Example: residuum logits --prompt 'The capital of France is' --top 5")]
    Logits(logits::Args),
    /// Continue a prompt, under any changes
    #[command(
        after_help = "Example: residuum generate --prompt 'Once upon a time' --heads 5.1,5.5 --with zero"
    )]
    Generate(generate::Args),
    /// Give the loss of each token
    #[command(after_help = "Example: residuum loss --prompt 'The capital of France is Paris'")]
    Loss(loss::Args),
    /// Measure how well a task is done, and list the worst prompts
    #[command(after_help = "Example: residuum eval --task @ioi --do 'mean head 9.6,9.9,10.0'")]
    Eval(eval::Args),
    /// Give heads' attention weights, or their mean between some positions
    #[command(after_help = "Example: residuum attention --task @ioi --from last --to IO")]
    Attention(attention::Args),
    /// Take the difference of two sets of prompts' mean activations, to steer with
    #[command(
        after_help = "Example: residuum direction --positive happy.txt --negative sad.txt --out mood.json"
    )]
    Direction(direction::Args),
    /// Change each head, neuron or layer in turn, and map the effects
    #[command(
        after_help = "Example: residuum sweep --task @ioi --site head --with corrupt --at last"
    )]
    Sweep(sweep::Args),
    /// Join the shares of a sweep
    #[command(after_help = "Example: residuum merge share-*.json")]
    Merge(merge::Args),
    /// Change some heads, layers or neurons together, and measure the effect
    #[command(
        after_help = "Example: residuum intervene --task @ioi --heads 9.6,9.9,10.0 --with mean"
    )]
    Intervene(intervene::Args),
    /// Patch only the paths from each head or MLP to the logits, some heads or some MLPs
    #[command(after_help = "Example: residuum paths --task @ioi --to q:9.6,9.9,10.0")]
    Paths(paths::Args),
    /// Split the answer's logit among the terms of the residual sum
    #[command(after_help = "Example: residuum attribute --task @ioi --sources 9.9 --neurons 10")]
    Attribute(attribute::Args),
    /// Show the prediction after each layer, or track one token's rank
    #[command(after_help = "Example: residuum lens --prompt 'The Eiffel Tower is in'")]
    Lens(lens::Args),
    /// Read the direct path from embedding to unembedding, or train one
    #[command(after_help = "Example: residuum bigram --token ' Barack'")]
    Bigram(bigram::Args),
    /// Score every head as each known kind of head
    #[command(after_help = "Example: residuum heads --task @ioi --html heads.html")]
    Heads(heads::Args),
    /// Show which tokens a head looks for from a token
    #[command(after_help = "Example: residuum qk --head 3.0 --token ' Mary'")]
    Qk(head::Qk),
    /// Show what a head writes when it attends to a token
    #[command(after_help = "Example: residuum ov --head 9.9 --token ' Mary'")]
    Ov(head::Ov),
    /// List a head's strongest skip-trigrams
    #[command(after_help = "Example: residuum trigrams --head 9.9")]
    Trigrams(head::Trigrams),
    /// Score how much each head reads of what earlier heads write
    #[command(after_help = "Example: residuum compose --head 5.5")]
    Compose(compose::Args),
    /// Find the heads or edges that do a task
    #[command(
        after_help = "Example: residuum discover --task @ioi:64 --max-heads 26 --out circuit.json"
    )]
    Discover(discover::Args),
    /// Measure a circuit's faithfulness, completeness and necessity
    #[command(after_help = "Example: residuum judge --task @ioi:32:1 --circuit circuit.json")]
    Judge(judge::Args),
    /// Explain one prediction as a graph of neurons or transcoders' features
    #[command(
        after_help = "Example: residuum graph --prompt 'The Eiffel Tower stands in the city of' --html graph.html"
    )]
    Graph(graph::Args),
    /// Read MLP neurons as keys and values
    #[command(after_help = "Example: residuum neuron 10.1793 --corpus text.txt")]
    Neuron(neuron::Args),
    /// Locate a fact by causal tracing
    #[command(
        after_help = "Example: residuum trace --prompt 'The Eiffel Tower is located in the city of' --subject 'Eiffel Tower'"
    )]
    Trace(trace::Args),
    /// Write facts into the MLPs, or change one neuron's value
    #[command(
        after_help = "Example: residuum edit --facts facts.json --corpus text.txt --out edited"
    )]
    Edit(edit::Args),
    /// Write the activations of a corpus or of prompts as safetensors
    #[command(
        after_help = "Example: residuum activations --corpus text.txt --sites blocks.8.hook_resid_pre --out rows.safetensors"
    )]
    Activations(activations::Args),
    /// Train a linear classifier at each layer
    #[command(
        after_help = "Example: residuum probe --bos --train dev.conllu --test test.conllu --label upos"
    )]
    Probe(probe::Args),
    /// Use, train and evaluate sparse autoencoders
    #[command(
        after_help = "Example: residuum sae train --corpus text.txt --site blocks.8.hook_resid_pre --out sae"
    )]
    Sae(sae::Args),
    /// Check the engine, or another implementation, against a plain f64 model
    #[command(
        after_help = "Example: residuum verify --prompt 'Hello, world' --against dump.safetensors"
    )]
    Verify(verify::Args),
    /// Print a built-in task as a task file
    #[command(after_help = "Example: residuum task ioi --count 64 --seed 1")]
    Task(task::Args),
    /// Show the CPU's back ends, and the model's shape and sites
    #[command(after_help = "Example: residuum info --model EleutherAI/pythia-70m")]
    Info(info::Args),
    /// Print a shell's completions
    #[command(after_help = "Example: source <(residuum completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// The autoencoder or transcoders that the command runs on a model.
    pub fn dictionary(&self) -> Option<&std::path::Path> {
        match self {
            Self::Sae(args) => args.dictionary(),
            Self::Graph(args) => args.transcoders.as_deref(),
            _ => None,
        }
    }

    pub fn run(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Logits(args) => logits::run(context, &args)?,
            Self::Generate(args) => generate::run(context, &args)?,
            Self::Loss(args) => loss::run(context, &args)?,
            Self::Eval(args) => eval::run(context, &args)?,
            Self::Attention(args) => attention::run(context, &args)?,
            Self::Direction(args) => direction::run(context, &args)?,
            Self::Sweep(args) => sweep::run(context, &args)?,
            Self::Merge(args) => merge::run(context, &args)?,
            Self::Intervene(args) => intervene::run(context, &args)?,
            Self::Paths(args) => paths::run(context, &args)?,
            Self::Attribute(args) => attribute::run(context, &args)?,
            Self::Lens(args) => lens::run(context, &args)?,
            Self::Bigram(args) => bigram::run(context, &args)?,
            Self::Heads(args) => heads::run(context, &args)?,
            Self::Qk(args) => head::qk(context, &args)?,
            Self::Ov(args) => head::ov(context, &args)?,
            Self::Trigrams(args) => head::trigrams(context, &args)?,
            Self::Compose(args) => compose::run(context, &args)?,
            Self::Discover(args) => discover::run(context, &args)?,
            Self::Judge(args) => judge::run(context, &args)?,
            Self::Graph(args) => graph::run(context, &args)?,
            Self::Neuron(args) => neuron::run(context, &args)?,
            Self::Trace(args) => trace::run(context, &args)?,
            Self::Edit(args) => edit::run(context, &args)?,
            Self::Activations(args) => activations::run(context, &args)?,
            Self::Probe(args) => probe::run(context, &args)?,
            Self::Sae(args) => sae::run(context, &args)?,
            Self::Verify(args) => return verify::run(context, &args),
            Self::Task(args) => task::run(context, &args)?,
            Self::Info(args) => info::run(context, &args)?,
            Self::Completions { shell } => {
                // The generator panics if a write fails, so it writes to memory.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "residuum", &mut script);
                std::io::stdout().write_all(&script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
