//! Flags that several commands share.

use std::{path::PathBuf, str::FromStr};

use anyhow::{Result, anyhow, ensure};
use clap::{Args, ValueEnum};
use residuum::{At, Metric, Site, SiteKind, Source, kernels::Isa};

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Global {
    /// A Hugging Face id or a folder
    #[arg(long, global = true, value_name = "ID|DIR", default_value = "openai-community/gpt2")]
    pub model: PathBuf,
    /// Print one JSON object and nothing else
    #[arg(long, global = true)]
    pub json: bool,
    /// Threads to use [default: all cores]
    #[arg(long, global = true, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// The back end [default: the widest that the CPU has]
    #[arg(long, global = true, value_name = "scalar|avx2|avx512|neon")]
    pub isa: Option<Isa>,
    /// Put exactly one beginning-of-text token before each prompt
    #[arg(long, global = true)]
    pub bos: bool,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Prompt {
    /// The prompt, as text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// The prompt, as token ids; needs no tokenizer
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', value_parser = trimmed::<u32>)]
    pub tokens: Option<Vec<u32>>,
}

/// Parses one item of a list, which people type with a space after the comma.
fn trimmed<T: FromStr>(item: &str) -> Result<T, T::Err> {
    item.trim().parse()
}

#[derive(Args)]
pub struct TaskArgs {
    /// A file of prompt pairs: JSON Lines, JSON or CSV
    #[arg(long, value_name = "FILE")]
    pub task: PathBuf,
    /// Where the new values come from [default: corrupt]
    #[arg(long, value_enum)]
    pub with: Option<With>,
    /// What is measured
    #[arg(long, value_enum, default_value_t = MetricName::LogitDiff)]
    pub metric: MetricName,
    /// For `--metric loss`: the positions from which the next token is predicted
    #[arg(long, value_name = "POSITIONS", allow_hyphen_values = true)]
    pub loss_at: Option<At>,
    /// Report each prompt's figures beside their mean
    #[arg(long)]
    pub per_prompt: bool,
}

impl TaskArgs {
    pub fn metric(&self) -> Result<Metric> {
        ensure!(
            self.loss_at.is_none() || self.metric == MetricName::Loss,
            "--loss-at needs --metric loss"
        );
        Ok(match self.metric {
            MetricName::LogitDiff => Metric::LogitDiff,
            MetricName::Logprob => Metric::LogProb,
            MetricName::Kl => Metric::Kl,
            MetricName::Loss => Metric::Loss(self.loss_at.clone().unwrap_or_default()),
        })
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum MetricName {
    /// The answer's logit minus the foil's, at the last token
    LogitDiff,
    /// The log probability of the whole answer
    Logprob,
    /// KL(clean ‖ changed) of the last token's prediction, in nats
    Kl,
    /// The mean next-token loss
    Loss,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum With {
    /// Zeros
    Zero,
    /// The mean over every token of every clean prompt
    Mean,
    /// The corrupt prompt's values
    #[default]
    Corrupt,
    /// Each position's mean over the corrupt prompts of the same group, or else length
    CorruptMean,
    /// The clean prompt's values, put into the corrupt prompt
    Clean,
}

impl From<With> for Source {
    fn from(with: With) -> Self {
        match with {
            With::Zero => Self::Zero,
            With::Mean => Self::Mean,
            With::Corrupt => Self::Corrupt,
            With::CorruptMean => Self::CorruptMean,
            With::Clean => Self::Clean,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum SiteName {
    /// A head's z
    #[default]
    Head,
    /// A head's queries, before any norm and rotation
    Q,
    /// A key-value head's keys, before any norm and rotation
    K,
    /// A key-value head's values
    V,
    /// A head's attention weights
    Pattern,
    /// A layer's attention output
    Attn,
    /// A layer's MLP output
    Mlp,
    /// A layer's input
    Resid,
}

impl SiteName {
    pub fn kind(self) -> SiteKind {
        match self {
            Self::Head => SiteKind::Z,
            Self::Q => SiteKind::Q,
            Self::K => SiteKind::K,
            Self::V => SiteKind::V,
            Self::Pattern => SiteKind::Pattern,
            Self::Attn => SiteKind::AttnOut,
            Self::Mlp => SiteKind::MlpOut,
            Self::Resid => SiteKind::ResidPre,
        }
    }
}

/// A flag's value as it is typed.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// `9.6`: a layer, and a head or neuron in it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member(usize, usize);

impl FromStr for Member {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            text.split_once('.')
                .and_then(|(layer, index)| Some(Self(layer.parse().ok()?, index.parse().ok()?)))
        };
        parse().ok_or("expected a layer, a dot and an index, such as 9.6")
    }
}

/// Which parts of the model are changed together.
#[derive(Args)]
pub struct Changes {
    /// Heads to change, each as layer.head
    #[arg(long, value_name = "9.6,9.9", value_delimiter = ',', value_parser = trimmed::<Member>)]
    heads: Vec<Member>,
    /// Layers in which the whole site is changed
    #[arg(long, value_name = "3,4", value_delimiter = ',', value_parser = trimmed::<usize>)]
    layers: Vec<usize>,
    /// MLP neurons to change, each as layer.neuron
    #[arg(long, value_name = "3.120", value_delimiter = ',', value_parser = trimmed::<Member>)]
    neurons: Vec<Member>,
    /// Which site of those heads and layers
    #[arg(long, value_enum, default_value_t)]
    site: SiteName,
    /// The positions: all, last, or a list of positions and marks; negative ones count from the end
    #[arg(long, value_name = "POSITIONS", default_value = "all", allow_hyphen_values = true)]
    pub at: At,
    /// Steer: add this vector, a JSON list of numbers, in place of replacing the values
    #[arg(long, value_name = "FILE", conflicts_with = "with")]
    add: Option<PathBuf>,
    /// Multiply the added vector by this
    #[arg(long, default_value_t = 1.0, requires = "add", allow_negative_numbers = true)]
    scale: f32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Whole,
    Head(usize),
    Neuron(usize),
}

impl Changes {
    /// Each part once, however often it was typed.
    pub fn parts(&self) -> Vec<(Site, Part)> {
        fn unique<T: Ord + Copy>(items: &[T]) -> impl Iterator<Item = T> {
            items.iter().copied().collect::<std::collections::BTreeSet<_>>().into_iter()
        }
        let kind = self.site.kind();
        let heads =
            unique(&self.heads).map(|Member(layer, head)| (kind.at(layer), Part::Head(head)));
        let layers = unique(&self.layers).map(|layer| (kind.at(layer), Part::Whole));
        let neurons = unique(&self.neurons)
            .map(|Member(layer, n)| (SiteKind::MlpPost.at(layer), Part::Neuron(n)));
        heads.chain(layers).chain(neurons).collect()
    }

    /// The scaled vector of `--add`.
    pub fn vector(&self) -> Result<Option<Vec<f32>>> {
        let Some(path) = &self.add else { return Ok(None) };
        let vector: Vec<f32> =
            residuum::text::read_vector(path)?.iter().map(|x| x * self.scale).collect();
        let finite = vector.iter().all(|x| x.is_finite());
        finite
            .then_some(Some(vector))
            .ok_or_else(|| anyhow!("{} times --scale is not finite in f32", path.display()))
    }
}
